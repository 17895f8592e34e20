"""Sorts a step's children on the host: which become cases, and why others do not."""

import collections
from typing import NamedTuple

import numpy as np

from twinfuzz_jax.fuzzing import _cases, _options
from twinfuzz_jax.fuzzing._engine import _seeds, _step

# Why the host turns down a child that passed every filter.
REPEAT, SEED_LIMIT, CASE_LIMIT = REFUSALS = "repeat", "cases_per_seed", "num_cases"


class Batch(NamedTuple):
  """A step's parents, and what became of them."""

  parents: _step.Parents
  outcome: _step.Outcome
  places: np.ndarray  # The row of the outcome that belongs to each parent.


class Harvest:
  """Remembers the cases so far, so that none repeats and no limit is passed."""

  def __init__(
    self, hurdles: list[str], seeds: _seeds.Seeds, options: _options.Options
  ) -> None:
    self._hurdles, self._seeds, self._options = hurdles, seeds, options
    self.seen = _cases.Seen()
    self.found = np.zeros(seeds.capacity, np.int64)  # Cases by seed, if that is capped.
    self.removed: collections.Counter[str] = collections.Counter()

  def at_most(self, done: Batch) -> int:
    """How many cases this step could add."""
    return int((done.outcome.failed == len(self._hurdles)).sum())

  def collect(self, done: Batch, so_far: int) -> _cases.Cases:
    """Counts the children, and returns those that are new cases within the limits."""
    (parents, outcome, places), seeds = done, self._seeds
    failed = outcome.failed[places]
    real = np.arange(failed.shape[1]) < parents.energy[:, None]
    self.removed.update(
      {n: int((failed[real] == i).sum()) for i, n in enumerate(self._hurdles)}
    )

    rows, children = np.nonzero(failed == len(self._hurdles))
    passed = (places[rows], children)
    images = outcome.images[passed]
    kept = self._admit(_cases.hashes(images), parents.seeds[rows], so_far)
    ids = parents.seeds[rows[kept]]
    return _cases.from_arrays(
      {name: column[passed][kept] for name, column in outcome.columns.items()}
      | {
        "images": images if len(kept) == len(images) else images[kept],
        "labels": parents.labels[rows[kept]],
        "origins": seeds.split.indices[seeds.rows[ids]],
        "origin_predictions": seeds.origin_predictions[ids],
        "origin_hashes": seeds.origin_hashes[ids],
      }
    )

  def _admit(self, hashes: np.ndarray, ids: np.ndarray, so_far: int) -> np.ndarray:
    """The positions of the children that repeat nothing and fit the limits."""
    options = self._options
    kept = np.flatnonzero(self.seen.add(hashes))
    self.removed[REPEAT] += len(ids) - len(kept)
    if options.cases_per_seed:
      kept = kept[np.argsort(ids[kept], kind="stable")]
      earlier = np.arange(len(kept)) - np.searchsorted(ids[kept], ids[kept])
      fits = self.found[ids[kept]] + earlier < options.cases_per_seed
      self.removed[SEED_LIMIT] += int((~fits).sum())
      kept = np.sort(kept[fits])
      np.add.at(self.found, ids[kept], 1)
      self._seeds.finished[ids] = self.found[ids] >= options.cases_per_seed
    if options.num_cases:
      kept, spare = np.split(kept, [options.num_cases - so_far])
      self.removed[CASE_LIMIT] += len(spare)
    return kept
