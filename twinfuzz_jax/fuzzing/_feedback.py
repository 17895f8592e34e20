"""Feedback on a lineage's best score, and on the run's coverage."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from twinfuzz_jax import evaluation, kernels
from twinfuzz_jax.fuzzing import _parts
from twinfuzz_jax.fuzzing._observation import Observation

_Run = tuple[jax.Array, jax.Array]  # A root seed, and its rows' values folded so far.


def along_lineage(
  combine: Callable[[jax.Array, jax.Array], jax.Array],
  seeds: jax.Array,
  state: jax.Array,
  values: jax.Array,
) -> tuple[jax.Array, jax.Array]:
  """Folds a batch's children into their root seeds' state, as a loop over rows would.

  Args:
    combine: An associative function, such as `jnp.maximum`.
    seeds: `[B]`, each row's root seed.
    state: `[B]`, that seed's state before the step.
    values: `[B, C]`.

  Returns:
    The state before each child, `[B, C]`, and after each row, `[B]`.
  """

  def within_a_seed(left: _Run, right: _Run) -> _Run:
    (left_seed, before), (seed, value) = left, right
    return seed, jnp.where(left_seed == seed, combine(before, value), value)

  # Sorted by seed, the earlier rows of a lineage lie just before each row.
  order = jnp.argsort(seeds, stable=True)
  seeds, state = seeds[order], state[order]
  in_row = jax.lax.associative_scan(combine, values[order], axis=1)
  _, so_far = jax.lax.associative_scan(within_a_seed, (seeds, in_row[:, -1]))
  follows = (seeds == jnp.roll(seeds, 1)).at[0].set(False)
  state = jnp.where(follows, combine(state, jnp.roll(so_far, 1)), state)[:, None]
  every = jnp.concatenate([state, combine(state, in_row)], 1)[jnp.argsort(order)]
  return every[:, :-1], every[:, -1]


def _merge(children: _parts.Children) -> _parts.Merged:
  usable = children.eligible & ~jnp.isnan(children.measures)
  scores = jnp.where(usable, children.measures, -jnp.inf)
  record = jnp.fmax(children.seed_state, -jnp.inf)
  bars, record = along_lineage(jnp.maximum, children.seeds, record, scores)
  return _parts.Merged(scores > bars, record, children.run_state)


def best_of_lineage(score: _parts.Objective) -> _parts.Feedback:
  """Queues a child whose score beats its root seed's and every earlier descendant's.

  Example:
    >>> feedback = fuzzing.best_of_lineage(lambda child: child.fol)
  """
  return _parts.Feedback(score, _merge, init_seed=score)


def coverage_gains(
  covered: jax.Array, bits: jax.Array, mask: jax.Array
) -> tuple[jax.Array, jax.Array]:
  """`kernels.cover` for a step's children, `[B, C]`, in row order."""
  covered, new = kernels.cover(covered, jax.lax.collapse(bits, 0, 2), mask.ravel())
  return covered, new.reshape(mask.shape)


def new_coverage(criterion: evaluation.Criterion) -> _parts.Feedback:
  """Queues a child that sets a bit which no eligible child has set before it.

  A criterion that needs neuron ranges reads them from `prepared["ranges"]`.

  Example:
    >>> feedback = fuzzing.new_coverage(evaluation.Criterion("nc", 0.5))
  """

  def measure(child: Observation) -> jax.Array:
    ranges = child.prepared["ranges"] if criterion.needs_ranges else None
    return criterion.bits([out[None] for out in child.layer_outputs], ranges)[0]

  def merge(children: _parts.Children) -> _parts.Merged:
    covered, new = coverage_gains(
      children.run_state, children.measures, children.eligible
    )
    return _parts.Merged(new > 0, children.seed_state, covered)

  return _parts.Feedback(
    measure, merge, init_run=lambda model, _: criterion.empty(model)
  )
