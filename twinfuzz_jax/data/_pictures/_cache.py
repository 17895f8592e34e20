"""The on-disk cache of decoded pictures, which are mapped rather than read."""

import contextlib
import hashlib
import os
import pathlib
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from stat import S_ISREG
from typing import TypeVar

import numpy as np

from twinfuzz_jax import _errors
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.data import _dataset

T = TypeVar("T")

MAX_DECODED = 2**40  # Bytes in one split. ImageNet at 384 pixels takes half of it.
VERSION = 2  # Raise it, here and in `_decode.measure`, when some files decode anew.
_ABANDONED_SECONDS = 600
_ELSEWHERE = "set TWINFUZZ_CACHE to another folder"


def cache_root() -> pathlib.Path:
  if os.environ.get("TWINFUZZ_CACHE"):
    return pathlib.Path(os.environ["TWINFUZZ_CACHE"]).expanduser()
  base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
  return pathlib.Path(base).expanduser() / "twinfuzz_jax"


def file_state(folder: pathlib.Path, names: Iterable[str]) -> str:
  """A hash that changes when one of these files does, without reading them."""
  digest = hashlib.sha256()
  for name in names:
    path = os.path.join(folder, name)
    with _errors.reading(path):
      stat = os.stat(path)
    if not S_ISREG(stat.st_mode):  # Opening a pipe would wait for ever.
      raise _errors.InputError(f"{path} is not a plain file. Replace it with one.")
    # Copying can preserve the modification time, but not the change time.
    state = (name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    digest.update(ascii(state).encode())
  return digest.hexdigest()[:16]


def entry(
  slot: object,
  state: str,
  write: Callable[[pathlib.Path], None],
  read: Callable[[pathlib.Path], T],
) -> T:
  """Reads a cached folder, after writing it if it is missing or damaged.

  Args:
    slot: What is cached, with its settings. A slot keeps its newest state only.
    state: A hash of the inputs.
    write: Fills an empty folder.
    read: Opens a filled one.
  """
  name = hashlib.sha256(ascii((VERSION, slot)).encode()).hexdigest()[:16]
  folder = cache_root() / "pictures" / name / state
  if os.path.isdir(folder):
    try:
      return read(folder)
    except (OSError, ValueError, EOFError):
      shutil.rmtree(folder, ignore_errors=True)
  with writing():
    _write(folder, write)
  return read(folder)


@contextlib.contextmanager
def writing() -> Iterator[None]:
  try:
    yield
  except OSError as error:
    raise _errors.InputError(
      f"Cannot write the cache in {cache_root()} ({error}). Mend that, or {_ELSEWHERE}."
    ) from error


def _write(folder: pathlib.Path, write: Callable[[pathlib.Path], None]) -> None:
  folder.parent.mkdir(parents=True, exist_ok=True)
  for other in set(folder.parent.iterdir()) - {folder}:
    if other.name[0] != "." or _abandoned(other):
      shutil.rmtree(other, ignore_errors=True)
  # The runs of a sweep may decode one set at once, so each has its own folder.
  partial = pathlib.Path(tempfile.mkdtemp(prefix=".", dir=folder.parent))
  try:
    write(partial)
    try:
      partial.rename(folder)
    except OSError:
      if not folder.is_dir():
        raise
  finally:
    shutil.rmtree(partial, ignore_errors=True)


def _abandoned(partial: pathlib.Path) -> bool:
  """Whether a killed run left these pixels; a live one keeps writing."""
  try:
    return time.time() - (partial / "pixels").stat().st_mtime > _ABANDONED_SECONDS
  except FileNotFoundError:
    return False


def check_size(size: int, what: str, free: float = float("inf")) -> None:
  needs = f"Decoded, the images of {what} take {size / 2**30:,.1f} GiB"
  if size > MAX_DECODED:
    raise _errors.InputError(
      f"{needs}, over the limit of {MAX_DECODED // 2**30:,} GiB. Pass a smaller "
      "`image_size=`, or use fewer images."
    )
  if size > free:
    raise _errors.InputError(
      f"{needs}, and {cache_root()} has {free / 2**30:,.1f} GiB free. Pass a smaller "
      f"`image_size=`, or {_ELSEWHERE}."
    )


def stored(
  slot: object,
  state: str,
  rows: Callable[[], Iterator[np.ndarray]],
  *,
  shape: tuple[int, ...],
  dtype: np.dtype,
  names: Sequence[str] | None,
  what: str,
) -> _dataset.Stored:
  """The images that `rows` yields, which is called only if they are not cached."""

  def write(folder: pathlib.Path) -> None:
    size = dtype.itemsize * int(np.prod(shape, dtype=object))
    check_size(size, what, shutil.disk_usage(folder).free)
    digest = _dataset.start_digest(shape)
    # Plain writes: pages written through a map would count as our memory.
    with (
      open(folder / "pixels", "wb") as stream,
      _progress.bar(f"Decoding {what}", shape[0], "images") as bar,
    ):
      for row in rows():
        content = row.tobytes()
        stream.write(content)
        digest.update(content)
        bar.update()
      stream.flush()
      os.fsync(stream.fileno())
    (folder / "digest").write_bytes(digest.digest())

  def read(folder: pathlib.Path) -> _dataset.Stored:
    digest = (folder / "digest").read_bytes()
    if len(digest) != hashlib.sha256().digest_size:
      raise ValueError("the digest is cut short")
    pixels = np.memmap(folder / "pixels", dtype, "r", shape=shape)
    return _dataset.Stored(pixels, names, digest.hex()[:16])

  return entry((slot, shape[1:]), state, write, read)
