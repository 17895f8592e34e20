"""Tries a threat on a model by asking only for its verdicts on changed images.

Changes are made by one program and judged by another, so a model compiles once for all
threats, and may be a black box. Each changed image is rounded to 8 bits, as a camera's
is, so every fault can be saved as a picture.
"""

import dataclasses
import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import data, threats
from twinfuzz_jax._runtime import _chunks
from twinfuzz_jax.evaluation._accuracy import Judge

EARLY_LEVELS = (0.25, 0.5)  # Accuracy often falls well before level 1.
_AT_LIMIT_FIRST = 6  # Draws. Most faults are as strong as the limit allows.
_FEW_DRAWS, _MANY_DRAWS = 12, 48
_NEAR = 0.15  # How far a draw near the best one goes, as a share of the range.
_SWEEP, _BISECTIONS = (0.25, 0.5, 0.75), 3


class _How(enum.IntEnum):
  AT_LIMIT = 0
  INSIDE = 1
  NEAR_BASE = 2
  BASE = 3


class Changes(NamedTuple):
  """Changed images; every leaf has a row for each."""

  images: np.ndarray  # uint8
  parameters: threats.Parameters
  severities: np.ndarray
  strengths: np.ndarray  # As `threats.strength` gives them.
  within: np.ndarray  # The change lies within the threat's limit.


class Probed(NamedTuple):
  """What `probe` found.

  Attributes:
    by_level: `[N, 6]`: right after one random change at each level. An image keeps its
      direction and noise pattern from level to level.
    early: `[N, 2]`: likewise at `EARLY_LEVELS`.
    strip: `[6, H, W, C]`: one of the images at each level.
    broken: The rows of the images that are right when clean, and had a fault.
    faults: The mildest fault found for each of those,
    predictions: and the model's class for it.
  """

  by_level: np.ndarray
  early: np.ndarray
  strip: np.ndarray
  broken: np.ndarray
  faults: Changes
  predictions: np.ndarray


class _Shared(NamedTuple):
  threat: threats.Threat
  source: threats.Threat  # To draw from: the threat, or one of its levels.
  seed: np.uint32
  draw: np.int32
  how: np.int32


def to_bytes(images: np.ndarray | jax.Array) -> np.ndarray:
  return (255 * images).round().astype(np.uint8)  # type: ignore[return-value]


def _change_one(shared: _Shared, row: tuple) -> Changes:
  origin, image_id, share, base = row
  key = jax.random.fold_in(jax.random.key(shared.seed), image_id)
  key, other_key = jax.random.split(jax.random.fold_in(key, shared.draw))
  source = shared.source.scaled(share)
  drawn, other = (source.sample(each, origin) for each in (key, other_key))
  near = threats.moved(threats.moved(base, drawn, _NEAR), other, -_NEAR)
  options = (threats.at_edge(source, key, origin), drawn, near, base)
  chosen = jax.tree.map(lambda *leaves: jnp.stack(leaves)[shared.how], *options)
  parameters, image = threats.enforce(source, origin, chosen, base)
  kept = shared.threat.project(origin, parameters)
  same = jax.tree.leaves(jax.tree.map(jnp.allclose, kept, parameters))
  severity = jnp.float32(source.severity(origin, parameters))
  strength = jnp.float32(threats.strength(source, origin, parameters))
  fields: tuple = (
    to_bytes(image),
    parameters,
    severity,
    strength,
    jnp.stack(same).all(),
  )
  return Changes(*fields)


def _select(table: Changes, rows: np.ndarray) -> Changes:
  return jax.tree.map(lambda a: a[rows], table)


def _assign(table: object, rows: np.ndarray, values: object) -> None:
  for to, new in zip(jax.tree.leaves(table), jax.tree.leaves(values), strict=True):
    to[rows] = new


def _plan(threat: threats.Threat, draws: int) -> list[tuple[_How, float]]:
  """How to make each draw, and at what share of the limit."""
  if not getattr(threat, "has_variants", True):  # Harm need not rise with strength.
    return [(_How.AT_LIMIT, 1 - j / draws) for j in range(draws)]
  apart = draws if draws < _FEW_DRAWS else 2 * draws // 3
  at_limit = [
    j < _AT_LIMIT_FIRST or (j % 2 and draws <= _MANY_DRAWS) for j in range(apart)
  ]
  hows = [_How.AT_LIMIT if flag else _How.INSIDE for flag in at_limit]
  return [(how, 1.0) for how in hows + [_How.NEAR_BASE] * (draws - apart)]


@dataclasses.dataclass
class _Search:
  """For each image, its fault if it has one, and else the change nearest to a fault."""

  judge: Judge
  split: data.Split
  threat: threats.Threat
  seed: int
  chunk_size: int

  def __post_init__(self) -> None:
    count, shape = len(self.split), self.split.image_shape
    example = jax.eval_shape(
      self.threat.sample, jax.random.key(0), np.zeros(shape, "f")
    )
    self.kept = Changes(
      np.zeros((count, *shape), np.uint8),
      jax.tree.map(lambda a: np.zeros((count, *a.shape), a.dtype), example),
      np.zeros(count, np.float32),
      np.zeros(count, np.float32),
      np.zeros(count, bool),
    )
    self.margins, self.classes = np.full(count, -np.inf), np.zeros(count, int)
    self.broken = np.zeros(count, bool)

  def attempt(
    self,
    rows: np.ndarray,
    how: _How,
    *,
    draw: int = 0,
    shares: np.ndarray | float = 1.0,
    source: threats.Threat | None = None,
  ) -> tuple[Changes, np.ndarray]:
    """Judges a change of each of these images; returns them, and which are wrong."""
    part, numbers = self.split[rows], (np.int32(draw), np.int32(how))
    shared = _Shared(self.threat, source or self.threat, np.uint32(self.seed), *numbers)
    ids, base = part.indices.astype(np.int32), _select(self.kept.parameters, rows)
    columns = (ids, np.broadcast_to(np.float32(shares), len(rows)), base)
    changes = _chunks.map_blocks(
      _change_one,
      shared,
      lambda some: (part.take(some), *jax.tree.map(lambda a: a[some], columns)),
      len(rows),
      self.chunk_size,
      threats.name_of(self.threat),
    )
    classes, margins = self.judge(data.from_arrays(changes.images, part.labels))
    wrong = classes != part.labels
    # A fault gives way only to its own milder form.
    is_better = np.where(self.broken[rows], wrong & (how == _How.BASE), True)
    is_better &= changes.within & (wrong | (margins > self.margins[rows]))
    at = rows[is_better]
    new = (_select(changes, is_better), margins[is_better], classes[is_better])
    _assign((self.kept, self.margins, self.classes), at, new)
    self.broken[at] |= wrong[is_better]
    return changes, wrong

  def soften(self, rows: np.ndarray) -> None:
    """Faults are not monotone in strength, so a coarse sweep comes before bisection."""
    low, high = np.zeros(len(rows)), np.ones(len(rows))
    for share in _SWEEP:
      if len(left := np.flatnonzero(high == 1)):
        _, wrong = self.attempt(rows[left], _How.BASE, shares=share)
        high[left[wrong]], low[left[~wrong]] = share, share
    for _ in range(_BISECTIONS):
      middle = (low + high) / 2
      _, wrong = self.attempt(rows, _How.BASE, shares=middle)
      high[wrong], low[~wrong] = middle[wrong], middle[~wrong]


def probe(
  judge: Judge,
  split: data.Split,
  right: np.ndarray,
  threat: threats.Threat,
  *,
  draws: int,
  seed: int,
  chunk_size: int,
) -> Probed:
  """Tries each level on every image, then searches within the limit for mild faults.

  Args:
    judge: The model.
    split: Labelled images. Their rows as stored, with `seed`, decide their changes.
    right: `[N]`: which of them it classifies correctly.
    threat: Any.
    draws: The changes to try on an image that no level within the limit has broken.
      With 0, there is no search.
    seed: The changes' randomness.
    chunk_size: Images per device at once.
  """
  search, every = _Search(judge, split, threat, seed, chunk_size), np.arange(len(split))
  shown = int(right.argmax())
  by_level, strip = [right], [to_bytes(split.take([shown])[0])]
  _, first, *others = threats.at_levels(threat)
  early = [
    ~search.attempt(every, _How.AT_LIMIT, shares=share, source=first)[1]
    for share in EARLY_LEVELS
  ]
  for level in (first, *others):
    changes, wrong = search.attempt(every, _How.AT_LIMIT, source=level)
    by_level.append(~wrong)
    strip.append(changes.images[shown].copy())
  for draw, (how, share) in enumerate(_plan(threat, draws), 1):
    if len(rows := np.flatnonzero(right & ~search.broken)):
      search.attempt(rows, how, draw=draw, shares=share)
  broken = np.flatnonzero(right & search.broken & (draws > 0))
  if len(broken):
    search.soften(broken)
  faults = _select(search.kept, broken)
  right_at = (np.stack(by_level, 1), np.stack(early, 1))
  return Probed(*right_at, np.stack(strip), broken, faults, search.classes[broken])
