"""The host's queue of inputs that wait to be mutated."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from twinfuzz_jax import threats
from twinfuzz_jax.fuzzing._engine import _tables
from twinfuzz_jax.fuzzing._observation import PyTree


class Entries(NamedTuple):
  """Queue entries; every leaf has a row for each."""

  parameters: threats.Parameters  # For the ball, the images.
  seeds: np.ndarray  # Each one's root seed.
  is_seed: np.ndarray
  state: PyTree


class Queue:
  """A fixed number of slots, so that neither memory nor work grows with a run.

  Attributes:
    order: The slots in use, oldest entry first. The other attributes are by slot.
    born: The step at which an entry was added.
    scores: Of the entries that are children, from the step that made them.
  """

  def __init__(self, example: Entries, scores: Iterable[str], capacity: int) -> None:
    self.entries: Entries = _tables.rows_like(example, capacity)
    self.scores = _tables.Scores(scores, capacity)
    self.born, self.visits = np.zeros((2, capacity), np.int64)
    self.order = np.zeros(0, np.int64)

  def __len__(self) -> int:
    return len(self.order)

  @property
  def room(self) -> int:
    return len(self.born) - len(self)

  def add(
    self, entries: Entries, step: int, scores: Mapping[str, np.ndarray] | None = None
  ) -> None:
    """Adds entries, for which there must be `room`."""
    free = np.ones(len(self.born), bool)
    free[self.order] = False
    slots = np.flatnonzero(free)[: len(entries.seeds)]
    _tables.assign(self.entries, slots, entries)
    if scores:
      self.scores.assign(slots, scores)
    self.born[slots], self.visits[slots] = step, 0
    self.order = np.concatenate([self.order, slots])

  def take(self, positions: np.ndarray, leave: np.ndarray) -> Entries:
    """The entries at `positions`, counted as visited. Those at `leave` are removed."""
    slots = self.order[positions]
    np.add.at(self.visits, slots, 1)
    self.order = np.delete(self.order, leave)
    return _tables.select(self.entries, slots)

  def drop_lineages(self, retired: np.ndarray) -> None:
    """Removes the entries whose root seed is marked in `retired`."""
    self.order = self.order[~retired[self.entries.seeds[self.order]]]

  def state(self) -> dict[str, PyTree]:
    order = self.order
    return {
      "entries": _tables.as_saved(_tables.select(self.entries, order)),
      "born": self.born[order],
      "visits": self.visits[order],
      "scores": self.scores.select(order),
    }

  def restore(self, state: dict[str, PyTree]) -> None:
    self.order = order = np.arange(len(state["born"]))
    _tables.assign(self.entries, order, _tables.from_saved(Entries, state["entries"]))
    self.born[order], self.visits[order] = state["born"], state["visits"]
    self.scores.restore(state["scores"])
