"""How early a finished ranking finds the faults."""

import math
from typing import NamedTuple

import numpy as np

_BUDGETS = (0.01, 0.05, 0.1, 0.25, 0.5)
_CURVE_POINTS = 101


class Metrics(NamedTuple):
  """The metrics of one order. They are None where there are no faults to find.

  Attributes:
    precision: FDR at each budget: the share of those inputs that are faults.
    recall: FDR's other sense: the share of all faults found.
    curve: The faults found at each of `Assessment.steps`.
  """

  apfd: float | None
  rauc: float | None
  precision: list[float]
  recall: list[float] | None
  curve: list[float]


class Assessment(NamedTuple):
  """A ranking's metrics, beside the best possible and those of chance.

  Attributes:
    budgets: How many inputs each FDR looks at.
    random: The exact mean over all orders.
    note: Why the metrics cannot tell orders apart, if so.
  """

  inputs: int
  faults: int
  fault_share: float
  budgets: list[int]
  steps: list[int]
  ranking: Metrics
  ceiling: Metrics
  random: Metrics
  note: str | None


def assess(faults: np.ndarray) -> Assessment:
  """Scores a ranking from `[N]` flags: which inputs are faults, in ranked order.

  APFD is from Rothermel et al., "Prioritizing Test Cases for Regression Testing", 2001.

  Example:
    >>> selection.assess(np.array([True, True, False, False])).ranking.apfd
    0.75
  """
  n, m = len(faults), int(np.count_nonzero(faults))
  budgets = sorted({math.ceil(share * n) for share in _BUDGETS} - {0})
  steps = np.unique(np.linspace(0, n, _CURVE_POINTS).round().astype(int))
  best = np.minimum(np.arange(n + 1), m)

  def of(found: np.ndarray) -> Metrics:
    """`found[j]` is the number of faults among the first j inputs."""
    return Metrics(
      float(found.sum() / (n * m) - 1 / (2 * n)) if m else None,
      float(found.sum() / best.sum()) if m else None,
      (found[budgets] / budgets).tolist(),
      (found[budgets] / m).tolist() if m else None,
      found[steps].tolist(),
    )

  note = None
  if m in (0, n):
    what = "Every input is a fault" if m else "No input is a fault"
    note = f"{what}, so no order is better than another."
  share, found = m / max(n, 1), np.cumsum([0, *np.asarray(faults, bool)])
  chance = of(share * np.arange(n + 1))
  return Assessment(
    n, m, share, budgets, steps.tolist(), of(found), of(best), chance, note
  )
