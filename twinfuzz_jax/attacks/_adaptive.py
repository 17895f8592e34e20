"""The two attacks of the adaptive suite: gradient ascent, and Square, in rounds.

The savings follow Liu et al., "Practical Evaluation of Adversarial Robustness via
Adaptive Auto Attack", 2022, and Gao et al., "Fast and Reliable Evaluation of
Adversarial Robustness with Minimum-Margin Attack", 2022.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from twinfuzz_jax import kernels
from twinfuzz_jax.attacks import _attack, _rounds, _square
from twinfuzz_jax.attacks._rounds import Point, Round, Task

_ANY = -1  # In place of a target's rank.
_TARGETS = 9
_SHARPNESS = 2.0  # Without a target, how much the likelier classes outweigh the others.
_MOMENTUM = 0.5
_LAST_STEP = 0.02  # As a share of eps.
_DRAWN_AT_ONCE = 50  # Queries. A round of Square takes a multiple of it.
_MAX_QUERIES = 10_000


def _better(best: Point, new: Point) -> Point:
  return _attack.where(
    ~best.broken & (new.broken | (new.margin > best.margin)), new, best
  )


class _Ascent(NamedTuple):
  step: jax.Array
  image: jax.Array
  momentum: jax.Array
  best: Point


def _ascend(task: Task, start: jax.Array, is_fresh: jax.Array) -> Point:
  """Up the margin, or the lead of the rival whose rank is the task's setting."""
  classifier, budget, image, label = task[:4]
  others = classifier(image).at[label].set(-jnp.inf)
  rivals = jax.lax.top_k(others, min(_TARGETS, len(others) - 1))[1]
  target = rivals[task.setting % len(rivals)]
  first_size = jnp.where(is_fresh, 2.0, 0.5)

  def score(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits = classifier(x)
    untargeted = kernels.log_odds(_SHARPNESS * logits, label)
    lead = logits[target] - logits[label]
    return jnp.where(task.setting == _ANY, untargeted, lead), logits

  def step(s: _Ascent) -> _Ascent:
    slope, logits = jax.grad(score, has_aux=True)(s.image)
    momentum = _MOMENTUM * s.momentum + kernels.finite(slope / jnp.abs(slope).mean())
    size = _LAST_STEP + first_size * (1 - (s.step + 1) / task.steps) ** 2
    direction = kernels.steepest(momentum, budget.norm)
    return _Ascent(
      s.step + 1,
      kernels.mutate(s.image, direction, size * budget.eps, image, budget),
      momentum,
      _better(s.best, task.point(s.image, logits)),
    )

  start = jnp.where(is_fresh, budget.sample(task.key, image), start)
  nothing = Point(start, jnp.array(-jnp.inf), jnp.bool(False))
  first = _Ascent(jnp.int32(0), start, jnp.zeros_like(image), nothing)
  return _attack.repeat(
    step, first, lambda s: s.step < task.steps, lambda s: s.best.broken
  ).best


def _query(task: Task, start: jax.Array, is_fresh: jax.Array) -> Point:
  """Square, from the place in its schedule of windows that is the task's setting."""
  classifier, budget, image = task[:3]
  sides = jnp.asarray(_square.sides(_MAX_QUERIES, _square.SHARE, image.shape))

  def some_queries(state: tuple[jax.Array, Point]) -> tuple[jax.Array, Point]:
    done, best = state
    key = jax.random.fold_in(task.key, done + 1)
    draws = _square.draws(key, _DRAWN_AT_ONCE, image.shape, budget.norm)

    def query(i: jax.Array, best: Point) -> Point:
      side = sides[task.setting + done + i]
      new = _square.propose(best.image, image, side, draws[i], budget)
      return _better(best, task.point(new, classifier(new)))

    return done + _DRAWN_AT_ONCE, jax.lax.fori_loop(0, _DRAWN_AT_ONCE, query, best)

  start = jnp.where(is_fresh, _square.start(task.key, image, budget), start)
  first = (jnp.int32(0), task.point(start, classifier(start)))
  return _attack.repeat(
    some_queries, first, lambda s: s[0] < task.steps, lambda s: s[1].broken
  )[1]


@functools.cache
def ranked_pgd() -> _attack.Attack:
  """Short ascents on every image, and more targets and restarts on the nearest."""
  rounds = (
    Round(1, 10, "fresh", _ANY),
    *(Round(1, 15, "fresh", rank) for rank in (0, 1)),
    *(Round(0.5, 20, "fresh", rank) for rank in (2, 3)),
    *(Round(0.2, 20, "fresh", rank) for rank in range(4, _TARGETS)),
    Round(0.25, 40, "best", _ANY),
    *(Round(0.1, 60, "fresh", rank) for rank in (_ANY, 0, 1)),
    Round(0.05, 100, "best", _ANY),
  )
  return _rounds.in_rounds("ranked_pgd", _ascend, 2, rounds)


@functools.cache
def ranked_square() -> _attack.Attack:
  """Square on the nearest images, and on all of them if that breaks any."""
  # From the gradient's best point, small windows find errors far sooner than afresh.
  sample = (
    Round(1, 50, "best", 200),
    Round(0.3, 200, "last", 250),
    Round(0.1, 750, "last", 450),
    Round(0.03, 2000, "last", 1200),
  )
  everything = (
    Round(1, 300, "fresh", 0),
    Round(0.3, 700, "last", 300),
    Round(0.1, 2000, "last", 1000),
    Round(0.06, 3000, "best", 2000),
  )
  return _rounds.in_rounds("square", _query, 1, sample, everything)
