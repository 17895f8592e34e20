"""Carlini and Wagner's L2 attack (2017), untargeted."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from twinfuzz_jax import _errors, kernels, models
from twinfuzz_jax.attacks import _attack


class _Error(NamedTuple):
  image: jax.Array
  squared_distance: jax.Array  # Infinite if the image is no error.


class _Descent(NamedTuple):
  """Adam's state within one round."""

  step: jax.Array
  w: jax.Array  # The image before tanh.
  moments: optax.OptState
  checked_loss: jax.Array  # At the last check for progress.
  stalled: jax.Array
  success: jax.Array
  closest: _Error


class _Bisection(NamedTuple):
  """The search for the margin's weight, from round to round."""

  weight: jax.Array
  low: jax.Array
  high: jax.Array
  closest: _Error


@functools.cache
def cw(
  *,
  steps: int = 10_000,
  rounds: int = 9,
  learning_rate: float = 0.01,
  constant: float = 1e-3,
  confidence: float = 0.0,
) -> _attack.Attack:
  """Returns the closest error found, or else the image itself.

  Carlini and Wagner, "Towards Evaluating the Robustness of Neural Networks", 2017.

  Args:
    steps: Adam's, in each round. A round ends once a tenth of them gain nothing.
    rounds: Of the search for the constant: tenfold until a success, then bisection.
    learning_rate: Adam's.
    constant: The margin's first weight against the squared distance.
    confidence: The margin by which an error must be wrong.

  Example:
    >>> attack = attacks.cw(steps=1000, rounds=5)
  """
  settings = {"steps": steps, "rounds": rounds, "learning_rate": learning_rate}
  settings |= {"constant": constant, "confidence": confidence}
  for name, value in settings.items():
    whole = name in ("steps", "rounds")
    _errors.check_number(f"{name} of cw", value, int(whole), whole=whole)
  adam = optax.adam(learning_rate)

  def perturb(
    classifier: models.Classifier,
    image: jax.Array,
    label: jax.Array,
    budget: kernels.Budget,
    key: jax.Array,
  ) -> jax.Array:
    home, infinity = jnp.arctanh(0.999999 * (2 * image - 1)), jnp.float32(jnp.inf)

    def loss(w: jax.Array, weight: jax.Array) -> tuple[jax.Array, _Error]:
      x = (jnp.tanh(w) + 1) / 2
      logits, squared = classifier(x), jnp.square(x - image).sum()
      short = confidence - kernels.margin(logits, label)
      wrong = _attack.is_error(logits, label) & (short <= 0)
      # Aim at twice the margin that `is_error` needs, so that the iterates cross it.
      hinge = jnp.maximum(short + 2 * kernels.slack(jax.lax.stop_gradient(logits)), 0)
      return squared + weight * hinge, _Error(x, jnp.where(wrong, squared, jnp.inf))

    def descend(weight: jax.Array, closest: _Error) -> _Descent:
      def step(s: _Descent) -> _Descent:
        (value, found), g = jax.value_and_grad(loss, has_aux=True)(s.w, weight)
        update, moments = adam.update(jnp.nan_to_num(g), s.moments)
        check = s.step % max(steps // 10, 1) == 0
        closer = found.squared_distance < s.closest.squared_distance
        return _Descent(
          step=s.step + 1,
          w=s.w + jnp.asarray(update),
          moments=moments,
          checked_loss=jnp.where(check, value, s.checked_loss),
          stalled=check & (value > 0.9999 * s.checked_loss),
          success=s.success | jnp.isfinite(found.squared_distance),
          closest=_attack.where(closer, found, s.closest),
        )

      no = jnp.bool(False)
      start = _Descent(jnp.int32(0), home, adam.init(home), infinity, no, no, closest)
      return jax.lax.while_loop(lambda s: (s.step < steps) & ~s.stalled, step, start)

    def one_round(_: int, s: _Bisection) -> _Bisection:
      end = descend(s.weight, s.closest)
      low = jnp.where(end.success, s.low, s.weight)
      high = jnp.where(end.success, s.weight, s.high)
      weight = jnp.where(jnp.isfinite(high), (low + high) / 2, 10 * s.weight)
      return _Bisection(weight, low, high, end.closest)

    clean = _Error(image, jnp.where(classifier(image).argmax() == label, infinity, 0.0))
    start = _Bisection(jnp.float32(constant), jnp.float32(0), infinity, clean)
    return jax.lax.fori_loop(0, rounds, one_round, start).closest.image

  passes = steps * rounds  # Two a step, but most rounds end early.
  return _attack.Attack("cw", perturb, minimal=True, passes=passes, settings=settings)
