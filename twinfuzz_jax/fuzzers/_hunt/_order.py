"""Which images hunt tries next, which it gives up, and when it screens more.

Each idle image has a difficulty, and the least difficult go first. It is the gap that
is left, over the gain that a first step may be expected to make.
"""

from collections.abc import Callable

import numpy as np

from twinfuzz_jax import fuzzing
from twinfuzz_jax.fuzzers._hunt._attempts import Record

_WORTH_TRYING = 1.0  # Beyond this difficulty, screening finds easier images sooner.
_PER_ATTEMPT = 2.0  # What each failed attempt adds to the difficulty.
_HOPELESS = 4.0  # The gap, in expected gains, that retires an image after one attempt.
_PRIOR_IMAGES = 3  # A wider group's mean counts as much as so many of a group's images.
_TINY = 1e-9


def _expected_gain(records: Record) -> np.ndarray:
  """From the images tried so far, above all those of the same label and rival.

  On a hardened model, some pairs of classes gain ten times as much as others.
  """
  gains, labels = np.asarray(records.first_gain), np.asarray(records.label, np.int64)
  tried = np.flatnonzero(gains >= 0)
  if not len(tried):  # So the first batch is the nearest third of those screened.
    guess = np.quantile(records.clean_gaps[:, 0], 1 / 3) if len(gains) else 0
    return np.full(len(gains), max(guess, _TINY))
  expected = np.full(len(gains), gains[tried].mean())
  pairs = labels * records.found.shape[1] + np.asarray(records.rivals[:, 0])
  for group in (labels, pairs):
    surplus = np.bincount(group[tried], (gains - expected)[tried], group.max() + 1)
    counts = np.bincount(group[tried], minlength=len(surplus))
    expected = expected + (surplus / (counts + _PRIOR_IMAGES))[group]
  return np.maximum(expected, _TINY)


def admit(attempts: int) -> Callable[[fuzzing.Roster, int], fuzzing.Admission]:
  def decide(roster: fuzzing.Roster, room: int) -> fuzzing.Admission:
    records, idle = roster.seed_state, np.flatnonzero(roster.idle)
    made, clean = records.attempts[idle], records.clean_gaps[idle, 0]
    least = np.where(made > 0, records.least_gap[idle], clean)
    left = least / _expected_gain(records)[idle]
    # With no gain at all the gradient may be masked, so a random start gets its chance.
    is_blind = (made == 1) & (least == clean)
    done = (left * made**1.5 > _HOPELESS) & ~is_blind & ~records.is_sampled[idle]
    done |= roster.faults[idle] >= (roster.cases_per_seed or 1)
    done |= (records.open_classes[idle] == 0) | (made >= attempts)
    difficulty = (left + _PER_ATTEMPT * made)[~done]
    if roster.unscreened and np.count_nonzero(difficulty < _WORTH_TRYING) < room:
      more = max(room, len(roster.idle) // 8)
      return fuzzing.Admission(screen=more, retire=idle[done])
    best = np.arange(len(difficulty))
    if room < len(best):
      best = np.sort(np.argpartition(difficulty, room)[:room])
    # Restarts come last, together, since only their chunks draw random numbers.
    best = best[np.argsort(made[~done][best] > 0, kind="stable")]
    return fuzzing.Admission(idle[~done][best], retire=idle[done])

  return decide
