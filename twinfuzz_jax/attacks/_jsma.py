"""JSMA (Papernot et al., 2016): raises the most salient pixels, two at a time."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors, kernels, models
from twinfuzz_jax.attacks import _attack

MAX_FEATURES = 64 * 64 * 3  # Each step compares every pair.


class _State(NamedTuple):
  step: jax.Array
  values: jax.Array  # The image, flattened.
  free: jax.Array  # Which values may still be raised.
  done: jax.Array


def best_pair(a: jax.Array, b: jax.Array, free: jax.Array) -> tuple[jax.Array, ...]:
  """The free pair with the greatest -a * b, where a > 0 > b; and whether one exists."""
  a = jnp.where(free, a, -jnp.inf)

  def saliency(p: jax.Array) -> jax.Array:
    toward, away = jnp.maximum(a[p] + a, 0), jnp.maximum(-b[p] - b, 0)
    return jnp.where(jnp.arange(len(a)) == p, 0, toward * away)

  # A row of the table at a time, so memory stays linear in the pixels.
  rows = jax.lax.map(lambda p: saliency(p).max(), jnp.arange(len(a)))
  return rows.argmax(), saliency(rows.argmax()).argmax(), rows.max() > 0


@functools.cache
def jsma(
  *, theta: float = 1.0, gamma: float = 0.1, target: int | None = None
) -> _attack.Attack:
  """The targeted L0 attack, on logits.

  Papernot et al., "The Limitations of Deep Learning in Adversarial Settings", 2016.

  Args:
    theta: What is added to each chosen value.
    gamma: The largest share of the image's values to change.
    target: The class to reach; by default the image's likeliest wrong one.

  Example:
    >>> attack = attacks.jsma(gamma=0.05, target=3)
  """
  _errors.check_number("theta of jsma", theta, 0, 1)
  _errors.check_number("gamma of jsma", gamma, 0, 1)

  def perturb(
    classifier: models.Classifier,
    image: jax.Array,
    label: jax.Array,
    budget: kernels.Budget,
    key: jax.Array,
  ) -> jax.Array:
    if image.size > MAX_FEATURES:
      raise _errors.InputError(
        f"jsma compares every pair of values, and takes images of up to "
        f"{MAX_FEATURES}; these have {image.size}. Choose another attack."
      )
    clean = classifier(image)
    if target is not None:
      _errors.check_number("target of jsma", target, 0, len(clean) - 1, whole=True)
    goal = clean.at[label].set(-jnp.inf).argmax() if target is None else target
    wanted = jax.nn.one_hot(goal, len(clean))

    def step(s: _State) -> _State:
      logits, pull_back = jax.vjp(
        lambda x: classifier(x.reshape(image.shape)), s.values
      )
      p, q, found = best_pair(pull_back(wanted)[0], pull_back(1 - wanted)[0], s.free)
      going = found & (logits.argmax() != goal)
      chosen = going & jnp.isin(jnp.arange(image.size), jnp.stack([p, q]))
      raised = jnp.minimum(s.values + theta * chosen, 1)
      return _State(s.step + 1, raised, s.free & ~chosen, ~going)

    start = _State(jnp.int32(0), image.ravel(), image.ravel() < 1, jnp.bool(False))
    most = int(gamma * image.size / 2)
    end = _attack.repeat(step, start, lambda s: s.step < most, lambda s: s.done)
    return end.values.reshape(image.shape)

  settings = {"theta": theta, "gamma": gamma, "target": target}
  return _attack.Attack("jsma", perturb, minimal=True, passes=500, settings=settings)
