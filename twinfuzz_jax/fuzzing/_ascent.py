"""The mutator that ascends an objective's gradient."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors, kernels, threats
from twinfuzz_jax._runtime import _jax_internals
from twinfuzz_jax.fuzzing import _parts
from twinfuzz_jax.fuzzing._observation import NoGradients, Observation, PyTree

_RULES = ("steepest", "raw", "rms")
# An attribute of `ascend`'s step, so that `check_threat` need not trace it to know.
FOLLOWS_GRADIENTS = "follows_gradients"


def _unit_rms(gradient: PyTree) -> PyTree:
  leaves = jax.tree.leaves(gradient)
  values = leaves[0] if len(leaves) == 1 else jnp.concatenate([*map(jnp.ravel, leaves)])
  rms = jnp.sqrt(jnp.square(values).mean())
  return jax.tree.map(lambda g: g / (rms + 1e-5), gradient)


def direction(
  objective: _parts.Objective, seen: Observation, rule: str
) -> threats.Parameters:
  """The move of size 1 up an objective, by one of `ascend`'s rules.

  It has the structure of `seen.parameters`: under the ball, it is an image.
  """
  threat, origin, parameters = seen.budget, seen.origin, seen.parameters
  if not threats.is_differentiable(threat):
    raise NoGradients(
      f"The threat {threats.name_of(threat)} has no gradients for a mutator to follow."
    )

  def height(parameters: threats.Parameters) -> jax.Array:
    value = objective(seen.replace(parameters=parameters))
    return _parts.one_number("An objective", value)

  precision = seen._context.search_precision or _jax_internals.matmul_precision()
  with jax.default_matmul_precision(precision):
    gradient = threats.gradient(height, parameters)
  if rule == "steepest":
    return threats.steepest(threat, origin, parameters, gradient)
  if threats.is_ball(threat):
    return _unit_rms(gradient) if rule == "rms" else gradient
  # Step sizes are made for pixels, whose range is 1. So that they mean the same in any
  # unit, each parameter is measured as a share of its range: twice its limit.
  limits = threats.steepest(threat, origin, parameters, gradient)

  def times_range(move: PyTree) -> PyTree:
    return jax.tree.map(lambda m, limit: 2 * jnp.abs(limit) * m, move, limits)

  gradient = times_range(gradient)
  return times_range(_unit_rms(gradient) if rule == "rms" else gradient)


def ascend(
  objective: _parts.Objective,
  *,
  steps: int,
  step_size: float | _parts.Objective,
  rule: str = "steepest",
  jitter: float = 0.5,
  transform: Callable[[PyTree, jax.Array], PyTree] | None = None,
  begin: Callable[[Observation, jax.Array], PyTree] | None = None,
) -> _parts.Mutator:
  """Successive steps up an objective; each iterate is a child.

  It moves the threat's parameters, so it works under any differentiable threat.

  Args:
    objective: A scalar of one `Observation`.
    steps: The steps in one visit.
    step_size: See `rule`. A function gives each lineage its own, from its seed.
    rule: "steepest" moves `step_size * eps` in the budget's norm (for Linf, along
      the gradient's sign); "raw" moves `step_size` times the gradient, and "rms"
      times the gradient over its root mean square. Under another threat, a parameter's
      limit takes the place of eps, and the last two rules measure each parameter as a
      share of twice its limit.
    jitter: Each step is scaled by a draw from U(1 - jitter, 1 + jitter).
    transform: `(move, key) -> move`, applied before the step size.
    begin: As in `Mutator`.

  Example:
    >>> fuzzing.ascend(lambda child: child.fol, steps=3, step_size=0.5).children
    3
  """
  if rule not in _RULES:
    raise _errors.unknown("step rule", rule, _RULES)
  if not callable(objective):
    raise _errors.InputError(f"An objective must be a function, not {objective!r}.")
  if not callable(step_size):
    _errors.check_number("step_size", step_size, 0)
  _errors.check_number("jitter", jitter, 0, 1)

  def init(seed: Observation) -> jax.Array:
    return jnp.float32(step_size(seed) if callable(step_size) else step_size)

  def step(parent: Observation, key: jax.Array) -> Observation:
    size_key, transform_key = jax.random.split(key)
    move, size = direction(objective, parent, rule), parent.entry_state
    if transform:
      move = transform(move, transform_key)
    if jitter:
      size *= jax.random.uniform(size_key, (), float, 1 - jitter, 1 + jitter)
    # The engine projects, if the fuzzer is bounded.
    if not threats.is_ball(parent.budget):
      return parent.replace(parameters=threats.moved(parent.parameters, move, size))
    moved = kernels.mutate(parent.image, move, size, parent.origin, None)
    return parent.replace(image=moved)

  vars(step)[FOLLOWS_GRADIENTS] = True
  return _parts.Mutator(step, children=steps, init=init, begin=begin)
