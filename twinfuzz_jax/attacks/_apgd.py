"""APGD (Croce and Hein, 2020): PGD with momentum, and a step that tunes itself."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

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
  turn: jax.Array
  now: _Point
  best: _Point
  previous: jax.Array
  size: jax.Array
  rises: jax.Array  # Since the last checkpoint.
  checked: jax.Array  # The best loss at the last checkpoint; -inf if that one halved.
  error: jax.Array  # The first misclassified iterate, once `broken`.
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

  def visit(x: jax.Array) -> tuple[_Point, jax.Array]:
    def score(x: jax.Array) -> tuple[jax.Array, jax.Array]:
      logits = classifier(x)
      return loss(logits), _attack.is_error(logits, label)

    (value, wrong), gradient = jax.value_and_grad(score, has_aux=True)(x)
    return _Point(x, value, kernels.steepest(gradient, budget.norm)), wrong

  def either(condition: jax.Array, a: _Point, b: _Point) -> _Point:
    return jax.tree.map(functools.partial(jnp.where, condition), a, b)

  def step(s: _Search) -> _Search:
    x, pull = s.now.image, jnp.where(s.turn == 0, 1.0, 0.75)
    ahead = kernels.mutate(x, s.now.direction, s.size, image, budget)
    move = pull * (ahead - x) + (1 - pull) * (x - s.previous)
    new, wrong = visit(kernels.project(x + move, image, budget))
    best = either(new.loss > s.best.loss, new, s.best)
    rises = s.rises + (new.loss > s.now.loss)
    span = jnp.asarray(intervals(steps))[s.turn]
    check = span > 0
    halve = check & ((rises <= 0.75 * span) | (best.loss <= s.checked))
    return _Search(
      turn=s.turn + 1,
      now=either(halve, best, new),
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
  first, wrong = visit(kernels.mutate(image, noise, reach, image, budget))
  zero, size, never = jnp.int32(0), jnp.float32(2 * budget.eps), jnp.float32(-jnp.inf)
  x = first.image
  start = _Search(zero, first, first, x, size, zero, never, x, wrong)
  end = _attack.repeat(step, start, lambda s: s.turn < steps, lambda s: s.broken)
  return jnp.where(end.broken, end.error, end.best.image), end.broken


@functools.cache
def apgd_ce(*, steps: int = 100) -> _attack.Attack:
  """APGD up the cross-entropy, from a random point at the edge of the ball."""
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
  """APGD towards each of the leading wrong classes in turn. Any error counts."""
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

    def aim(carry: Any) -> Any:
      turn, found, broken = carry
      loss = functools.partial(targeted_dlr, label=label, target=rivals[turn])
      own_key = jax.random.fold_in(key, turn + 1)
      x, wrong = _search(loss, steps, classifier, image, label, budget, own_key)
      return turn + 1, jnp.where(broken, found, x), broken | wrong

    start = (jnp.int32(0), image, jnp.bool(False))
    return _attack.repeat(aim, start, lambda c: c[0] < len(rivals), lambda c: c[2])[1]

  settings = {"steps": steps, "targets": targets}
  return _attack.Attack(
    "apgd_t", perturb, passes=2 * steps * targets, settings=settings
  )
