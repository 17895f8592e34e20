"""The nearest fault: the smallest ball around an image that holds an error."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors, kernels, models
from twinfuzz_jax.attacks import _attack

# These fall along a cosine, from the first value to the second.
_TEMPERATURE = (0.25, 0.001)  # At first, several wrong classes steer together.
_STEP = (1.0, 0.02)  # As a share of the radius.
_MOST_CHANGE = (0.5, 0.005)  # Of the radius in one step, once there is an error.
_LEAST_GROWTH = 1.15  # Of the radius in one step, until there is an error.


class _State(NamedTuple):
  image: jax.Array
  radius: jax.Array
  nearest: jax.Array  # The nearest error so far,
  distance: jax.Array  # and how far it is; infinite if there is none.


def _usable(slope: jax.Array, image: jax.Array) -> jax.Array:
  """The gradient, without the pixels that it would push out of [0, 1]."""
  return jnp.where(jnp.where(slope > 0, image >= 1, image <= 0), 0, slope)


@functools.cache
def nearest(*, steps: int = 50) -> _attack.Attack:
  """Shrinks a ball while it holds an error, and grows it while it holds none.

  After Pintor et al., "Fast Minimum-norm Adversarial Attacks through Adaptive Norm
  Constraints", 2021. It works in the budget's norm, and ignores its eps. Returns the
  nearest error that it found, or else the image.

  Example:
    >>> inputs = (model, split.images, split.labels, budget)
    >>> attacks.run(attacks.nearest(), *inputs, project=False).distances.shape
    (32,)
  """
  _errors.check_number("steps of nearest", steps, 1, whole=True)

  def perturb(
    classifier: models.Classifier,
    image: jax.Array,
    label: jax.Array,
    budget: kernels.Budget,
    key: jax.Array,
  ) -> jax.Array:
    norm = budget.norm

    def score(x: jax.Array, temperature: jax.Array) -> tuple[jax.Array, jax.Array]:
      logits = classifier(x)
      return temperature * kernels.log_odds(logits / temperature, label), logits

    def step(number: jax.Array, s: _State) -> _State:
      fall = (1 + jnp.cos(jnp.pi * number / steps)) / 2
      temperature, size, most = (
        low + (high - low) * fall for high, low in (_TEMPERATURE, _STEP, _MOST_CHANGE)
      )
      slope, logits = jax.grad(score, has_aux=True)(s.image, temperature)
      slope = _usable(kernels.finite(slope), s.image)
      distance = kernels.distance(s.image, image, norm)
      is_nearer = _attack.is_error(logits, label) & (distance < s.distance)
      best = jnp.where(is_nearer, distance, s.distance)

      # Where the model is flat, it tries a random direction, each way in turn.
      way_out = noise * (1 - 2 * (number % 2))
      direction = kernels.steepest(jnp.where(slope.any(), slope, way_out), norm)
      # Where the boundary would lie if the model were linear, and a little beyond.
      gap = 3 * kernels.slack(logits) - kernels.margin(logits, label)
      change = gap / jnp.maximum((slope * direction).sum(), 1e-12)
      radius = jnp.where(
        jnp.isfinite(best),
        jnp.minimum(distance + jnp.clip(change, -most * best, most * best), best),
        # Where the gradient all but vanishes, that estimate is far too long.
        jnp.maximum(
          distance + jnp.minimum(1.1 * change, jnp.maximum(distance, first_reach)),
          _LEAST_GROWTH * s.radius,
        ),
      )
      length = jnp.maximum(size * radius, radius - distance)
      return _State(
        kernels.mutate(s.image, direction, length, image, kernels.Budget(radius, norm)),
        radius,
        jnp.where(is_nearer, s.image, s.nearest),
        best,
      )

    noise = jax.random.normal(key, image.shape)
    first_reach = 0.1 * kernels.length(jnp.ones_like(image), norm)
    start = _State(image, jnp.zeros(()), image, jnp.array(jnp.inf))
    return jax.lax.fori_loop(0, steps + 1, step, start).nearest

  return _attack.Attack(
    "nearest", perturb, minimal=True, passes=2 * steps + 6, settings={"steps": steps}
  )
