"""The rules of a gate: when a score has fallen, and when too few images tell."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Literal, get_args

from twinfuzz_jax.evaluation._accuracy import Accuracy, Change

Verdict = Literal["passed", "undecided", "failed"]  # From best to worst.

FEWEST_IMAGES = 50  # For a pass.
_PLAIN_FALL, _MANY_IMAGES = 0.1, 100  # Such a fall on so many fails without a test.
_MARGIN = 0.1  # A pass must rule out being this much worse than is allowed.
_ROUNDING = 1e-9


def _exceeds(change: Change, fall: float) -> bool:
  return -change.difference > fall + _ROUNDING


def class_verdict(change: Change, max_drop: float, tests: int) -> Verdict:
  """It fails on a fall over `max_drop` that is beyond chance, among so many tests."""
  has_fallen = _exceeds(change, max_drop) and change.interval(tests)[1] < 0
  return "failed" if has_fallen else "passed"


def fall_to_rule_out(max_drop: float) -> float:
  return max(max_drop, _PLAIN_FALL) + _MARGIN


def score_verdict(change: Change, max_drop: float, tests: int) -> Verdict:
  """A score fails as a class does, or by a plain fall. To pass it needs evidence."""
  is_plain = change.images >= _MANY_IMAGES and _exceeds(
    change, max(max_drop, _PLAIN_FALL)
  )
  if is_plain or class_verdict(change, max_drop, tests) == "failed":
    return "failed"
  is_vague = change.interval()[0] <= -fall_to_rule_out(max_drop)
  return "undecided" if is_vague or change.images < FEWEST_IMAGES else "passed"


def floor_verdict(score: Accuracy, floor: float) -> Verdict:
  if score.value < floor:
    return "failed"
  return "undecided" if score.interval[0] <= floor - _MARGIN else "passed"


def overall(verdicts: Iterable[Verdict]) -> Verdict:
  return max(verdicts, key=get_args(Verdict).index, default="passed")


def _first_to_decide(verdict_on: Callable[[int], Verdict], images: int) -> int:
  return next(n for n in itertools.count(images + 1) if verdict_on(n) != "undecided")


def images_for_score(change: Change, max_drop: float, tests: int) -> int:
  """The fewest that would decide an undecided score, if they went as these did."""

  def verdict_on(images: int) -> Verdict:
    counts = (round(n * images / max(change.images, 1)) for n in change[1:])
    return score_verdict(Change(images, *counts), max_drop, tests)

  return _first_to_decide(verdict_on, change.images)


def images_for_floor(score: Accuracy, floor: float) -> int:
  """Likewise for a floor."""

  def verdict_on(images: int) -> Verdict:
    return floor_verdict(Accuracy(math.ceil(score.value * images), images), floor)

  return _first_to_decide(verdict_on, score.size)
