"""Splits of images, and the fixed ways of taking parts of them."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from twinfuzz_jax import _errors

_BLOCK_BYTES = 2**25
OF_FILES = "files-"  # Starts a hash of encoded pictures, rather than of pixels.

Rows = slice | Sequence[int] | np.ndarray  # Positions, or a mask.


def blocks(array: np.ndarray) -> Iterator[np.ndarray]:
  """An array's rows in pieces, so that a mapped one is never read whole."""
  rows = max(_BLOCK_BYTES // max(array[:1].nbytes, 1), 1)
  return (array[i : i + rows] for i in range(0, len(array), rows))


def to_floats(pixels: np.ndarray) -> np.ndarray:
  if pixels.dtype.kind == "u":
    return pixels / np.float32(np.iinfo(pixels.dtype).max)
  return np.asarray(pixels, np.float32)


def start_digest(shape: tuple[int, ...]) -> "hashlib._Hash":
  """The hash of a stored split, before its pixels are added."""
  return hashlib.sha256(repr(shape).encode())


def _fixed_shuffle(count: int) -> np.ndarray:
  # The legacy generator's stream is frozen, so a split never changes with NumPy.
  return np.random.RandomState(0).permutation(count)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Stored:
  """A split's images as they lie on disk, before any shuffle or hold-out."""

  pixels: np.ndarray  # [N, H, W, C]: uint8, uint16, or floats in [0, 1].
  names: Sequence[str] | None = None  # Each image's file, if it has one.
  known_digest: str | None = None  # Spares reading a cached split to hash it.
  fill: Callable[[np.ndarray], None] | None = None  # Decodes these rows of `pixels`.
  # Pictures have two hashes, of their files and of their pixels. This gives the other.
  other_digest: Callable[[], str] | None = None

  @functools.cached_property
  def digest(self) -> str:
    if self.known_digest:
      return self.known_digest
    digest = start_digest(self.pixels.shape)
    for block in blocks(self.pixels):
      digest.update(np.ascontiguousarray(block).data)
    return digest.hexdigest()[:16]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Split:
  """Some of a stored split's images, in some order. Slice it for a part.

  Attributes:
    indices: [N], rows of the split as stored.
    labels: [N], int32.
  """

  stored: Stored
  indices: np.ndarray
  labels: np.ndarray | None

  def __len__(self) -> int:
    return len(self.indices)

  def __getitem__(self, rows: Rows) -> "Split":
    labels = None if self.labels is None else self.labels[rows]
    return Split(self.stored, self.indices[rows], labels)

  def __repr__(self) -> str:
    return f"Split({len(self)} images of shape {self.image_shape})"

  @functools.cached_property
  def images(self) -> np.ndarray:
    """All images as `[N, H, W, C]` float32 in [0, 1]. `take` needs less memory."""
    return self.take(slice(None))

  @property
  def image_shape(self) -> tuple[int, ...]:
    return self.stored.pixels.shape[1:]

  @property
  def source(self) -> str:
    """A hash of the stored split, the same for every part of it."""
    return self.stored.digest

  def take(self, rows: Rows) -> np.ndarray:
    """The images at these positions, as float32 in [0, 1]."""
    return to_floats(np.asarray(self.decoded.pixels[self.indices[rows]]))

  @functools.cached_property
  def decoded(self) -> Stored:
    """`stored`, once it holds the pixels of every image of this split."""
    if self.stored.fill:
      self.stored.fill(self.indices)
    return self.stored

  def with_other_source(self) -> "Split":
    """Pictures under the hash of their pixels rather than their files, or back."""
    if not self.stored.other_digest:
      return self
    stored = dataclasses.replace(self.stored, known_digest=self.stored.other_digest())
    return Split(stored, self.indices, self.labels)

  def as_named_in(self, sources: Iterable[str]) -> "Split":
    """This split, under whichever of its hashes these `source`s may know it by."""
    sources, ours = set(sources), self.source.startswith(OF_FILES)
    if self.source in sources or all(s.startswith(OF_FILES) == ours for s in sources):
      return self
    return self.with_other_source()

  def at_stored(self, rows: Sequence[int] | np.ndarray) -> "Split":
    """These rows of the split as stored, such as cases' `origins`; without labels."""
    return Split(self.stored, np.asarray(rows), None)

  def with_labels(self, labels: np.ndarray | None) -> "Split":
    if labels is not None and np.shape(labels) != (len(self),):
      raise _errors.InputError(f"Expected {len(self)} labels, got {np.shape(labels)}.")
    labels = None if labels is None else np.asarray(labels, np.int32)
    return Split(self.stored, self.indices, labels)

  def require_labels(self) -> np.ndarray:
    if self.labels is None:
      raise _errors.InputError(
        "These images have no labels. Give them some, or a trained model's "
        "predictions, with `Split.with_labels`."
      )
    return self.labels

  def first(self, count: int | None) -> "Split":
    """The first `count` images; after a fixed shuffle, if they lie class by class."""
    if count is not None and count < 1:
      raise _errors.InputError(f"A split needs one image or more, not {count}.")
    if count is None or count >= len(self):
      return self
    if self.labels is not None:
      runs = 1 + np.count_nonzero(np.diff(self.labels))
      # Few long runs also cover classes sorted within each of several domains.
      if runs == len(np.unique(self.labels)) or runs <= len(self) // 10:
        return self[_fixed_shuffle(len(self))[:count]]
    return self[:count]

  def hold_out(self, fraction: float) -> tuple["Split", "Split"]:
    """The rest, and a fixed share: stratified, where classes are large enough."""
    order = _fixed_shuffle(len(self))
    if self.labels is not None:
      labels = self.labels[order]
      small = np.bincount(labels)[labels] * fraction < 1
      order = order[np.argsort(np.where(small, -1, labels), kind="stable")]
    # Even steps through the classes give each its share, to within one image.
    count = round(len(self) * fraction)
    held = np.zeros(len(self), bool)
    held[order[(2 * np.arange(count) + 1) * len(self) // max(2 * count, 1)]] = True
    return self[~held], self[held]

  def fingerprint(self) -> str:
    """A hash of these images, their order and their labels."""
    labels = b"" if self.labels is None else self.labels.tobytes()
    content = self.source.encode() + self.indices.tobytes() + labels
    return hashlib.sha256(content).hexdigest()[:16]


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
  """A training split and a test split.

  Attributes:
    class_names: Empty without labels.
    whole: Where only one split exists, all of it; `test` is then about a fifth.
    fifth: A hash of which images that test split holds. Empty if the data has a test
      split of its own.
    guessed_order: Whether the classes are merely in the natural order of their
      folder or table names, because neither the caller, the data nor a model's
      own names gave an order.
    held_out: The fifth itself, whatever `test_size` was.
    lone: The only split, whatever `test_size` was.
    lots: For each of its images, a number in [0, 1) that the content alone decides.
      Those under 0.2 are held out.
  """

  train: Split
  test: Split
  class_names: tuple[str, ...]
  whole: Split | None = None
  fifth: str = ""
  guessed_order: bool = False
  held_out: Split | None = None
  lone: Split | None = None
  lots: np.ndarray | None = None

  def first(self, part: Split, count: int | None) -> Split:
    """So many images of a part. Of a lone split, held-out ones come first."""
    if self.lots is None:
      return part.first(count)
    order = np.argsort(self.lots[part.indices], kind="stable")
    return part[order[: len(part.first(count))]]
