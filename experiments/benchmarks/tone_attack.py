"""An attack made for `convnet4_tone`, whose tone curve could mislead others.

The curve rises, so it maps each pixel's range within a Linf ball to another range. This
attack searches those ranges, behind the curve, with `adaptive`'s gradient attack.
"""

import functools

import jax
import jax.numpy as jnp

from twinfuzz_jax import attacks
from twinfuzz_jax.attacks import _adaptive, _rounds
from twinfuzz_jax.models._zoo import _convnet

CURVE = "tone/bias"


def _search(task: _rounds.Task, start: jax.Array, is_fresh: jax.Array) -> _rounds.Point:
  model, curve = task.classifier, _convnet.ToneCurve()
  straight = model.replace(params=model.params | {CURVE: curve.bias[...]})
  curve.bias[...] = model.params[CURVE]
  heights = jnp.append(0, curve.rises().cumsum())
  knots = jnp.linspace(0, 1, len(heights))
  low, high = (jnp.clip(task.image + side * task.budget.eps, 0, 1) for side in (-1, 1))
  stretch = (curve(high) - curve(low)) / (high - low)

  # The search still moves within the ball, which is mapped linearly to those ranges.
  def behind(point: jax.Array) -> jax.Array:
    return curve(low) + stretch * (point - low)

  task = task._replace(classifier=lambda point: straight(behind(point)))
  found = _adaptive._ascend(task, low + (curve(start) - curve(low)) / stretch, is_fresh)
  image = jnp.interp(behind(found.image), heights, knots)
  return found._replace(image=jnp.clip(image, low, high))


@functools.cache
def attack() -> attacks.Attack:
  return _rounds.in_rounds("behind_curve", _search, 2, _adaptive.ranked_pgd().rounds)
