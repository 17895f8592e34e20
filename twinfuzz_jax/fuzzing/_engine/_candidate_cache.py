"""Lets campaigns that attack the same images in the same way craft each only once."""

from collections.abc import Callable

import numpy as np

from twinfuzz_jax import threats
from twinfuzz_jax.fuzzing._engine import _tables


class CandidateCache:
  """The parameters of the candidates crafted so far, by their origin's row.

  Share one only among campaigns with the same split, models, threat, seed attacks,
  `seed`, `chunk_size` and `bounded`. A large one lies in a temporary file.
  """

  def __init__(self) -> None:
    self._table: threats.Parameters = None
    self._known = np.zeros(0, bool)

  def take(
    self, rows: np.ndarray, size: int, craft: Callable[[], threats.Parameters]
  ) -> threats.Parameters:
    """The candidates of these rows, out of `size`; from `craft` if any is new."""
    if self._table is not None and self._known[rows].all():
      return _tables.select(self._table, rows)
    crafted = craft()
    if self._table is None:
      first = _tables.select(crafted, np.array(0))
      self._table = _tables.rows_like(first, size, sparse=True)
      self._known = np.zeros(size, bool)
    for row in rows.tolist():
      _tables.reserve(self._table, row, row + 1)
    _tables.assign(self._table, rows, crafted)
    self._known[rows] = True
    return crafted
