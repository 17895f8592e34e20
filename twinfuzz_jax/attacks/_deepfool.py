"""DeepFool (Moosavi-Dezfooli et al., 2016): steps to the nearest boundary."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors, kernels, models
from twinfuzz_jax.attacks import _attack


class _State(NamedTuple):
  step: jax.Array
  image: jax.Array
  offset: jax.Array  # The sum of the moves, before overshoot and clipping.
  going: jax.Array


class _Boundary(NamedTuple):
  """One class's boundary, as if the model were linear."""

  gap: jax.Array
  move: jax.Array  # Just across it.


@functools.cache
def deepfool(
  *, steps: int = 50, candidates: int = 10, overshoot: float = 0.02
) -> _attack.Attack:
  """The L2 attack. Iterates are clipped to [0, 1]; misclassified images stay put.

  Moosavi-Dezfooli et al., "DeepFool: A Simple and Accurate Method to Fool Deep Neural
  Networks", 2016.

  Args:
    steps: The most steps.
    candidates: How many of the image's leading classes count, its own included.
    overshoot: Lengthens the total offset by this share.

  Example:
    >>> attacks.deepfool(candidates=3).minimal
    True
  """
  _errors.check_number("steps of deepfool", steps, 1, whole=True)
  _errors.check_number("candidates of deepfool", candidates, 2, whole=True)
  _errors.check_number("overshoot of deepfool", overshoot, 0)

  def perturb(
    classifier: models.Classifier,
    image: jax.Array,
    label: jax.Array,
    budget: kernels.Budget,
    key: jax.Array,
  ) -> jax.Array:
    clean = classifier(image)
    classes = len(clean)
    rivals = jax.lax.top_k(clean, min(candidates, classes))[1][1:]

    def step(s: _State) -> _State:
      logits, pull_back = jax.vjp(classifier, s.image)

      # One rival at a time, so memory does not grow with the candidates.
      def nearer(best: _Boundary, rival: jax.Array) -> tuple[_Boundary, None]:
        contrast = jax.nn.one_hot(rival, classes) - jax.nn.one_hot(label, classes)
        (normal,) = pull_back(contrast)
        size = kernels.length(normal, "l2")
        gap = jnp.abs(logits[rival] - logits[label]) / size
        found = _Boundary(gap, (gap + 1e-4) * normal / size)
        return _attack.where(gap < best.gap, found, best), None

      none = _Boundary(jnp.array(jnp.inf), jnp.zeros_like(image))
      nearest, _ = jax.lax.scan(nearer, none, rivals)
      offset = s.offset + nearest.move
      x = jnp.clip(image + (1 + overshoot) * offset, 0, 1)
      going = (classifier(x).argmax() == label) & jnp.isfinite(nearest.gap)
      return _State(s.step + 1, x, offset, going)

    start = _State(jnp.int32(0), image, jnp.zeros_like(image), clean.argmax() == label)
    return jax.lax.while_loop(lambda s: (s.step < steps) & s.going, step, start).image

  settings = {"steps": steps, "candidates": candidates, "overshoot": overshoot}
  passes = min(steps, 10) * (candidates + 1)
  return _attack.Attack(
    "deepfool", perturb, minimal=True, passes=passes, settings=settings
  )
