"""Hunt, on models whose faults have a closed form."""

import time

import jax
import numpy as np
import pytest
from linear import DUAL, boundary_distances, dividing_budget, linear
from user_threats import Darken, Opaque, light_meter

from twinfuzz_jax import attacks, evaluation, fuzzers, fuzzing, kernels
from twinfuzz_jax.fuzzing._engine import _seeds

slow = pytest.mark.slow
HUNT = fuzzers.hunt()
MODEL, WEIGHTS, SPLIT = linear(10, 400)
DISTANCES = boundary_distances(WEIGHTS, SPLIT, 1)
BUDGET = dividing_budget(DISTANCES, "linf")


def campaign(split=SPLIT, **options):
  options = fuzzing.Options(batch_size=32, chunk_size=16, **options)
  return fuzzing.Campaign(HUNT, MODEL, split, BUDGET, options)


def origins(steps):
  return np.concatenate([cases.origins for cases in steps])


def test_it_breaks_each_image_that_can_be_broken_once_and_then_stops():
  wrong = np.arange(len(SPLIT)) < 10
  run = campaign(SPLIT.with_labels((SPLIT.labels + wrong) % 10))
  found = np.sort(origins(run))
  np.testing.assert_array_equal(
    found, np.flatnonzero((BUDGET.eps > DISTANCES) & ~wrong)
  )
  assert run.stats.stopped_by == "exhausted"
  assert run.stats.candidates_removed == {"right_when_clean": 10}
  assert run.stats.origins_broken == run.stats.cases == len(found)


def test_it_takes_the_nearest_images_first_and_keeps_its_batches_full():
  run = campaign(max_mutations=4 * 32)
  found = origins(run)
  assert run.stats.steps == 4
  # Images taken at random would fall at the rate of the whole set, or less.
  assert len(found) / run.stats.mutations > 0.1 + (BUDGET.eps > DISTANCES).mean()


def test_it_seeks_several_wrong_classes_for_an_image():
  wide = kernels.Budget(0.4)
  options = fuzzing.Options(
    batch_size=32, chunk_size=16, cases_per_seed=3, num_seeds=20
  )
  cases, stats = fuzzing.fuzz(HUNT, MODEL, SPLIT, wide, options)
  assert cases.new_faults.all()
  assert len(set(zip(cases.origins, cases.predictions, strict=True))) == 60
  assert (stats.cases, stats.origins_broken) == (60, 20)


def test_a_resumed_hunt_finds_what_an_unbroken_one_does():
  first, second = campaign(), campaign()
  before = [cases for _, cases in zip(range(6), first, strict=False)]
  second.restore(jax.tree.map(np.array, first.state()))
  whole, parts = list(campaign()), before + list(second)
  np.testing.assert_array_equal(
    *(np.concatenate([c.images for c in s]) for s in (whole, parts))
  )


def test_screening_counts_against_the_time_limit(monkeypatch):
  screen, clock, waited = _seeds.Seeds.screen, time.perf_counter, []
  monkeypatch.setattr(time, "perf_counter", lambda: clock() + 100 * len(waited))
  monkeypatch.setattr(_seeds.Seeds, "screen", lambda *a: waited.append(screen(*a)))
  run = campaign(max_seconds=150)
  assert not len(origins(run))
  assert (run.stats.stopped_by, run.stats.candidates) == ("max_seconds", 64)
  assert run.stats.seconds >= 200


@slow
@pytest.mark.parametrize(("classes", "norm"), [(2, "l2"), (3, "linf")])
def test_other_norms_and_classes(classes, norm):
  model, weights, split = linear(classes)
  distances = boundary_distances(weights, split, DUAL[norm])
  budget = dividing_budget(distances, norm)
  options = fuzzing.Options(batch_size=16, cases_per_seed=5)
  cases, stats = fuzzing.fuzz(HUNT, model, split, budget, options)
  assert set(cases.origins) == set(np.flatnonzero(distances < budget.eps))
  assert np.bincount(cases.origins).max() <= classes - 1
  assert stats.stopped_by == "exhausted"


@slow
@pytest.mark.parametrize("threat", [Darken(), Opaque()])
def test_it_works_under_a_users_threat_with_or_without_gradients(threat):
  model, split, levels = light_meter()
  cases, _ = fuzzing.fuzz(HUNT, model, split, threat, fuzzing.Options(batch_size=8))
  assert sorted(cases.origins) == np.flatnonzero(levels / 2 < 0.3).tolist()
  assert (levels[cases.origins] * (1 - cases.scores["severity"]) < 0.3).all()


@slow
def test_it_breaks_as_many_images_as_pgd_with_far_fewer_passes(twins, sample):
  model, split, budget = twins[1], sample.train[:1000], kernels.Budget(0.03)
  right = evaluation.predict(model, split) == split.labels
  theirs = attacks.run(attacks.pgd(), model, split.images, split.labels, budget)
  options = fuzzing.Options(batch_size=64, max_mutations=2 * len(split))
  _, stats = fuzzing.fuzz(HUNT, model, split, budget, options)
  assert stats.origins_broken >= 0.98 * (theirs.success & right).sum() > 50
