"""Lets campaigns that attack the same images in the same way craft each only once."""

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from twinfuzz_jax import _files

_KEPT = 4  # The most pools at once. A large one lies in a temporary file.


class CandidateCache:
  """The candidates crafted so far, by their origin's row in the split."""

  def __init__(self) -> None:
    self._images: np.ndarray | None = None
    self._known = np.zeros(0, bool)

  def take(
    self, rows: np.ndarray, size: int, craft: Callable[[], np.ndarray]
  ) -> np.ndarray:
    """The candidates of these rows, out of `size`; from `craft` if any is new."""
    if self._images is not None and self._known[rows].all():
      return self._images[rows]
    images = craft()
    if self._images is None:
      self._images = _files.scratch((size, *images.shape[1:]), sparse=True)
      self._known = np.zeros(size, bool)
    for row in rows.tolist():
      _files.reserve(self._images, row, row + 1)
    self._images[rows], self._known[rows] = images, True
    return images


_pools: contextvars.ContextVar[dict[Hashable, CandidateCache] | None]
_pools = contextvars.ContextVar("pools", default=None)
current: contextvars.ContextVar[CandidateCache | None]
current = contextvars.ContextVar("pool", default=None)


@contextlib.contextmanager
def sharing() -> Iterator[None]:
  """Within this, pools outlive their campaigns."""
  token = _pools.set({})
  try:
    yield
  finally:
    _pools.reset(token)


@contextlib.contextmanager
def known_as(key: Callable[[], Hashable]) -> Iterator[None]:
  """Campaigns built within this use that pool. The key covers all that shapes it."""
  pool = None
  if (pools := _pools.get()) is not None:
    name = key()
    pool = pools[name] = pools.pop(name, CandidateCache())  # Now the latest.
    if len(pools) > _KEPT:
      del pools[next(iter(pools))]
  token = current.set(pool)
  try:
    yield
  finally:
    current.reset(token)
