"""The cases that fuzzing finds, and how repeats are told apart."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from twinfuzz_jax import threats

_FILTER_BITS = 28  # 32 MB; wrongly drops about one case in 1,000 after ten million.
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93], "u8")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Cases:
  """Inputs that a fuzzer kept, a row each.

  Attributes:
    images: [N, H, W, C], float32.
    labels: The origin's label.
    predictions: The subject's.
    origins: Rows of the seed split as stored.
    origin_predictions: The subject's, on the clean origin.
    origin_hashes: Of the origin's pixels; shows which split it is from.
    scores: `ssim`, `distance`, the fuzzer's own scores and any `twin_predictions`.
      Under another threat than the ball, `distance` is the Linf distance in pixels, and
      there are also `severity` and the parameters: as `parameters` if they are one
      array, and else as `parameters/<path>`.
  """

  images: np.ndarray
  labels: np.ndarray
  predictions: np.ndarray
  origins: np.ndarray
  origin_predictions: np.ndarray
  origin_hashes: np.ndarray
  scores: Mapping[str, np.ndarray]

  def __len__(self) -> int:
    return len(self.labels)

  def __repr__(self) -> str:
    return f"Cases({len(self)}, of which {self.faults.sum()} faults)"

  @property
  def faults(self) -> np.ndarray:
    """`[N]`: the subject is wrong."""
    return self.predictions != self.labels

  @property
  def new_faults(self) -> np.ndarray:
    """`[N]`: the subject is wrong, though it was right on the origin."""
    return self.faults & (self.origin_predictions == self.labels)

  def arrays(self) -> dict[str, np.ndarray]:
    """Every column by name, as `cases.npz` holds them."""
    return {name: getattr(self, name) for name in COLUMNS} | dict(self.scores)


COLUMNS = tuple(f.name for f in dataclasses.fields(Cases) if f.name != "scores")


def cases_from_arrays(arrays: Mapping[str, np.ndarray]) -> Cases:
  scores = {name: a for name, a in arrays.items() if name not in COLUMNS}
  return Cases(**{name: arrays[name] for name in COLUMNS}, scores=scores)


def parameter_columns(parameters: threats.Parameters) -> dict[str, np.ndarray]:
  """A pytree's leaves, in order, by their names among a case's scores."""
  leaves = jax.tree.leaves_with_path({"parameters": parameters})
  return {jax.tree_util.keystr(p, simple=True, separator="/"): a for p, a in leaves}


def join(parts: Sequence[Cases]) -> Cases:
  tables = [part.arrays() for part in parts]
  return cases_from_arrays(
    {k: np.concatenate([t[k] for t in tables]) for k in tables[0]}
  )


@functools.cache
def _multipliers(size: int) -> np.ndarray:
  # Hashes are stored, and the legacy generator's stream never changes.
  return np.random.RandomState(0).randint(0, 2**64, size, np.uint64) | np.uint64(1)


def image_hashes(images: np.ndarray) -> np.ndarray:
  """A 64-bit hash of each float32 image."""
  size = int(np.prod(images.shape[1:]))
  bits = np.ascontiguousarray(images, np.float32).reshape(-1, size).view(np.uint32)
  return np.einsum("ij,j->i", bits, _multipliers(size))


class KnownImages:
  """A Bloom filter of images: fixed in size, and never passes one twice."""

  def __init__(self) -> None:
    self.bytes = np.zeros(2**_FILTER_BITS // 8, np.uint8)

  def add(self, keys: np.ndarray) -> np.ndarray:
    """Notes these hashes; returns which are new."""
    places = ((keys ^ keys >> 32)[:, None] * _MIXERS) >> (64 - _FILTER_BITS)
    at, bits = places >> 3, (1 << (places & 7)).astype(np.uint8)
    new = np.zeros(len(keys), bool)
    new[np.unique(keys, return_index=True)[1]] = True
    new &= ~(self.bytes[at] & bits).all(1)
    np.bitwise_or.at(self.bytes, at, bits)
    return new
