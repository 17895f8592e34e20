"""What a scheduler sees and decides, and what that costs."""

import jax
import numpy as np
import pytest

from twinfuzz_jax import InputError, attacks, data, fuzzing, kernels, models
from twinfuzz_jax.fuzzing._engine import _scheduling

# Seed images are flat, and the model is wrong once one is brighter than 0.5.
LEVELS = np.linspace(0.1, 0.45, 8, dtype="f")
SPLIT = data.from_arrays(LEVELS[:, None, None] * np.ones((2, 2), "f"), np.zeros(8, int))
MODEL = models.wrap(
  lambda x: x[:, 0, :, 0] * np.float32([-9, 9]) + np.float32([4.5, -4.5]), (2, 2, 1)
)


def brighten(parent, key):
  return parent.replace(image=parent.image + jax.random.uniform(key, maxval=0.1))


BASE = fuzzing.Fuzzer(
  mutator=fuzzing.Mutator(brighten, children=3),
  feedback=fuzzing.best_of_lineage(lambda child: child.image.mean()),
  scores={"light": lambda child: child.image.mean()},
)


def campaign(fuzzer=BASE, mutations=120, **scheduler):
  options = fuzzing.Options(max_mutations=mutations, batch_size=8, chunk_size=2)
  fuzzer = fuzzer.replace(scheduler=fuzzing.Scheduler(**scheduler))
  return fuzzing.Campaign(fuzzer, MODEL, SPLIT, kernels.Budget(1.0), options)


def joined(steps):
  tables = [cases.arrays() for cases in steps]
  return {name: np.concatenate([t[name] for t in tables]) for name in tables[0]}


def test_it_sees_scores_seed_states_and_the_last_steps_finds():
  views = []

  def choose(waiting, size, rng):
    seeds, _, _, is_seed = waiting
    light, record = waiting.scores["light"], waiting.seed_state
    views.append((seeds, is_seed, light, record, waiting.cases, waiting.faults))
    return fuzzing.Choice(np.argsort(-light)[:size])

  steps = list(
    campaign(choose=choose, intake=lambda waiting, size: 4 + 4 * (not views))
  )
  first_seeds, _, first_light, *_ = views[0]
  np.testing.assert_allclose(np.sort(first_light), LEVELS)
  origin_of = np.argsort(np.argsort(first_light))[np.argsort(first_seeds)]
  assert len(views) == 5
  for number, (seeds, is_seed, light, record, cases, faults) in enumerate(views):
    so_far, origins = joined(steps[: number + 1]), origin_of[seeds]
    mine = so_far["origins"] == origins[:, None]
    np.testing.assert_array_equal(cases, mine.sum(1))
    np.testing.assert_array_equal(faults, (mine & (so_far["light"] > 0.5)).sum(1))
    np.testing.assert_allclose(light[is_seed], LEVELS[origins[is_seed]])
    assert np.isin(light[~is_seed], [*so_far["light"], 1]).all()
    brightest = (mine * so_far["light"]).max(1, initial=0)
    # Above 0.9 a child may be white, and so a repeat that is no case.
    expected = np.maximum(brightest, LEVELS[origins])
    np.testing.assert_allclose(record.clip(max=0.9), expected.clip(max=0.9))
  assert views[-1][-1].any()


def test_one_that_reads_nothing_costs_nothing(monkeypatch):
  monkeypatch.setattr(_scheduling, "_score_seed", None)
  counted = []

  def choose(waiting, size, rng):
    counted.append(run.stats.cases)
    return fuzzing.Choice(np.arange(size))

  run = campaign(choose=choose)
  steps = list(run)
  # The second step was chosen before the first one's cases were sorted.
  assert counted[:3] == [0, 0, len(steps[1])] != [0, 0, 0]


def test_retiring_and_state_survive_a_resume():
  def choose(waiting, size, rng):
    broken, visits = waiting.faults > 0, waiting.state["visits"].copy()
    rest = np.flatnonzero(~broken)
    order = np.lexsort((-waiting.scores["light"][rest], visits[waiting.seeds[rest]]))
    chosen = rest[order[:3]]
    np.add.at(visits, waiting.seeds[chosen], 1)
    return fuzzing.Choice(
      chosen, retire=waiting.seeds[broken], state={"visits": visits}
    )

  whole = campaign(mutations=999, choose=choose, init=lambda n: {"visits": np.zeros(n)})
  resumed = fuzzing.Campaign(
    whole._fuzzer, MODEL, SPLIT, kernels.Budget(1.0), whole._options
  )
  steps = []
  for cases in whole:
    steps.append(cases)
    if len(steps) == 3:
      resumed.restore(jax.tree.map(np.array, whole.state()))
  assert (whole.stats.stopped_by, whole.stats.origins_broken) == ("exhausted", 8)
  broken = [set(cases.origins[cases.faults]) for cases in steps]
  for number, cases in enumerate(steps):
    assert not set(cases.origins) & set().union(*broken[:number])
  np.testing.assert_equal(joined(list(resumed)), joined(steps[3:]))
  assert (
    resumed.state()["scheduler"]["state"]["visits"].sum() * 3 == whole.stats.mutations
  )


@pytest.mark.slow
@pytest.mark.parametrize("chained", [True, False])
def test_energy_that_is_not_given_is_not_computed(chained):
  computed, energy = [], np.array([1, 4, 1, 1, 4, 1, 4, 4])

  def step(parent, key):
    jax.debug.callback(computed.append, parent.image)
    return brighten(parent, key)

  def run(given):
    fuzzer = BASE.replace(mutator=fuzzing.Mutator(step, children=4, chained=chained))
    choice = fuzzing.Choice(np.arange(8), given)
    computed.clear()
    found = joined(campaign(fuzzer, int(given.sum()), choose=lambda *_: choice))
    jax.effects_barrier()
    return found, len(computed)

  (full, full_work), (some, work) = run(np.full(8, 4)), run(energy)
  assert (full_work, work) == (32, energy.sum())
  paid = (np.arange(4) < energy[:, None]).ravel()
  for name, column in full.items():
    np.testing.assert_allclose(some[name], column[paid], 1e-5, err_msg=name)


def test_a_choice_still_unpacks_into_three():
  choice = fuzzing.Choice([0], retire=[1], state=2)._replace(energy=[3])
  assert (*choice, choice.retire, choice.state) == ([0], [3], None, [1], 2)


@pytest.mark.parametrize(
  ("choice", "message"),
  [
    (fuzzing.Choice([]), "1 to 8 entries"),
    (fuzzing.Choice([0], retire=np.ones(8, bool)), "numbers of seeds"),
    (fuzzing.Choice([0], state=0), "structure of the state"),
  ],
)
def test_mistakes_are_named(choice, message):
  with pytest.raises(InputError, match=message):
    campaign(choose=lambda *_: choice)._next()


@pytest.mark.slow
def test_few_seeds_fill_later_steps_only_if_they_may_repeat():
  def sizes(repeats):
    options = fuzzing.Options(max_mutations=33, batch_size=8, chunk_size=2, num_seeds=3)
    scheduler = fuzzing.Scheduler(repeats=repeats)
    fuzzer = BASE.replace(scheduler=scheduler, feedback=None)
    run = fuzzing.Campaign(fuzzer, MODEL, SPLIT, kernels.Budget(1.0), options)
    return [len(cases) for cases in run][1:]

  assert sizes(True) == [9, 24]
  assert sizes(False) == [9, 9, 9, 6]


def test_a_scheduler_admits_seeds_by_what_screening_found():
  def admit(roster, room):
    if roster.unscreened:
      return fuzzing.Admission(screen=1)
    brightest = np.flatnonzero(roster.idle & (roster.seed_state > 0.32))
    return fuzzing.Admission(brightest[:room], retire=np.flatnonzero(roster.faults))

  run = campaign(mutations=None, admit=admit)
  found = joined(run)
  assert set(found["origins"]) == set(np.flatnonzero(LEVELS > 0.32))
  assert (run.stats.stopped_by, run.stats.origins_broken) == ("exhausted", 3)


def test_admit_must_return_an_admission_of_real_seeds():
  with pytest.raises(InputError, match=r"must return a fuzzing\.Admission"):
    list(campaign(admit=lambda roster, room: [0]))
  with pytest.raises(InputError, match="`seeds=` takes the numbers of seeds"):
    list(campaign(admit=lambda roster, room: fuzzing.Admission([0])))


@pytest.mark.slow
def test_fresh_candidates_come_from_the_images_that_gave_no_seed():
  def shift(classifier, image, label, budget, key):
    return image + jax.random.uniform(key, maxval=0.5)

  fuzzer = BASE.replace(
    seed_filters=[fuzzing.Filter("bright", lambda seed: seed.image.mean() > 0.42)],
    feedback=None,
  )
  stale, fresh = (
    campaign(fuzzer.replace(fresh_attack=attack), mutations=300)
    for attack in (None, attacks.Attack("shift", shift))
  )
  assert set(joined(stale)["origins"]) == {7}
  assert stale.stats.stalled_after is not None
  assert set(joined(fresh)["origins"]) == set(range(8))
  assert fresh.stats.seeds == 8 < fresh.stats.candidates
