"""APGD (Croce and Hein, 2020): PGD with momentum, and a step that tunes itself."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors, kernels, models
from twinfuzz_jax.attacks import _attack

DLR_CLASSES = 4  # With fewer, the targeted loss is a plain difference of logits.


class _Point(NamedTuple):
  image: jax.Array
  loss: jax.Array
  direction: jax.Array


class _Search(NamedTuple):
  step: jax.Array
  now: _Point
  best: _Point
  previous: jax.Array
  size: jax.Array
  rises: jax.Array  # Since the last checkpoint.
  checked: jax.Array  # The best loss at the last checkpoint; -inf if that one halved.
  error: jax.Array  # The first misclassified iterate, once `broken`.
  broken: jax.Array


class _Targets(NamedTuple):
  tried: jax.Array
  image: jax.Array  # The first error, once `broken`; until then the latest attempt.
  broken: jax.Array


def intervals(steps: int) -> np.ndarray:
  """For each step that ends at a checkpoint, the steps since the last; else zero."""
  span, shrink, least = (max(int(share * steps), 1) for share in (0.22, 0.03, 0.06))
  table, at = np.zeros(steps, np.int32), span
  while at <= steps:
    table[at - 1] = span
    span = max(span - shrink, least)
    at += span
  return table


def targeted_dlr(logits: jax.Array, label: jax.Array, target: jax.Array) -> jax.Array:
  """The target's lead over the label, relative to the spread of the top logits."""
  lead = logits[target] - logits[label]
  if len(logits) < DLR_CLASSES:
    return lead
  top, rest = [], logits
  for _ in range(DLR_CLASSES):  # Far cheaper than a sort inside the loop.
    first = jnp.arange(len(logits)) == rest.argmax()
    top.append(jnp.where(first, logits, 0).sum())
    rest = jnp.where(first, -jnp.inf, rest)
  return lead / (top[0] - (top[2] + top[3]) / 2 + 1e-12)


def _search(
  loss: Callable[[jax.Array], jax.Array],
  steps: int,
  classifier: models.Classifier,
  image: jax.Array,
  label: jax.Array,
  budget: kernels.Budget,
  key: jax.Array,
) -> tuple[jax.Array, jax.Array]:
  """The first misclassified iterate, or else the best one; and which it is."""

  def measure(x: jax.Array) -> tuple[_Point, jax.Array]:
    def score(x: jax.Array) -> tuple[jax.Array, jax.Array]:
      logits = classifier(x)
      return loss(logits), _attack.is_error(logits, label)

    (value, wrong), gradient = jax.value_and_grad(score, has_aux=True)(x)
    return _Point(x, value, kernels.steepest(gradient, budget.norm)), wrong

  def step(s: _Search) -> _Search:
    x, pull = s.now.image, jnp.where(s.step == 0, 1.0, 0.75)
    ahead = kernels.mutate(x, s.now.direction, s.size, image, budget)
    move = pull * (ahead - x) + (1 - pull) * (x - s.previous)
    new, wrong = measure(kernels.project(x + move, image, budget))
    best = _attack.where(new.loss > s.best.loss, new, s.best)
    rises = s.rises + (new.loss > s.now.loss)
    span = jnp.asarray(intervals(steps))[s.step]
    check = span > 0
    halve = check & ((rises <= 0.75 * span) | (best.loss <= s.checked))
    return _Search(
      step=s.step + 1,
      now=_attack.where(halve, best, new),
      best=best,
      previous=x,
      size=jnp.where(halve, s.size / 2, s.size),
      rises=jnp.where(check, 0, rises),
      checked=jnp.where(halve, -jnp.inf, jnp.where(check, best.loss, s.checked)),
      error=jnp.where(s.broken, s.error, new.image),
      broken=s.broken | wrong,
    )

  if budget.norm == "linf":
    noise = jax.random.uniform(key, image.shape, minval=-1.0)
  else:
    noise = jax.random.normal(key, image.shape)
  reach = budget.eps / kernels.length(noise, budget.norm)
  first, wrong = measure(kernels.mutate(image, noise, reach, image, budget))
  start = _Search(
    step=jnp.int32(0),
    now=first,
    best=first,
    previous=first.image,
    size=jnp.float32(2 * budget.eps),
    rises=jnp.int32(0),
    checked=jnp.float32(-jnp.inf),
    error=first.image,
    broken=wrong,
  )
  end = _attack.repeat(step, start, lambda s: s.step < steps, lambda s: s.broken)
  return jnp.where(end.broken, end.error, end.best.image), end.broken


@functools.cache
def apgd_ce(*, steps: int = 100) -> _attack.Attack:
  """APGD up the cross-entropy, from a random point at the edge of the ball.

  Croce and Hein, "Reliable Evaluation of Adversarial Robustness with an Ensemble of
  Diverse Parameter-free Attacks", 2020.

  Example:
    >>> attack = attacks.apgd_ce(steps=50)
  """
  _errors.check_number("steps of apgd_ce", steps, 1, whole=True)

  def perturb(
    classifier: models.Classifier,
    image: jax.Array,
    label: jax.Array,
    budget: kernels.Budget,
    key: jax.Array,
  ) -> jax.Array:
    loss = functools.partial(kernels.log_odds, labels=label)
    return _search(loss, steps, classifier, image, label, budget, key)[0]

  return _attack.Attack("apgd_ce", perturb, passes=2 * steps, settings={"steps": steps})


@functools.cache
def apgd_t(*, steps: int = 100, targets: int = 9) -> _attack.Attack:
  """APGD towards each of the leading wrong classes in turn. Any error counts.

  Croce and Hein, "Reliable Evaluation of Adversarial Robustness with an Ensemble of
  Diverse Parameter-free Attacks", 2020.

  Example:
    >>> attack = attacks.apgd_t(steps=50, targets=3)
  """
  _errors.check_number("steps of apgd_t", steps, 1, whole=True)
  _errors.check_number("targets of apgd_t", targets, 1, whole=True)

  def perturb(
    classifier: models.Classifier,
    image: jax.Array,
    label: jax.Array,
    budget: kernels.Budget,
    key: jax.Array,
  ) -> jax.Array:
    others = classifier(image).at[label].set(-jnp.inf)
    rivals = jax.lax.top_k(others, min(targets, len(others) - 1))[1]

    def try_next(s: _Targets) -> _Targets:
      loss = functools.partial(targeted_dlr, label=label, target=rivals[s.tried])
      own_key = jax.random.fold_in(key, s.tried + 1)
      x, wrong = _search(loss, steps, classifier, image, label, budget, own_key)
      return _Targets(s.tried + 1, jnp.where(s.broken, s.image, x), s.broken | wrong)

    start = _Targets(jnp.int32(0), image, jnp.bool(False))
    return _attack.repeat(
      try_next, start, lambda s: s.tried < len(rivals), lambda s: s.broken
    ).image

  settings = {"steps": steps, "targets": targets}
  return _attack.Attack(
    "apgd_t", perturb, passes=2 * steps * targets, settings=settings
  )
