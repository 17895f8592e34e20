"""Decodes a split of pictures once, to one shape, into the cache."""

import array
import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import io
import itertools
import math
import os
import pathlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from PIL import Image

from twinfuzz_jax import _errors, _files, _resize
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.data import _dataset
from twinfuzz_jax.data._pictures import _cache, _decode, _on_demand

MAX_DEFAULT_SIDE = 224
_THREADS = 8  # Each holds one picture at full size.
_BATCH_BYTES = 2**24


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Pictures:
  """A split that is listed but not yet decoded."""

  what: str  # For messages.
  slot: object  # Tells it from every other split; see `_cache.entry`.
  state: str
  count: int
  read: Callable[[], Iterator[_decode.Picture]]
  files: Sequence[str] | None = None
  folders: tuple[str, ...] = ()  # What its labels stand for, if it has class folders.
  labels: np.ndarray | None = None  # [count], where known without reading a picture.
  places: Sequence[str] | None = None  # The line of a table that gave each label.

  @functools.cached_property
  def survey(self) -> dict[str, np.ndarray]:
    """Its `labels`, and its `shapes` with their `counts`.

    This quick pass also finds oversized and foreign files before any decoding.
    """

    def write(folder: pathlib.Path) -> None:
      labels, shapes = array.array("q"), collections.Counter[_decode.Shape]()
      with (
        _quiet(),
        _progress.bar(f"Checking {self.what}", self.count, "images") as bar,
      ):
        for picture in self.read():
          shapes[_decode.measure(picture)] += 1
          labels.append(picture.label)
          bar.update()
      np.savez(
        folder / "survey.npz",
        labels=labels,
        shapes=list(shapes),
        counts=list(shapes.values()),
      )

    return _cache.entry(
      self.slot, self.state, write, lambda f: _files.read_arrays(f / "survey.npz")
    )

  @functools.cached_property
  def digests(self) -> np.ndarray:
    """`[count, 32]`: each encoded picture's hash, which costs less than decoding it."""

    def write(folder: pathlib.Path) -> None:
      with open(folder / "digests", "wb") as digests:
        for name, _, content in self.read():
          with (
            _errors.reading(name),
            open(name, "rb") if content is None else io.BytesIO(content) as stream,
          ):
            digests.write(hashlib.file_digest(stream, "sha256").digest())

    def read(folder: pathlib.Path) -> np.ndarray:
      return np.fromfile(folder / "digests", np.uint8).reshape(self.count, 32)

    return _cache.entry((self.slot, "digests"), self.state, write, read)

  def contents(self) -> str:
    return hashlib.sha256(self.digests.tobytes()).hexdigest()


def of_files(
  root: pathlib.Path,
  files: Sequence[str],
  labels: np.ndarray | None,
  *,
  what: str,
  slot: object,
  folders: tuple[str, ...],
  places: Sequence[str] | None = None,
) -> Pictures:
  """A split of picture files, whose paths start from `root`."""

  def read() -> Iterator[_decode.Picture]:
    for row, file in enumerate(files):
      label = -1 if labels is None else int(labels[row])
      yield _decode.Picture(os.path.join(root, file), label)

  state = _cache.file_state(root, files)
  slot = (str(root.resolve()), slot)
  return Pictures(what, slot, state, len(files), read, files, folders, labels, places)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
  with warnings.catch_warnings():  # Our own limit on pixels applies.
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    yield


def choose_shape(
  splits: Sequence[Pictures],
  size: tuple[int, int] | None,
  channels: int | None,
  resize: _resize.Resize,
) -> tuple[_decode.Shape, _resize.Resize]:
  """The shape to decode to and the way there, with defaults from the pictures."""
  if channels not in (None, 1, 3):
    raise _errors.InputError(
      f"Pictures are read as grey or RGB, but {channels} channels are expected. Save "
      "the images as arrays in an .npz file."
    )
  if size is not None:
    for split in splits:
      _cache.check_size(split.count * math.prod(size) * (channels or 1), split.what)
  shapes, counts = (
    np.concatenate([split.survey[key] for split in splits])
    for key in ("shapes", "counts")
  )
  channels = channels or int(shapes[:, 2].max())
  if size is not None:
    return (*size, channels), resize
  if (shapes[:, :2] == shapes[0, :2]).all():
    return (int(shapes[0, 0]), int(shapes[0, 1]), channels), _resize.Resize()
  median = np.median(np.repeat(shapes[:, :2].min(1), counts))
  side = min(int(median), MAX_DEFAULT_SIDE)
  _progress.log.info(
    "The pictures differ in size; using %d by %d. `image_size=` sets another.",
    side,
    side,
  )
  return (side, side, channels), resize


def decode(
  pictures: Pictures, shape: _decode.Shape, resize: _resize.Resize, on_demand: bool
) -> _dataset.Split:
  """The split, with labels as the reader gave them."""

  def rows(wanted: Iterable[bool]) -> Iterator[np.ndarray]:
    threads = min(_THREADS, os.cpu_count() or 1)
    batch_size = min(max(_BATCH_BYTES // math.prod(shape), threads), 256)
    decode_one = functools.partial(_decode.decode, shape=shape, resize=resize)
    waiting = itertools.compress(pictures.read(), wanted)
    with _quiet(), concurrent.futures.ThreadPoolExecutor(threads) as pool:
      while batch := list(itertools.islice(waiting, batch_size)):
        yield from pool.map(decode_one, batch)

  # The survey is cached by the pictures alone, so it would miss an edited table.
  surveyed = pictures.survey["labels"]
  labels = surveyed if pictures.labels is None else pictures.labels
  if labels.min() < 0 <= labels.max():
    raise _errors.InputError(
      f"Only some images of {pictures.what} have labels. Label all of them, or none."
    )

  def files_digest() -> str:
    shapes = pictures.survey["shapes"].tolist()
    version, effect = max(s[3] for s in shapes), _resize.effect(resize, shapes, shape)
    return _on_demand.files_digest(version, pictures.contents(), shape, *effect)

  entry, full = ((pictures.slot, resize), pictures.state), (pictures.count, *shape)
  if on_demand:
    pixels = _on_demand.Pixels(*entry, rows, full, pictures.what)
    stored = _dataset.Stored(
      pixels.array, pictures.files, files_digest(), pixels.fill, pixels.digest
    )
  else:
    stored = _cache.stored(
      *entry,
      lambda: rows(itertools.repeat(True)),
      shape=full,
      dtype=np.dtype(np.uint8),
      names=pictures.files,
      what=pictures.what,
    )
    stored = dataclasses.replace(stored, other_digest=files_digest)
  split = _dataset.Split(stored, np.arange(pictures.count, dtype=np.int64), None)
  return split.with_labels(None if labels.max() < 0 else labels)


def refit(
  split: _dataset.Split,
  size: tuple[int, int],
  channels: int | None,
  resize: _resize.Resize,
) -> _dataset.Split:
  """A split of arrays at another size, and grey or RGB as `channels` says."""
  pixels = split.stored.pixels
  shape = (*size, channels or pixels.shape[3])
  if shape == split.image_shape:
    return split
  if shape[2] != pixels.shape[3] and {shape[2], pixels.shape[3]} != {1, 3}:
    raise _errors.InputError(
      f"The images have {pixels.shape[3]} channels, but {shape[2]} are expected, and "
      "only grey and RGB convert into each other. Save them with the expected ones."
    )
  stored = _cache.stored(
    (split.source, resize),
    pixels.dtype.name,
    lambda: (_decode.refit(np.asarray(row), shape, resize) for row in pixels),
    shape=(len(pixels), *shape),
    dtype=np.dtype(np.uint8 if pixels.dtype == np.uint8 else np.float32),
    names=split.stored.names,
    what="the arrays",
  )
  return dataclasses.replace(split, stored=stored)
