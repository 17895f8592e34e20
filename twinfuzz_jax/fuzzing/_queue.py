"""The host's queue of inputs that wait to be mutated."""

from typing import Any, NamedTuple

import jax
import numpy as np

from twinfuzz_jax import _errors
from twinfuzz_jax.fuzzing import _parts


class Entries(NamedTuple):
  """Queue entries; every leaf has a row for each."""

  images: np.ndarray
  seeds: np.ndarray  # Each one's root seed.
  is_seed: np.ndarray
  state: Any


def rows_like(example: Any, count: int) -> Any:
  """Zeroed host arrays with `count` rows of an example's shapes."""
  return jax.tree.map(lambda a: np.zeros((count, *a.shape), a.dtype), example)


def assign(table: Any, rows: np.ndarray, values: Any) -> None:
  for to, new in zip(jax.tree.leaves(table), jax.tree.leaves(values), strict=True):
    to[rows] = new


def select(table: Any, rows: Any) -> Any:
  return jax.tree.map(lambda a: a[rows], table)


class Queue:
  """A fixed number of slots, so that neither memory nor work grows with a run."""

  def __init__(self, example: Entries, capacity: int) -> None:
    self._slots: Entries = rows_like(example, capacity)
    self._born, self._visits = np.zeros((2, capacity), np.int64)
    self._order = np.zeros(0, np.int64)  # The slots in use, oldest first.

  def __len__(self) -> int:
    return len(self._order)

  def tell(self, entries: Entries, step: int) -> int:
    """Adds the entries that fit; returns how many did."""
    free = np.ones(len(self._born), bool)
    free[self._order] = False
    slots = np.flatnonzero(free)[: len(entries.seeds)]
    assign(self._slots, slots, select(entries, slice(len(slots))))
    self._born[slots], self._visits[slots] = step, 0
    self._order = np.concatenate([self._order, slots])
    return len(slots)

  def ask(
    self, scheduler: _parts.Scheduler, count: int, step: int, seed: int
  ) -> tuple[Entries, np.ndarray | None]:
    """The scheduler's choice of up to `count` entries, and their energy."""
    order = self._order
    waiting = _parts.Waiting(
      self._slots.seeds[order], step - self._born[order], self._visits[order]
    )
    choice = scheduler.choose(waiting, count, np.random.default_rng([seed, step]))
    if not 1 <= len(choice.positions) <= count:
      raise _errors.InputError(
        f"A scheduler must choose 1 to {count} entries, not {len(choice.positions)}."
      )
    slots = order[choice.positions]
    np.add.at(self._visits, slots, 1)
    leaving = ~np.broadcast_to(choice.stay, slots.shape)
    self._order = np.delete(order, np.asarray(choice.positions)[leaving])
    return select(self._slots, slots), choice.energy

  def drop_lineages(self, finished: np.ndarray) -> None:
    """Removes the entries whose root seed is marked in `finished`."""
    self._order = self._order[~finished[self._slots.seeds[self._order]]]
