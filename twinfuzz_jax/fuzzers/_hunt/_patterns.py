"""The mean change that has broken images so far, by their label and rival class.

Within a ball, such a pattern often takes another image of those classes most of the way
to a fault, and so saves an attempt its first step.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from twinfuzz_jax import models, threats
from twinfuzz_jax.fuzzing import Observation

_MAX_SLOTS, _MAX_VALUES = 128, 2**20  # Beyond these, pairs of classes share a slot.
_EMPHASIS = 3.0  # Changes partly cancel in a mean, so it is scaled up again.


class Patterns(NamedTuple):
  """The feedback's `run_state`."""

  sums: jax.Array  # [slots, H, W, C]
  counts: jax.Array  # [slots]


class Find(NamedTuple):
  slot: jax.Array  # -1 for a child that is no find.
  change: jax.Array | None  # None under a threat that is no ball.


def empty(model: models.Classifier, _: object) -> Patterns:
  fit = max(_MAX_VALUES // math.prod(model.input_shape), 1)
  slots = min(model.num_classes**2, _MAX_SLOTS, fit)
  return Patterns(jnp.zeros((slots, *model.input_shape)), jnp.zeros(slots))


def _slot(seen: Observation, rival: jax.Array) -> jax.Array:
  return (seen.label * seen.model.num_classes + rival) % len(seen.run_state.counts)


def find(child: Observation, rival: jax.Array, is_find: jax.Array) -> Find:
  change = child.image - child.origin if threats.is_ball(child.budget) else None
  return Find(jnp.where(is_find, _slot(child, rival), -1), change)


def add(patterns: Patterns, finds: Find, real: jax.Array) -> Patterns:
  """Adds a step's finds, whose leaves have a row for each child."""
  if finds.change is None:
    return patterns
  slots = jax.nn.one_hot(jnp.where(real, finds.slot, -1), len(patterns.counts))
  sums = jnp.tensordot(slots, finds.change, (0, 0))
  return Patterns(patterns.sums + sums, patterns.counts + slots.sum(0))


def change_for(seed: Observation, rival: jax.Array) -> tuple[jax.Array, jax.Array]:
  """The pattern for this image, unprojected; and whether there is one yet."""
  total, count = (jnp.asarray(a)[_slot(seed, rival)] for a in seed.run_state)
  return _EMPHASIS * total / jnp.maximum(count, 1), count > 0
