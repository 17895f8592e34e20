"""The running account of a fuzzing run."""

import collections
import dataclasses

import numpy as np

from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.fuzzing import _cases, _snapshot

_MAX_POINTS = 400
_STALL_STEPS = 6  # Fewer say too little about the trend.


@dataclasses.dataclass
class Stats:
  """What a run did. Counts never include padding.

  Attributes:
    seeds_tried: The seeds that have had a visit. A limit can end a run before the rest.
    queued: Children that joined the queue.
    faults: Cases that the subject gets wrong.
    new_faults: Faults whose origin it gets right.
    origins_broken: Distinct origins of the new faults.
    pairs_confused: Their distinct (label, prediction) pairs.
    mean_ssim: Of the cases against their origins, as are distances.
    seconds: The loop with its host work, without compilation. It counts the screening
      that a scheduler asks for and fresh attacks, but no other making of seeds.
    waiting_seconds: The part of `seconds` in which the host was idle.
    stopped_by: A limit's name, "no_seeds", "exhausted" or "no_new_cases".
    candidates_removed: How many each filter removed, in the order in which they apply;
      likewise of mutants.
    confusions: (label, prediction, new faults), most frequent first.
    timeline: (seconds, mutations, cases, faults, origins_broken) after each step, or a
      sample.
    stalled_after: If the run has all but stopped breaking new images, the seconds by
      which it had broken 95% of them.
  """

  candidates: int = 0
  seeds: int = 0
  steps: int = 0
  mutations: int = 0
  queued: int = 0
  cases: int = 0
  faults: int = 0
  new_faults: int = 0
  origins_broken: int = 0
  pairs_confused: int = 0
  mean_ssim: float | None = None
  mean_distance: float | None = None
  max_distance: float | None = None
  seconds: float = 0.0
  seed_seconds: float = 0.0
  compile_seconds: float = 0.0
  waiting_seconds: float = 0.0
  stopped_by: str = ""
  thresholds: dict[str, float] = dataclasses.field(default_factory=dict)
  candidates_removed: dict[str, int] = dataclasses.field(default_factory=dict)
  mutants_removed: dict[str, int] = dataclasses.field(default_factory=dict)
  confusions: list[tuple[int, int, int]] = dataclasses.field(default_factory=list)
  timeline: list[tuple[float, ...]] = dataclasses.field(default_factory=list)
  stalled_after: float | None = None
  seeds_tried: int = 0


def _stalled_after(stats: Stats) -> float | None:
  """It has stalled if the last two thirds of its mutations added under a twentieth."""
  if stats.steps < _STALL_STEPS or not (stats.origins_broken and stats.mutations):
    return None
  seconds, mutations, *_ = next(
    point for point in stats.timeline if point[-1] >= 0.95 * stats.origins_broken
  )
  return seconds if 3 * mutations <= stats.mutations else None


class Tally:
  """Adds each step's cases to `Stats`, in memory that does not grow with them."""

  def __init__(self, stats: Stats) -> None:
    self._stats = stats
    self._broken: set[int] = set()
    self._pairs: collections.Counter[tuple[int, int]] = collections.Counter()
    self._sums, self._stride = np.zeros(2), 1

  def add(self, cases: _cases.Cases) -> None:
    stats, new = self._stats, cases.new_faults
    self._broken.update(cases.origins[new].tolist())
    pairs = np.stack([cases.labels[new], cases.predictions[new]], 1).tolist()
    self._pairs.update(map(tuple, pairs))
    stats.cases += len(cases)
    stats.faults += int(cases.faults.sum())
    stats.new_faults += int(new.sum())
    stats.origins_broken, stats.pairs_confused = len(self._broken), len(self._pairs)
    if len(cases):
      scores = [cases.scores[name] for name in ("ssim", "distance")]
      self._sums += np.sum(scores, 1, np.float64)
      stats.mean_ssim, stats.mean_distance = (self._sums / stats.cases).tolist()
      stats.max_distance = max(stats.max_distance or 0, float(scores[1].max()))

  def mark(self) -> None:
    """Adds the present to the timeline."""
    s = self._stats
    if s.timeline and (s.steps - 1) % self._stride:
      s.timeline.pop()  # It stood only for being the latest.
    s.timeline.append((s.seconds, s.mutations, s.cases, s.faults, s.origins_broken))
    s.stalled_after = _stalled_after(s)
    _progress.record(
      s.mutations, cases=s.cases, faults=s.faults, origins_broken=s.origins_broken
    )
    if len(s.timeline) == _MAX_POINTS and s.steps % self._stride == 0:
      s.timeline, self._stride = s.timeline[1::2], 2 * self._stride

  def close(self) -> None:
    self._stats.confusions = [(*pair, n) for pair, n in self._pairs.most_common()]

  def state(self) -> np.ndarray:
    parts = (sorted(self._broken), list(self._pairs.items()), self._sums.tolist())
    return _snapshot.pack([vars(self._stats), *parts, self._stride])

  def restore(self, state: np.ndarray) -> None:
    stats, broken, pairs, sums, self._stride = _snapshot.unpack(state)
    vars(self._stats).update(stats)
    self._broken, self._sums = set(broken), np.array(sums)
    self._pairs = collections.Counter({tuple(pair): count for pair, count in pairs})
