"""What hunt remembers of each image and attempt, and when it gives an attempt up.

A class is open while it is neither the label nor a class found already. The gap is how
far the best open class's logit lies below the best of the others: a fault is below 0.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from twinfuzz_jax import fuzzing, kernels, threats
from twinfuzz_jax.fuzzers._hunt import _patterns
from twinfuzz_jax.fuzzing import Observation

_RIVALS = 5
# An attempt goes on while so many steps at its pace would close the gap.
_FIRST_HORIZON, _LATER_HORIZON = 6.0, 8.0
_AFTER_FIRST_STEP = 0.2  # The second step gains about this share of what the first did.
_FADE = 0.6  # What is left of the pace after a step that gains nothing.
_TRIAL_STEPS = 3  # A later attempt needs these to recover from its random start.


class Record(NamedTuple):
  """One image's history: its `seed_state`."""

  label: jax.Array
  rivals: jax.Array  # The likeliest wrong classes when clean,
  clean_gaps: jax.Array  # and how far each lies below the label.
  found: jax.Array  # [K]: the wrong classes reached so far.
  open_classes: jax.Array
  least_gap: jax.Array  # Over all attempts since the last find.
  first_gain: jax.Array  # Of its very first step; NaN until then.
  attempts: jax.Array  # Begun since the last find.
  is_sampled: jax.Array  # The threat is no ball, so any draw may yet be a fault.


class Attempt(NamedTuple):
  """One climb within the threat: the `entry_state` of its latest point."""

  target: jax.Array  # A class, or -1 for any open one.
  steps: jax.Array
  least_gap: jax.Array  # To the target, before the latest step.
  pace: jax.Array  # What the latest step was expected to gain.


def blank(_: Observation) -> Attempt:
  return Attempt(jnp.int32(-1), jnp.int32(0), jnp.float32(0), jnp.float32(0))


def closed(seen: Observation) -> jax.Array:
  """`[K]`: the classes that are not open."""
  found = seen.seed_state.found
  return found | (jnp.arange(len(found)) == seen.label)


def sought(shut: jax.Array, target: jax.Array | int) -> jax.Array:
  """`[K]`: the target, or with -1 every open class."""
  return jnp.where(target < 0, ~shut, jnp.arange(len(shut)) == target)


def gap(logits: jax.Array, shut: jax.Array, target: jax.Array | int = -1) -> jax.Array:
  ahead, behind = (
    jnp.where(mask, logits, -jnp.inf).max() for mask in (shut, sought(shut, target))
  )
  return ahead - behind


def is_new_class(child: Observation) -> jax.Array:
  return ~closed(child)[child.prediction]


def pace_after(attempt: Attempt, reached: jax.Array) -> jax.Array:
  """What the next step may gain, now that the latest has reached this gap."""
  gain = jnp.fmax(attempt.least_gap - reached, 0)
  later = jnp.maximum(gain, _FADE * attempt.pace)
  return jnp.where(attempt.steps == 1, _AFTER_FIRST_STEP * gain, later)


def _first_record(seed: Observation) -> Record:
  logits = seed.subject_logits
  classes, rivals = jnp.arange(len(logits)), []
  left = jnp.where(classes == seed.label, -jnp.inf, logits)
  for _ in range(min(_RIVALS, len(logits) - 1)):  # Far cheaper than a sort.
    rivals.append(left.argmax())
    left = jnp.where(classes == rivals[-1], -jnp.inf, left)
  gaps = logits[seed.label] - logits[jnp.stack(rivals)]
  return Record(
    label=seed.label,
    rivals=jnp.stack(rivals),
    clean_gaps=gaps,
    found=jnp.zeros(len(logits), bool),
    open_classes=jnp.int32(len(logits) - 1),
    least_gap=gaps[0],
    first_gain=jnp.float32(jnp.nan),
    attempts=jnp.int32(0),
    is_sampled=jnp.bool(not threats.is_ball(seed.budget)),
  )


def _is_promising(child: Observation, is_first_attempt: jax.Array) -> jax.Array:
  attempt = child.entry_state
  reached = gap(child.subject_logits, closed(child), attempt.target)
  horizon = jnp.where(is_first_attempt, _FIRST_HORIZON, _LATER_HORIZON)
  is_near = jnp.fmin(reached, attempt.least_gap) < horizon * pace_after(
    attempt, reached
  )
  return is_near | (~is_first_attempt & (attempt.steps < _TRIAL_STEPS))


def feedback(steps: int) -> fuzzing.Feedback:
  """Updates an image's record after each step, and queues the step if it promises."""

  def measure(child: Observation) -> tuple[Record, jax.Array, _patterns.Find]:
    record, logits = child.seed_state, child.subject_logits
    count = record.attempts + child.is_seed
    # Like the engine, it takes no class that rounding could change.
    decided = -kernels.margin(logits, logits.argmax()) > kernels.slack(logits)
    is_find = is_new_class(child) & decided
    least = jnp.fmin(gap(logits, closed(child)), record.least_gap)
    gain = jnp.fmax(record.clean_gaps[0] - least, 0)
    record = record._replace(
      found=record.found | (is_find & (jnp.arange(len(logits)) == child.prediction)),
      open_classes=record.open_classes - is_find,
      least_gap=jnp.where(is_find, jnp.inf, least),
      first_gain=jnp.where(jnp.isnan(record.first_gain), gain, record.first_gain),
      attempts=jnp.where(is_find, 0, count),
    )
    goes_on = _is_promising(child, count <= 1) & (child.entry_state.steps < steps)
    return record, goes_on & ~is_find, _patterns.find(child, record.rivals[0], is_find)

  def merge(children: fuzzing.Children) -> fuzzing.Merged:
    records, goes_on, finds = jax.tree.map(lambda a: a[:, 0], children.measures)
    patterns = _patterns.add(children.run_state, finds, children.real[:, 0])
    return fuzzing.Merged(goes_on[:, None], records, patterns)

  return fuzzing.Feedback(
    measure, merge, init_seed=_first_record, init_run=_patterns.empty
  )
