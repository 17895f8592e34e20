"""Square (Andriushchenko et al., 2020): random search that reads no gradient."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors, kernels, models
from twinfuzz_jax.attacks import _attack

SHARE = 0.8  # Of the image, for the first window.
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


class _State(NamedTuple):
  query: jax.Array
  image: jax.Array  # The best so far.
  margin: jax.Array
  broken: jax.Array


def sides(queries: int, share: float, shape: tuple[int, ...]) -> np.ndarray:
  """The window's side at each query. The schedule is never rescaled."""
  shares = share / 2.0 ** np.searchsorted(_HALVINGS, np.arange(queries))
  exact = np.sqrt(shares * shape[0] * shape[1])
  return np.clip(np.round(exact), 1, min(shape[:2])).astype(np.int32)


def _window(
  draws: jax.Array, side: jax.Array, shape: tuple[int, ...]
) -> tuple[jax.Array, jax.Array, jax.Array]:
  """A random window's mask `[H, W, 1]`, and each pixel's row and column in it."""
  rows = jnp.arange(shape[0])[:, None, None] - (draws[0] * (shape[0] - side + 1)) // 1
  cols = jnp.arange(shape[1])[:, None] - (draws[1] * (shape[1] - side + 1)) // 1
  return (rows >= 0) & (rows < side) & (cols >= 0) & (cols < side), rows, cols


def _dipole(
  rows: jax.Array | np.ndarray,
  cols: jax.Array | np.ndarray,
  side: jax.Array | int,
  turned: jax.Array,
) -> jax.Array:
  """The L2 patch: a peak beside a trough, each falling off in square rings."""
  rows, cols = jnp.where(turned, cols, rows), jnp.where(turned, rows, cols)
  upper = rows < side // 2
  centre = jnp.where(upper, side // 4, side // 2 + (side - side // 2) // 2)
  ring = jnp.maximum(abs(rows - centre), abs(cols - side // 2))
  # The sum of 1 / k**2 from ring + 1 to side // 2 + 1, as an integral.
  return jnp.where(upper, 1, -1) * (1 / (ring + 0.6) - 1 / (side // 2 + 1.6))


def _unit(offsets: jax.Array) -> jax.Array:
  """Each channel at unit length."""
  return offsets / jnp.sqrt(jnp.square(offsets).sum((0, 1)) + 1e-24)


def _first_offset(key: jax.Array, shape: tuple[int, ...], norm: str) -> jax.Array:
  """An offset of unit length: vertical stripes, or under L2 a grid of patches."""
  if norm == "linf":
    return jnp.broadcast_to(jax.random.rademacher(key, shape[1:], float), shape)
  side = max(min(shape[:2]) // 5, 1)
  (down, rows), (across, cols) = (np.divmod(np.arange(n), side) for n in shape[:2])
  grid = (down[-1] + 1, across[-1] + 1, shape[2] + 1)
  signs = jax.random.rademacher(key, grid, float)[down[:, None], across]
  patches = _dipole(rows[:, None, None], cols[:, None], side, signs[..., :1] > 0)
  return kernels.steepest(patches * signs[..., 1:], "l2")


def start(key: jax.Array, image: jax.Array, budget: kernels.Budget) -> jax.Array:
  offset = _first_offset(key, image.shape, budget.norm)
  return kernels.mutate(image, offset, budget.eps, image, budget)


def draws(key: jax.Array, queries: int, shape: tuple[int, ...], norm: str) -> jax.Array:
  """The random numbers of so many proposals, a row each."""
  return jax.random.uniform(key, (queries, shape[2] + (2 if norm == "linf" else 5)))


def propose(
  x: jax.Array,
  image: jax.Array,
  side: jax.Array,
  draws: jax.Array,
  budget: kernels.Budget,
) -> jax.Array:
  signs = jnp.where(draws[-image.shape[2] :] < 0.5, -1.0, 1.0)
  if budget.norm == "linf":
    moved = x + 2 * budget.eps * signs * _window(draws, side, image.shape)[0]
    return kernels.project(moved, image, budget)
  # The offset's length within two windows, and any unused budget, go into the first.
  side = jnp.minimum(jnp.maximum(side, 3) | 1, min(image.shape[:2]))
  first, rows, cols = _window(draws, side, image.shape)
  both, offset = first | _window(draws[2:], side, image.shape)[0], x - image
  spare = jnp.maximum(budget.eps**2 - jnp.square(offset).sum(), 0) / image.shape[2]
  mass = jnp.sqrt(jnp.square(offset * both).sum((0, 1)) + spare)
  patch = _unit(first * _dipole(rows, cols, side, draws[4] < 0.5)) * signs
  offset = jnp.where(both, 0, offset) + mass * _unit(patch + _unit(offset * first))
  reach = budget.eps / (kernels.length(offset, "l2") + 1e-12)
  return kernels.mutate(image, offset, reach, image, budget)


@functools.cache
def square(*, queries: int = 5000, share: float = SHARE) -> _attack.Attack:
  """Changes one random window at a time, and keeps what narrows the margin.

  Andriushchenko et al., "Square Attack: A Query-Efficient Black-Box Adversarial Attack
  via Random Search", 2020.

  Args:
    queries: The most proposals.
    share: The first window's share of the image.

  Example:
    >>> attack = attacks.square(queries=1000)
  """
  _errors.check_number("queries of square", queries, 1, 10**5, whole=True)
  _errors.check_number("share of square", share, 0, 1)

  def perturb(
    classifier: models.Classifier,
    image: jax.Array,
    label: jax.Array,
    budget: kernels.Budget,
    key: jax.Array,
  ) -> jax.Array:
    start_key, key = jax.random.split(key)
    drawn = draws(key, queries, image.shape, budget.norm)
    side = jnp.asarray(sides(queries, share, image.shape))

    def keep_better(s: _State, new: jax.Array) -> _State:
      logits = classifier(new)
      margin = kernels.margin(logits, label)
      better = ~s.broken & (margin > s.margin)
      return _State(
        s.query + 1,
        jnp.where(better, new, s.image),
        jnp.where(better, margin, s.margin),
        s.broken | (better & _attack.is_error(logits, label)),
      )

    def step(s: _State) -> _State:
      new = propose(s.image, image, side[s.query], drawn[s.query], budget)
      return keep_better(s, new)

    first = start(start_key, image, budget)
    before = _State(jnp.int32(-1), image, jnp.array(-jnp.inf), jnp.bool(False))
    return _attack.repeat(
      step, keep_better(before, first), lambda s: s.query < queries, lambda s: s.broken
    ).image

  settings = {"queries": queries, "share": share}
  return _attack.Attack("square", perturb, passes=queries, settings=settings)
