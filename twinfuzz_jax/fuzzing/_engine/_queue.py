"""The host's queue of inputs that wait to be mutated."""

from typing import Any, NamedTuple

import jax
import numpy as np

from twinfuzz_jax import _errors, _files
from twinfuzz_jax.fuzzing import _parts


class Entries(NamedTuple):
  """Queue entries; every leaf has a row for each."""

  images: np.ndarray
  seeds: np.ndarray  # Each one's root seed.
  is_seed: np.ndarray
  state: Any


def rows_like(example: Any, count: int) -> Any:
  """Zeroed host arrays with `count` rows of an example's shapes."""
  return jax.tree.map(lambda a: _files.scratch((count, *a.shape), a.dtype), example)


def assign(table: Any, rows: Any, values: Any) -> None:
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

  @property
  def room(self) -> int:
    return len(self._born) - len(self)

  def tell(self, entries: Entries, step: int) -> None:
    """Adds entries, for which there must be `room`."""
    free = np.ones(len(self._born), bool)
    free[self._order] = False
    slots = np.flatnonzero(free)[: len(entries.seeds)]
    assign(self._slots, slots, entries)
    self._born[slots], self._visits[slots] = step, 0
    self._order = np.concatenate([self._order, slots])

  def waiting(self, step: int) -> _parts.Waiting:
    order, slots = self._order, self._slots
    ages = step - self._born[order]
    return _parts.Waiting(
      slots.seeds[order], ages, self._visits[order], slots.is_seed[order]
    )

  def ask(
    self, scheduler: _parts.Scheduler, count: int, step: int, seed: int
  ) -> tuple[Entries, np.ndarray | None]:
    """The scheduler's choice of up to `count` entries, and their energy."""
    generator = np.random.default_rng([seed, step])
    positions, energy, leave = scheduler.choose(self.waiting(step), count, generator)
    if not 1 <= len(positions) <= count:
      raise _errors.InputError(
        f"A scheduler must choose 1 to {count} entries, not {len(positions)}."
      )
    slots = self._order[positions]
    np.add.at(self._visits, slots, 1)
    self._order = np.delete(self._order, positions if leave is None else leave)
    return select(self._slots, slots), energy

  def drop_lineages(self, finished: np.ndarray) -> None:
    """Removes the entries whose root seed is marked in `finished`."""
    self._order = self._order[~finished[self._slots.seeds[self._order]]]

  def state(self) -> dict[str, Any]:
    order = self._order
    entries = select(self._slots, order)
    return {
      "entries": entries,
      "born": self._born[order],
      "visits": self._visits[order],
    }

  def restore(self, state: dict[str, Any]) -> None:
    self._order = order = np.arange(len(state["born"]))
    assign(self._slots, order, state["entries"])
    self._born[order], self._visits[order] = state["born"], state["visits"]
