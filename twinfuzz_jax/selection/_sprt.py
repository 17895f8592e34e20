"""Wald's sequential probability ratio test, on label changes under mutants."""

import math

import numpy as np

_ERROR = 0.05  # Both alpha and beta.
_INDIFFERENCE = 0.1  # Delta, as a share of the threshold.
_Z = 2.575829  # The normal quantile of a 99% interval.
_LIMITS = (1e-3, 0.9)  # They keep both hypotheses inside (0, 1).


def calibrate(scores: np.ndarray) -> float:
  """The threshold: the upper end of the interval for clean inputs' mean score."""
  upper = scores.mean() + _Z * scores.std() / math.sqrt(len(scores))
  return float(np.clip(upper, *_LIMITS))


def decide(changed: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
  """Each input's verdict and the mutants that it took, from `[mutants, N]` changes.

  A verdict is 1 for flagged, -1 for cleared, and 0 for undecided.
  """
  low, high = threshold * (1 - _INDIFFERENCE), threshold * (1 + _INDIFFERENCE)
  up, down = math.log(high / low), math.log((1 - high) / (1 - low))
  bound = math.log((1 - _ERROR) / _ERROR)
  evidence, (verdicts, taken) = 0.0, np.zeros((2, changed.shape[1]), int)
  for row in changed:
    undecided = verdicts == 0
    evidence = evidence + np.where(row, up, down) * undecided
    taken += undecided
    verdicts = np.sign(evidence).astype(int) * (np.abs(evidence) >= bound)
  return verdicts, taken


def priorities(
  changed: np.ndarray, verdicts: np.ndarray, taken: np.ndarray
) -> np.ndarray:
  """The earliest flagged first and the cleared last; then by mutation score."""
  after = len(changed) + 1
  return np.where(verdicts > 0, after - taken, verdicts) + changed.sum(0) / after
