"""RobOT's FOL-Fuzz (Wang et al., 2021): ascends the first-order loss."""

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors, fuzzing
from twinfuzz_jax.fuzzers import _shared
from twinfuzz_jax.fuzzing import Observation

_VARIANTS = ("paper", "code")
_CONVERGED = 1e-18  # The paper's xi.


def robot(
  *,
  variant: str = "paper",
  fol_weight: float = 1.0,
  classes: int | None = None,
  steps: int | None = None,
  step_size: float = 0.1,
  max_queued: int = 20,
  bounded: bool = True,
) -> fuzzing.Fuzzer:
  """Queues mutants whose FOL sets a record, and reports those that change class.

  Wang et al., "RobOT: Robustness-Oriented Testing for Deep Learning Systems", 2021.

  Args:
    variant: The "paper", or the authors' "code".
    fol_weight: The weight of FOL in the objective.
    classes: How many leading classes the paper's objective reads; by default five.
    steps: In one visit; by default 3, and 2 for the code.
    step_size: Times U(0.5, 1.5), times the raw gradient.
    max_queued: The most mutants of one seed that are queued, so that a run moves on.
    bounded: False lets mutants leave the budget's ball.

  Example:
    >>> fuzzers.robot(variant="code").mutator.children
    2
  """
  if variant not in _VARIANTS:
    raise _errors.unknown("variant of robot", variant, _VARIANTS)
  paper = variant == "paper"

  def begin(parent: Observation, _: jax.Array) -> jax.Array:
    return (
      _shared.leading_classes(parent.logits, classes) if paper else parent.target[None]
    )

  def objective(observation: Observation) -> jax.Array:
    leading = jax.nn.softmax(observation.logits)[observation.visit_state]
    return leading[1:].sum() - leading[0] + fol_weight * observation.fol

  def merge(c: fuzzing.Children) -> fuzzing.Merged:
    (record, count), fol = c.seed_state, jnp.where(c.eligible, c.measures, -1)
    fol = jnp.nan_to_num(fol, nan=-1)
    bars, record = fuzzing.along_lineage(jnp.maximum, c.seeds, record, fol)
    good = (fol >= bars) | ((fol >= 0) & (fol < _CONVERGED)) if paper else fol > bars
    earlier, count = fuzzing.along_lineage(jnp.add, c.seeds, count, good.astype(int))
    queue = good & (earlier < max_queued)
    return fuzzing.Merged(queue, (record, count), None, keep=good if paper else True)

  def init_seed(seed: Observation) -> tuple[jax.Array, jax.Array]:
    return jnp.nan_to_num(seed.fol) if paper else jnp.float32(0), jnp.int32(0)

  changed = fuzzing.Filter(
    "class_change", lambda child: child.logits.argmax() != child.visit_state[0]
  )
  sensitive = fuzzing.Filter(
    "gradient",
    lambda observation: observation.fol,
    minimum=1e-3,
    remedy="Use the fuzzer's `variant='paper'`, which keeps every seed.",
  )
  return fuzzing.Fuzzer(
    name="robot",
    seed_filters=[] if paper else [sensitive],
    mutator=fuzzing.ascend(
      objective,
      steps=(3 if paper else 2) if steps is None else steps,
      step_size=step_size,
      rule="raw",
      begin=begin,
    ),
    case_filters=[changed],
    queue_filters=[] if paper else [_shared.within(0.5)],
    feedback=fuzzing.Feedback(
      lambda observation: observation.fol, merge, init_seed=init_seed
    ),
    scores={"fol": lambda observation: observation.fol},
    bounded=bounded,
    check=lambda model: _shared.class_count(classes, model.num_classes),
  )
