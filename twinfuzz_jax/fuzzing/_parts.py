"""A fuzzer, and the kinds of part that it is made of.

Shapes: B parents in a step, C children each. Functions of an `Observation` are
pure and see one image; the library adds batching and compilation.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from twinfuzz_jax import _errors, data, models
from twinfuzz_jax.fuzzing._observation import Observation, PyTree

# A scalar of one image: an objective to ascend, or a score to filter by.
Objective = Callable[[Observation], jax.Array]


def _no_state(*_: object) -> None:
  return None


@dataclasses.dataclass(frozen=True, eq=False)
class Mutator:
  """Proposes a parent's children."""

  # (parent, key) -> `parent.replace(image=...)`, with a new `entry_state` if any.
  step: Callable[[Observation, jax.Array], Observation]
  _: dataclasses.KW_ONLY
  children: int = 1  # C, the most mutations in one visit.
  chained: bool = True  # Each child comes from the one before; else all are siblings.
  init: Callable[[Observation], PyTree] = _no_state  # A seed's `entry_state`.
  # (parent, key) -> the `visit_state` that all of its children see.
  begin: Callable[[Observation, jax.Array], PyTree] | None = None
  may_rest: bool = False  # A child that equals its parent still counts.

  def __post_init__(self) -> None:
    _errors.check_number("The mutations per visit", self.children, 1, 1000, whole=True)


@dataclasses.dataclass(frozen=True, eq=False)
class Filter:
  """Passes an image whose score reaches a threshold. True counts as 1; NaN fails."""

  name: str
  score: Objective
  _: dataclasses.KW_ONLY
  minimum: float = 1.0
  drop: float | None = None  # In place of `minimum`: this quantile of the candidates.
  top: int | None = None  # Also keeps only so many of one parent's children.
  remedy: str = ""  # How to widen it; shown when it leaves nothing.

  def __post_init__(self) -> None:
    if self.drop is not None:
      _errors.check_number(f"The share that {self.name} drops", self.drop, 0, 1)


class Children(NamedTuple):
  """One step's children, as feedback sees them."""

  measures: PyTree  # [B, C, ...], from `Feedback.measure`.
  eligible: jax.Array  # [B, C]: real, and past the queue filters.
  real: jax.Array  # [B, C]: neither padding nor beyond the parent's energy.
  seeds: jax.Array  # [B]: each parent's root seed; -1 for padding.
  seed_state: PyTree  # [B, ...]
  run_state: PyTree
  keys: jax.Array  # [B]: for any randomness.


class Merged(NamedTuple):
  """What feedback decides."""

  queue: jax.Array  # [B, C]: the children to mutate again.
  seed_state: PyTree  # [B, ...]; of rows with one root seed, the last is kept.
  run_state: PyTree
  keep: jax.Array | bool = True  # [B, C]: false for a child that is to be no case.


@dataclasses.dataclass(frozen=True, eq=False)
class Feedback:
  """Decides which children join the queue, and keeps the state to do so."""

  measure: Callable[[Observation], PyTree]
  merge: Callable[[Children], Merged]  # Once per step, on the whole batch in order.
  _: dataclasses.KW_ONLY
  init_seed: Callable[[Observation], PyTree] = _no_state
  # (guiding model, prepared) -> the first `run_state`.
  init_run: Callable[[models.Classifier, PyTree], PyTree] = _no_state


class Waiting(NamedTuple):
  """The queue as a scheduler sees it, oldest entry first."""

  seeds: np.ndarray  # Each entry's root seed.
  ages: np.ndarray  # Steps since it was queued.
  visits: np.ndarray  # How often it has been chosen.
  is_seed: np.ndarray  # It is a root seed itself.


class Choice(NamedTuple):
  """The entries to mutate next."""

  positions: np.ndarray  # Into `Waiting`; at least one, at most the batch size.
  energy: np.ndarray | None = None  # Children for each; by default all C.
  leave: np.ndarray | None = None  # The positions to remove; by default the chosen.


def _oldest(waiting: Waiting, batch_size: int, _: np.random.Generator) -> Choice:
  return Choice(np.arange(min(batch_size, len(waiting.seeds))))


def _top_up(waiting: Waiting, batch_size: int) -> int:
  return batch_size - len(waiting.seeds)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Scheduler:
  """Hands out entries and energy, on the host. By default: first in, first out."""

  # (queue, batch size, generator) -> this step's parents.
  choose: Callable[[Waiting, int, np.random.Generator], Choice] = _oldest
  # (queue, batch size) -> how many seeds join first. They cycle.
  intake: Callable[[Waiting, int], int] = _top_up
  batch_size: int = 2048  # The most that the default batch size may be.
  patience: int = 3  # A run gives up after so many visits to each seed without a case.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Fuzzer:
  """A fuzzing method, as a record of parts. `replace` one for an ablation."""

  mutator: Mutator | None  # With None, the seeds themselves are the cases.
  seed_filters: Sequence[Filter] = ()  # A candidate that passes all is a seed.
  case_filters: Sequence[Filter] = ()  # A child that passes all is a case.
  queue_filters: Sequence[Filter] = ()  # Feedback may queue a child that passes all.
  feedback: Feedback | None = None  # With None, nothing is queued.
  scheduler: Scheduler = dataclasses.field(default_factory=Scheduler)
  # Stored with each case, beside its SSIM and distance.
  scores: Mapping[str, Objective] = dataclasses.field(default_factory=dict)
  bounded: bool = True  # Seeds and children are projected onto the budget's ball.
  needs_twin: bool = False
  seed_attack: Sequence[str] = ()  # The attacks that make candidates by default.
  # (subject, training images, seed) -> what parts read as `prepared`: by name, an
  # array, a dictionary of arrays, or a model.
  prepare: Callable[[models.Classifier, data.Split, int], Mapping[str, Any]] | None = (
    None
  )
  # Further models for `prepared`, which the user supplied.
  given: Mapping[str, models.Classifier] = dataclasses.field(default_factory=dict)
  # Raises `InputError` for a subject that the method cannot work on.
  check: Callable[[models.Classifier], object] = _no_state

  def __post_init__(self) -> None:
    named: dict[str, Filter] = {}
    for each in (*self.seed_filters, *self.case_filters, *self.queue_filters):
      if named.setdefault(each.name, each) is not each:
        raise _errors.InputError(f"Two filters are named {each.name!r}. Rename one.")

  def replace(self, **changes: object) -> "Fuzzer":
    return dataclasses.replace(self, **changes)  # type: ignore[arg-type]


def filters_of(fuzzer: Fuzzer) -> dict[str, Filter]:
  every = (*fuzzer.seed_filters, *fuzzer.case_filters, *fuzzer.queue_filters)
  return {each.name: each for each in every}
