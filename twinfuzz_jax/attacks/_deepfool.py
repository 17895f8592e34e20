"""DeepFool (Moosavi-Dezfooli et al., 2016): steps to the nearest boundary."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors, kernels, models
from twinfuzz_jax.attacks import _attack


@functools.cache
def deepfool(
  *, steps: int = 50, candidates: int = 10, overshoot: float = 0.02
) -> _attack.Attack:
  """The L2 attack. Iterates are clipped to [0, 1]; misclassified images stay put.

  Args:
    steps: The most steps.
    candidates: How many of the image's leading classes count, its own included.
    overshoot: Lengthens the total offset by this share.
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

    def step(carry: Any) -> Any:
      count, x, offset, _ = carry
      logits, pull_back = jax.vjp(classifier, x)

      # One rival at a time, so memory does not grow with the candidates.
      def nearer(best: Any, rival: jax.Array) -> tuple[Any, None]:
        contrast = jax.nn.one_hot(rival, classes) - jax.nn.one_hot(label, classes)
        (normal,) = pull_back(contrast)
        size = kernels.length(normal, "l2")
        gap = jnp.abs(logits[rival] - logits[label]) / size
        found = (gap, (gap + 1e-4) * normal / size)
        return jax.tree.map(
          functools.partial(jnp.where, gap < best[0]), found, best
        ), None

      (gap, move), _ = jax.lax.scan(nearer, (jnp.inf, jnp.zeros_like(x)), rivals)
      offset += move
      x = jnp.clip(image + (1 + overshoot) * offset, 0, 1)
      going = (classifier(x).argmax() == label) & jnp.isfinite(gap)
      return count + 1, x, offset, going

    start = (0, image, jnp.zeros_like(image), clean.argmax() == label)
    return jax.lax.while_loop(lambda c: (c[0] < steps) & c[3], step, start)[1]

  settings = {"steps": steps, "candidates": candidates, "overshoot": overshoot}
  passes = min(steps, 10) * (candidates + 1)
  return _attack.Attack(
    "deepfool", perturb, minimal=True, passes=passes, settings=settings
  )
