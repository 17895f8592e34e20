"""Hardening's scores on the validation share, and the checkpoint that they choose."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from twinfuzz_jax import data, evaluation, models, threats, training
from twinfuzz_jax.repair import _hardeners

MOST = 8  # And at most one an epoch: on a large model each takes minutes.
TIE = 0.02  # Scores this close always count as equal.
_SMALL_MODEL = 2e7  # Multiply-adds.
_FEWEST_OF_A_CLASS = 5


class Check(NamedTuple):
  """A checkpoint's scores on the validation share.

  `white_box` is by the `quick` suite, except for the two checkpoints of `Gains`.

  Attributes:
    epochs: Zero for the starting weights.
    seconds: Of hardening so far, with its compilation and checks.
  """

  epochs: float
  seconds: float
  clean: float
  white_box: float


def default_check_size(classifier: models.Classifier) -> int:
  """How many validation images each check attacks, on any device.

  With fewer than 200, chance would choose among the checkpoints.
  """
  return 1000 if classifier.multiply_adds <= _SMALL_MODEL else 200


class Gains(NamedTuple):
  """The starting weights beside the best checkpoint's, on the validation share.

  Attributes:
    epochs: Of that checkpoint.
    white_box: Under the default suite, which is stronger than that of the checks.
  """

  epochs: float
  clean: evaluation.Change
  white_box: evaluation.Change


def quick_suite(threat: threats.Threat) -> evaluation.Suite:
  """Enough to rank checkpoints, though it scores them too high."""
  return (
    evaluation.quick() if threats.is_ball(threat) else evaluation.default_suite(threat)
  )


def right(
  model: models.Classifier,
  checked: data.Split,
  parts: list[_hardeners.Part],
  recipe: training.Recipe,
  suite_for: Callable[[threats.Threat], evaluation.Suite],
) -> tuple[np.ndarray, np.ndarray]:
  """The images that are right when clean, and those that withstand every threat."""
  keywords: dict[str, Any] = {"seed": recipe.seed, "chunk_size": recipe.chunk_size}
  keywords["attack_size"] = len(checked)
  found = [
    evaluation.evaluate(model, checked, threat, suite=suite_for(threat), **keywords)
    for _, threat in parts
  ]
  return found[0].attacked_right, np.all([s.standing for s in found], 0)


def completed(rows: np.ndarray) -> list[Check]:
  return [Check(*row) for row in rows.tolist() if not np.isnan(row[0])]


def chance_on(validation: data.Split) -> float:
  """The accuracy of always predicting the commonest class."""
  return np.bincount(validation.require_labels()).max() / len(validation)


def tie_on(validation: data.Split) -> float:
  """On few images, scores within one standard error count as equal."""
  return max(TIE, 0.5 / math.sqrt(len(validation)))


def _merit(check: Check, chance: float, min_clean: float) -> float:
  """Meeting the floor counts most, then doing better than chance, then robustness."""
  is_learning = check.clean > chance + TIE
  return 4 * (check.clean >= min_clean) + is_learning + check.white_box


def chosen(
  checks: Sequence[Check], chance: float, min_clean: float = 0, tie: float = TIE
) -> int:
  """The last of the best checks."""
  merit = np.array([_merit(check, chance, min_clean) for check in checks])
  return int(np.flatnonzero(merit >= merit.max() - tie)[-1])


def start_wins(
  start: Check, best: Check, chance: float, min_clean: float = 0, tie: float = TIE
) -> bool:
  """Whether training lost robustness, or lost accuracy and gained nothing."""
  gain = _merit(best, chance, min_clean) - _merit(start, chance, min_clean)
  return gain < -tie or (gain <= tie and best.clean < start.clean - tie)


def collapsed(checks: Sequence[Check], chance: float) -> bool:
  """Whether white-box accuracy halved from its peak, or the model ended up guessing."""
  robust = np.array([c.white_box * (c.clean > chance + TIE) for c in checks])
  peaks = np.maximum.accumulate(robust)
  fell = (robust < peaks / 2) & (peaks - robust > 0.1)
  return bool(fell.any() or checks[-1].clean <= chance + TIE)


def vanished_classes(
  before: models.Classifier,
  after: models.Classifier,
  validation: data.Split,
  chunk_size: int | None = None,
) -> list[int]:
  """The classes that keep under a tenth of the right answers that they had."""
  labels = validation.require_labels()
  had, has = (
    np.bincount(
      labels, evaluation.predict(m, validation, chunk_size=chunk_size) == labels
    )
    for m in (before, after)
  )
  return np.flatnonzero((had >= _FEWEST_OF_A_CLASS) & (has < had / 10)).tolist()
