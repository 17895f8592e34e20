"""The mutator that ascends an objective's gradient."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors, kernels
from twinfuzz_jax.fuzzing import _parts
from twinfuzz_jax.fuzzing._observation import Observation, PyTree

_RULES = ("steepest", "raw", "rms")


def direction(objective: _parts.Objective, seen: Observation, rule: str) -> jax.Array:
  """The move of size 1 up an objective, by one of `ascend`'s rules."""

  def height(image: jax.Array) -> jax.Array:
    return _parts.one_number("An objective", objective(seen.replace(image=image)))

  precision = kernels.BFLOAT16 if seen._context.bfloat16 else kernels.precision()
  with jax.default_matmul_precision(precision):
    gradient = jax.grad(height)(seen.image)
  if rule == "steepest":
    return seen.budget.eps * kernels.steepest(gradient, seen.budget.norm)
  if rule == "rms":
    return gradient / (jnp.sqrt(jnp.square(gradient).mean()) + 1e-5)
  return gradient


def ascend(
  objective: _parts.Objective,
  *,
  steps: int,
  step_size: float | _parts.Objective,
  rule: str = "steepest",
  jitter: float = 0.5,
  transform: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
  begin: Callable[[Observation, jax.Array], PyTree] | None = None,
) -> _parts.Mutator:
  """Successive steps up an objective; each iterate is a child.

  Args:
    objective: A scalar of one `Observation`.
    steps: The steps in one visit.
    step_size: See `rule`. A function gives each lineage its own, from its seed.
    rule: "steepest" moves `step_size * eps` in the budget's norm (for Linf, along
      the gradient's sign); "raw" moves `step_size` times the gradient, and "rms"
      times the gradient over its root mean square.
    jitter: Each step is scaled by a draw from U(1 - jitter, 1 + jitter).
    transform: `(move, key) -> move`, applied before the step size.
    begin: As in `Mutator`.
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
    # The step itself projects, if the fuzzer is bounded.
    moved = kernels.mutate(parent.image, move, size, parent.origin, None)
    return parent.replace(image=moved)

  return _parts.Mutator(step, children=steps, init=init, begin=begin)
