"""Sorts a step's children on the host: which become cases, and why others do not."""

import collections

import numpy as np

from twinfuzz_jax.fuzzing import _cases, _options
from twinfuzz_jax.fuzzing._engine import _seeds, _tables, _transfers

# Why the host turns down a child that passed every filter.
REPEAT, SEED_LIMIT, CASE_LIMIT = REFUSALS = "repeat", "cases_per_seed", "num_cases"


class Collector:
  """Remembers the cases so far, so that none repeats and no limit is passed."""

  def __init__(
    self,
    checks: list[str],
    categories: dict[str, np.ndarray],
    seeds: _seeds.Seeds,
    options: _options.Options,
  ) -> None:
    self._categories = categories
    self._checks, self._seeds, self._options = checks, seeds, options
    self.known = _cases.KnownImages()
    self.removed: collections.Counter[str] = collections.Counter()

  def at_most(self, done: _transfers.Done) -> int:
    """How many cases this step could add."""
    return int((done.passed == len(self._checks)).sum())

  def collect(self, done: _transfers.Done, so_far: int) -> _cases.Cases:
    """Counts the children, and returns those that are new cases within the limits."""
    parents, offspring, seeds = done.parents, done.offspring, self._seeds
    real = np.arange(done.passed.shape[1]) < parents.energy[:, None]
    self.removed.update(
      {name: int((done.passed[real] == i).sum()) for i, name in enumerate(self._checks)}
    )

    rows, children = np.nonzero(done.passed == len(self._checks))
    finds = done.offspring_rows[rows, children]
    images = offspring.images[finds]
    kept = self._admit(_cases.image_hashes(images), parents.seeds[rows], so_far)
    ids = parents.seeds[rows[kept]]
    columns = offspring.columns | _cases.parameter_columns(offspring.parameters)
    columns = _tables.select(columns, finds[kept])
    cases = _cases.cases_from_arrays(
      columns
      | {name: names[columns[name]] for name, names in self._categories.items()}
      | {
        "images": images if len(kept) == len(images) else images[kept],
        "labels": parents.labels[rows[kept]],
        "origins": seeds.split.indices[seeds.rows[ids]],
        "origin_predictions": seeds.origin_predictions[ids],
        "origin_hashes": seeds.origin_hashes[ids],
      }
    )
    np.add.at(seeds.cases, ids, 1)
    np.add.at(seeds.faults, ids[cases.faults], 1)
    if self._options.cases_per_seed:
      seeds.retired[ids] |= seeds.cases[ids] >= self._options.cases_per_seed
    return cases

  def _admit(self, hashes: np.ndarray, ids: np.ndarray, so_far: int) -> np.ndarray:
    """The positions of the children that repeat nothing and fit the limits."""
    options = self._options
    kept = np.flatnonzero(self.known.add(hashes))
    self.removed[REPEAT] += len(ids) - len(kept)
    if options.cases_per_seed:
      kept = kept[np.argsort(ids[kept], kind="stable")]
      earlier = np.arange(len(kept)) - np.searchsorted(ids[kept], ids[kept])
      fits = self._seeds.cases[ids[kept]] + earlier < options.cases_per_seed
      self.removed[SEED_LIMIT] += int((~fits).sum())
      kept = np.sort(kept[fits])
    if options.num_cases:
      kept, spare = np.split(kept, [options.num_cases - so_far])
      self.removed[CASE_LIMIT] += len(spare)
    return kept
