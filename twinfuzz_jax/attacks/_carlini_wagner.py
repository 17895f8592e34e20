"""Carlini and Wagner's L2 attack (2017), untargeted."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from twinfuzz_jax import _errors, kernels, models
from twinfuzz_jax.attacks import _attack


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

  Args:
    steps: Adam's, in each round. A round ends once a tenth of them gain nothing.
    rounds: Of the search for the constant: tenfold until a success, then bisection.
    learning_rate: Adam's.
    constant: The margin's first weight against the squared distance.
    confidence: The margin by which an error must be wrong.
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
    home = jnp.arctanh(0.999999 * (2 * image - 1))

    def loss(w: jax.Array, weight: jax.Array) -> Any:
      x = (jnp.tanh(w) + 1) / 2
      logits, squared = classifier(x), jnp.square(x - image).sum()
      short = confidence - kernels.margin(logits, label)
      wrong = _attack.is_error(logits, label) & (short <= 0)
      # Aiming past the margin that replay needs lets the iterates cross it.
      hinge = jnp.maximum(short + 2 * kernels.slack(jax.lax.stop_gradient(logits)), 0)
      return squared + weight * hinge, (x, jnp.where(wrong, squared, jnp.inf))

    def descend(weight: jax.Array, best: Any) -> Any:
      def step(c: Any) -> Any:
        turn, _, before, w, moments, success, (closest, least) = c
        (value, (x, squared)), g = jax.value_and_grad(loss, has_aux=True)(w, weight)
        update, moments = adam.update(jnp.nan_to_num(g), moments)
        check = turn % max(steps // 10, 1) == 0
        stalled, before = (
          check & (value > 0.9999 * before),
          jnp.where(check, value, before),
        )
        best = jnp.where(squared < least, x, closest), jnp.minimum(squared, least)
        success |= jnp.isfinite(squared)
        return turn + 1, stalled, before, w + update, moments, success, best

      start = (0, False, jnp.inf, home, adam.init(home), False, best)
      return jax.lax.while_loop(lambda c: (c[0] < steps) & ~c[1], step, start)[-2:]

    def search(_: int, carry: Any) -> Any:
      weight, low, high, best = carry
      success, best = descend(weight, best)
      low, high = jnp.where(success, low, weight), jnp.where(success, weight, high)
      weight = jnp.where(jnp.isfinite(high), (low + high) / 2, 10 * weight)
      return weight, low, high, best

    already = jnp.where(classifier(image).argmax() == label, jnp.inf, 0.0)
    start = (float(constant), 0.0, jnp.inf, (image, already))
    return jax.lax.fori_loop(0, rounds, search, start)[-1][0]

  passes = steps * rounds  # Two a step, but most rounds end early.
  return _attack.Attack("cw", perturb, minimal=True, passes=passes, settings=settings)
