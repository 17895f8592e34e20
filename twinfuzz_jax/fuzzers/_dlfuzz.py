"""DLFuzz (Guo et al., 2018): raises rival classes and a few chosen neurons."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors, fuzzing, models
from twinfuzz_jax.fuzzers import _shared
from twinfuzz_jax.fuzzing import Observation

STRATEGIES = ("often_covered", "rarely_covered", "large_weights", "near_threshold")


def select(
  strategy: str, count: int, threshold: float, observation: Observation, key: jax.Array
) -> jax.Array:
  """`[N]`: 1 for each neuron to raise, and -1 for each to lower."""
  counts, is_heavy = observation.run_state
  if strategy == "near_threshold":
    kinds = np.array([layer.kind for layer in models.neuron_layers(observation.model)])
    spatial = kinds[models.layer_of_neurons(observation.model)] != "dense"
    spatial[-observation.model.num_classes :] = False
    over = observation.neurons("layer") - threshold
    above, below = (
      spatial & (over > 0) & (over < 0.25),
      spatial & (over < 0) & (over > -0.2),
    )
    above &= above.cumsum() <= count - count // 2
    return 1.0 * above - (below & (below.cumsum() <= count // 2))
  weights = {"often_covered": counts, "rarely_covered": counts.max() - counts}
  # Before any coverage all counts are zero, and the draw is uniform.
  odds = jnp.log(weights[strategy] + 1e-9 if strategy in weights else 1.0 * is_heavy)
  return _shared.top_mask(odds + jax.random.gumbel(key, odds.shape), count)


def dlfuzz(
  *,
  strategies: Sequence[str] = ("large_weights",),
  neurons: int = 5,
  classes: int | None = None,
  steps: int = 5,
  step_size: float = 0.02,
  threshold: float = 0.5,
  max_relative_distance: float = 0.02,
  bounded: bool = True,
) -> fuzzing.Fuzzer:
  """Reports mutants that change class, and queues near ones that add coverage.

  Guo et al., "DLFuzz: Differential Fuzzing Testing of Deep Learning Systems", 2018.

  Args:
    strategies: Any of "often_covered", "rarely_covered", "large_weights" and
      "near_threshold". They share the neurons evenly.
    neurons: How many are chosen at each visit.
    classes: How many leading classes the objective reads; by default five.
    steps: In one visit.
    step_size: Times the gradient over its root mean square.
    threshold: Of neuron coverage.
    max_relative_distance: Of a mutant that is queued.
    bounded: False lets mutants leave the budget's ball.

  Example:
    >>> fuzzers.dlfuzz(strategies=["rarely_covered"], steps=3).mutator.children
    3
  """
  strategies = strategies if isinstance(strategies, list | tuple) else [str(strategies)]
  for name in strategies or [""]:
    if name not in STRATEGIES:
      raise _errors.unknown("strategy", name, STRATEGIES)
  _errors.check_number("neurons of dlfuzz", neurons, len(strategies), whole=True)
  shares = [len(part) for part in np.array_split(range(neurons), len(strategies))]

  def begin(parent: Observation, key: jax.Array) -> tuple[jax.Array, jax.Array | int]:
    chosen = sum(
      select(name, shares[i], threshold, parent, jax.random.fold_in(key, i))
      for i, name in enumerate(strategies)
    )
    return _shared.leading_classes(parent.logits, classes), chosen

  def objective(observation: Observation) -> jax.Array:
    leading, chosen = (
      observation.logits[observation.visit_state[0]],
      observation.visit_state[1],
    )
    return (
      0.5 * leading[1:].sum()
      - leading[0]
      + 0.5 * (chosen * observation.neurons()).sum()
    )

  def merge(c: fuzzing.Children) -> fuzzing.Merged:
    (counts, is_heavy), active = c.run_state, c.measures & c.real[..., None]
    _, new = fuzzing.coverage_gains(
      counts[:, None] > 0, jnp.where(active, 0, -1), c.real
    )
    queue = new / len(counts) > 0.01 / (c.seeds[:, None] + 1)
    return fuzzing.Merged(queue, None, (counts + active.sum((0, 1)), is_heavy))

  def init_run(model: models.Classifier, _: object) -> tuple[jax.Array, jax.Array]:
    weights = models.incoming_weights(model)
    top = _shared.top_mask(weights, max(len(weights) // 10, 1))
    return jnp.zeros(len(weights)), (top > 0) & (weights > 0)

  def check(model: models.Classifier) -> None:
    _shared.neuron_count(model)
    _shared.class_count(classes, model.num_classes)

  return fuzzing.Fuzzer(
    name="dlfuzz",
    check=check,
    mutator=fuzzing.ascend(
      objective, steps=steps, step_size=step_size, rule="rms", jitter=0, begin=begin
    ),
    case_filters=[_shared.CLASS_CHANGE],
    queue_filters=[_shared.within(max_relative_distance)],
    feedback=fuzzing.Feedback(
      lambda child: child.neurons("layer") > threshold, merge, init_run=init_run
    ),
    bounded=bounded,
  )
