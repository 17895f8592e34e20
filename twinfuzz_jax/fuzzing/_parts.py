"""A fuzzer, and the kinds of part that it is made of.

Shapes: B parents in a step, C children each. Functions of an `Observation` are
pure and see one image; the library adds batching and compilation.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors, attacks, data, models
from twinfuzz_jax.fuzzing._calls import check_calls, no_state
from twinfuzz_jax.fuzzing._observation import Observation, PyTree
from twinfuzz_jax.fuzzing._schedulers import Scheduler

# A scalar of one image: an objective to ascend, or a score to filter by.
Objective = Callable[[Observation], jax.Array]


def one_number(maker: str, value: jax.Array | None) -> jax.Array:
  if value is None or jnp.shape(value):
    found = "None" if value is None else f"shape {jnp.shape(value)}"
    raise _errors.InputError(
      f"{maker} must return one number for one image, not {found}."
    )
  return value


@dataclasses.dataclass(frozen=True, eq=False)
class Mutator:
  """Proposes a parent's children.

  Attributes:
    step: (parent, key) -> `parent.replace(parameters=...)`, with a new `entry_state` if
      any. Under the ball alone, `image=...` means the same.
    children: C, the most mutations in one visit.
    chained: Each child comes from the one before; else all are siblings.
    init: (seed) -> its `entry_state`.
    begin: (parent, key) -> the `visit_state` that all of its children see.
    may_rest: A child that equals its parent may still be a case, or be queued.
  """

  step: Callable[[Observation, jax.Array], Observation]
  _: dataclasses.KW_ONLY
  children: int = 1
  chained: bool = True
  init: Callable[[Observation], PyTree] = no_state
  begin: Callable[[Observation, jax.Array], PyTree] | None = None
  may_rest: bool = False

  def __post_init__(self) -> None:
    check_calls(self, step="parent, key", init="seed", begin="parent, key")
    _errors.check_number("The mutations per visit", self.children, 1, 1000, whole=True)


@dataclasses.dataclass(frozen=True, eq=False)
class Filter:
  """Passes an image whose score reaches a threshold. True counts as 1; NaN fails.

  Attributes:
    drop: In place of `minimum`: this quantile of the candidates.
    top: Also keeps only so many of one parent's children.
    remedy: How to widen it; shown when it leaves nothing.
  """

  name: str
  score: Objective
  _: dataclasses.KW_ONLY
  minimum: float = 1.0
  drop: float | None = None
  top: int | None = None
  remedy: str = ""

  def __post_init__(self) -> None:
    check_calls(self, score="observation")
    if self.drop is not None:
      _errors.check_number(f"The share that {self.name} drops", self.drop, 0, 1)


class Children(NamedTuple):
  """One step's children, as feedback sees them.

  Attributes:
    measures: [B, C, ...], from `Feedback.measure`.
    eligible: [B, C]: real, moved, and past the queue filters; a case or not.
    real: [B, C]: neither padding nor beyond the parent's energy.
    seeds: [B]: each parent's root seed; -1 for padding. Rows may share one: see
      `along_lineage`.
    seed_state: [B, ...]: that of each row's root seed, before this step.
    run_state: With no batch axis.
    keys: [B]: for any randomness.
  """

  measures: PyTree
  eligible: jax.Array
  real: jax.Array
  seeds: jax.Array
  seed_state: PyTree
  run_state: PyTree
  keys: jax.Array


class Merged(NamedTuple):
  """What feedback decides.

  Attributes:
    queue: [B, C]: the children to mutate again, if eligible.
    seed_state: [B, ...]; of rows with one root seed, the last is kept.
    run_state: Of the same shapes as before.
    keep: [B, C]: false for a child that is to be no case.
  """

  queue: jax.Array
  seed_state: PyTree
  run_state: PyTree
  keep: jax.Array | bool = True


@dataclasses.dataclass(frozen=True, eq=False)
class Feedback:
  """Decides which children join the queue, and keeps the state to do so.

  Attributes:
    measure: (child) -> what `merge` needs of it.
    merge: (Children) -> Merged. Once per step, on the whole batch in order.
    init_seed: (seed) -> its first `seed_state`.
    init_run: (guiding model, `Observation.prepared`) -> the first `run_state`.
  """

  measure: Callable[[Observation], PyTree]
  merge: Callable[[Children], Merged]
  _: dataclasses.KW_ONLY
  init_seed: Callable[[Observation], PyTree] = no_state
  init_run: Callable[[models.Classifier, PyTree], PyTree] = no_state

  def __post_init__(self) -> None:
    check_calls(self, measure="child", merge="children")
    check_calls(self, init_seed="seed", init_run="model, prepared")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Fuzzer:
  """A fuzzing method, as a record of parts. `replace` one for an ablation.

  Attributes:
    mutator: With None, the seeds themselves are the cases.
    seed_filters: A candidate that passes all is a seed.
    case_filters: A child that passes all is a case.
    queue_filters: Feedback may queue a child that passes all.
    feedback: With None, nothing is queued.
    scores: Stored with each case, beside its SSIM and distance. Schedulers see them.
    bounded: Seeds and children are projected onto the threat's limit. Only the ball
      allows False.
    needs_twin: It reads `vulnerable_logits`, so a lone model gets a twin.
    seed_attack: The attacks that make candidates by default; with none, clean images.
    prepare: (subject, training images, seed) -> what parts read as `prepared`: by name,
      an array, a dictionary of arrays, or a model.
    given: Further models for `prepared`, which the user supplied.
    check: Raises `InputError` for a subject that the method cannot work on.
    needs_ball: It works on pixels, and refuses any threat but the ball.
    name: What messages call it.
    fresh_attack: Once every seed has been visited, this attack makes a batch of new
      candidates at each step, from the images that have given no seed. It should start
      at random. Its time counts in `Stats.seconds`.
    categories: For any of `scores` that is an index, the names that it stands for.
      Cases store the name.
  """

  mutator: Mutator | None
  seed_filters: Sequence[Filter] = ()
  case_filters: Sequence[Filter] = ()
  queue_filters: Sequence[Filter] = ()
  feedback: Feedback | None = None
  scheduler: Scheduler = dataclasses.field(default_factory=Scheduler)
  scores: Mapping[str, Objective] = dataclasses.field(default_factory=dict)
  bounded: bool = True
  needs_twin: bool = False
  seed_attack: Sequence[str] = ()
  prepare: (
    Callable[[models.Classifier, data.Split, int], Mapping[str, PyTree]] | None
  ) = None
  given: Mapping[str, models.Classifier] = dataclasses.field(default_factory=dict)
  check: Callable[[models.Classifier], object] = no_state
  needs_ball: bool = False
  name: str = ""
  fresh_attack: attacks.Attack | None = None
  categories: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)

  def __post_init__(self) -> None:
    check_calls(self, prepare="subject, split, seed", check="subject")
    named: dict[str, Filter] = {}
    for part in (*self.seed_filters, *self.case_filters, *self.queue_filters):
      if named.setdefault(part.name, part) is not part:
        raise _errors.InputError(f"Two filters are named {part.name!r}. Rename one.")

  def replace(self, **changes: object) -> "Fuzzer":
    return dataclasses.replace(self, **changes)  # type: ignore[arg-type]


def filters_of(fuzzer: Fuzzer) -> dict[str, Filter]:
  every = (*fuzzer.seed_filters, *fuzzer.case_filters, *fuzzer.queue_filters)
  return {part.name: part for part in every}
