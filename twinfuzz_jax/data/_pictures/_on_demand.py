"""A cache of pictures in which each is decoded when it is first needed.

The pixels lie in a sparse file, beside a flag for each picture that is in it.
"""

import hashlib
import math
import os
import pathlib
import shutil
import weakref
from collections.abc import Callable, Iterator

import numpy as np

from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.data import _dataset
from twinfuzz_jax.data._pictures import _cache

Decode = Callable[[np.ndarray], Iterator[np.ndarray]]  # The pictures under a mask.


class Pixels:
  """The cached pixels of one split, as uint8 of `shape`; zero until decoded."""

  def __init__(
    self, slot: object, state: str, decode: Decode, shape: tuple[int, ...], what: str
  ) -> None:
    self._decode, self._what, self._bytes = decode, what, math.prod(shape[1:])

    def write(folder: pathlib.Path) -> None:
      (folder / "decoded").write_bytes(bytes(shape[0]))
      with open(folder / "pixels", "wb") as stream:
        stream.truncate(math.prod(shape))

    def read(folder: pathlib.Path) -> int:
      self.array = np.memmap(folder / "pixels", np.uint8, "r", shape=shape)
      self._decoded = np.memmap(folder / "decoded", bool, "r+", shape=shape[:1])
      return os.open(folder / "pixels", os.O_WRONLY)

    # It stays open, so that a run outlives the deletion of the cache.
    self._file = _cache.entry((slot, shape[1:], "on demand"), state, write, read)
    self._disk = _cache.cache_root()
    weakref.finalize(self, os.close, self._file)

  def fill(self, rows: np.ndarray) -> None:
    """Decodes those of these rows that no run has decoded yet."""
    missing = np.unique(rows[~self._decoded[rows]] % len(self.array))
    if not len(missing):
      return
    wanted = np.zeros(len(self.array), bool)
    wanted[missing] = True
    with (
      _cache.writing(),
      _progress.bar(f"Decoding {self._what}", len(missing), "images") as bar,
    ):
      self._disk.mkdir(parents=True, exist_ok=True)
      free = shutil.disk_usage(self._disk).free
      _cache.check_size(len(missing) * self._bytes, self._what, free)
      for row, pixels in zip(missing.tolist(), self._decode(wanted), strict=True):
        # Two runs may write the same row at once, but they write the same bytes.
        if os.pwrite(self._file, pixels.tobytes(), row * self._bytes) < self._bytes:
          raise OSError("the disk is full")
        bar.update()
      os.fsync(self._file)  # A crash must not leave a flag without its pixels.
    self._decoded[missing] = True

  def digest(self) -> str:
    """The hash of all the pixels, as `_cache.stored` gives it."""
    self.fill(np.arange(len(self.array)))
    return _dataset.Stored(self.array).digest


def files_digest(version: int, contents: str, *settings: object) -> str:
  """Names pictures by their files' hash and by how they are decoded."""
  digest = hashlib.sha256(ascii((version, contents, settings)).encode())
  return _dataset.OF_FILES + digest.hexdigest()[:16]
