"""A mean over a few seeds, and its interval."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

_ROUNDING = 1e-12  # Differences of equal fractions can differ by this much.


class Estimate(NamedTuple):
  """A mean over seeds.

  Attributes:
    interval: Student's 95% interval, cut off where the measure's range ends. None for a
      single seed, and for seeds that all agree: a few equal values prove no certainty.
  """

  mean: float
  interval: tuple[float, float] | None
  seeds: int

  @classmethod
  def of(
    cls, values: Sequence[float], limits: tuple[float, float] = (-math.inf, math.inf)
  ) -> "Estimate":
    """`limits` are the measure's range. Values outside it show that it has none."""
    count, mean = len(values), float(np.mean(values))
    if np.ptp(values) <= _ROUNDING:
      return cls(mean, None, count)
    reach = special.stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / np.sqrt(count)
    ends = np.array([mean - reach, mean + reach])
    if limits[0] <= min(values) and max(values) <= limits[1]:
      ends = ends.clip(*limits)
    return cls(mean, (float(ends[0]), float(ends[1])), count)

  def text(self, scale: float = 1, digits: int = 1, sign: str = "-") -> str:
    """Such as `71.2 ± 3.0`, `98.9 (96.1 to 100.0)` or `0.0 (all equal)`."""

    def shown(value: float) -> str:
      return f"{scale * value:{sign}z,.{digits}f}"

    if self.interval is None:
      return shown(self.mean) + " (all equal)" * (self.seeds > 1)
    low, high = self.interval
    if not math.isclose(self.mean - low, high - self.mean, rel_tol=1e-3):
      return f"{shown(self.mean)} ({shown(low)} to {shown(high)})"
    reach = max(scale * (high - self.mean), 10**-digits)  # Never rounded to zero.
    return f"{shown(self.mean)} \N{PLUS-MINUS SIGN} {reach:,.{digits}f}"
