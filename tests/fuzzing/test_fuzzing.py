"""TwinFuzz and the engine: finds replay, bounds hold, and parts can be replaced."""

import dataclasses
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from twinfuzz_jax import InputError, data, fuzzers, fuzzing, kernels, models
from twinfuzz_jax.fuzzing import _cases, _feedback, _stats
from twinfuzz_jax.fuzzing._engine import _step

BUDGET = kernels.Budget(0.1)
TWINFUZZ = fuzzers.twinfuzz()


@pytest.fixture(scope="module")
def fuzz(twins, sample):
  def run(fuzzer=TWINFUZZ, split=sample.train, budget=BUDGET, **options):
    options = fuzzing.Options(**{"num_cases": 600, "batch_size": 128} | options)
    return fuzzing.fuzz(fuzzer, twins[1], split, budget, options, vulnerable=twins[0])

  return run


@pytest.fixture(scope="module")
def found(fuzz):
  return fuzz()


def test_cases_are_distinct_bounded_labelled_and_replay(found, twins, sample):
  cases, stats = found
  origins = sample.train.images[cases.origins]
  assert len(np.unique(cases.images.reshape(len(cases), -1), axis=0)) == 600
  np.testing.assert_allclose(
    abs(cases.images - origins).max((1, 2, 3)), cases.scores["distance"]
  )
  assert (
    0 < cases.scores["distance"].min() <= cases.scores["distance"].max() <= 0.1 + 1e-6
  )
  assert 0 <= cases.images.min() <= cases.images.max() <= 1
  np.testing.assert_array_equal(cases.labels, sample.train.labels[cases.origins])
  for twin in twins:
    np.testing.assert_array_equal(twin(cases.images).argmax(1), cases.predictions)
  np.testing.assert_array_equal(twins[1](origins).argmax(1), cases.origin_predictions)
  np.testing.assert_allclose(
    kernels.ssim(cases.images, origins), cases.scores["ssim"], atol=1e-5
  )
  assert cases.scores["ssim"].min() >= stats.thresholds["ssim"] - 1e-6


def test_every_input_is_accounted_for(found):
  cases, stats = found
  assert stats.candidates == stats.seeds + sum(stats.candidates_removed.values())
  assert stats.mutations == stats.cases + sum(stats.mutants_removed.values())
  assert stats.faults == cases.faults.sum() > stats.new_faults > 0
  assert stats.origins_broken == len(set(cases.origins[cases.new_faults]))
  assert sum(n for *_, n in stats.confusions) == stats.new_faults
  assert stats.queued > 0
  assert stats.timeline[-1][1:3] == (stats.mutations, 600)


def test_a_seed_repeats_exactly_and_compiles_nothing(found, fuzz, compilations):
  jax.tree.map(
    np.testing.assert_array_equal, fuzz().cases.arrays(), found.cases.arrays()
  )
  assert not np.array_equal(fuzz(seed=1).cases.origins, found.cases.origins)
  assert compilations == []


@pytest.mark.slow
def test_chunk_size_changes_nothing_and_the_step_compiles_once(
  found, fuzz, compilations
):
  cases, stats = fuzz(chunk_size=24)
  assert stats.steps > 2
  assert compilations.count("jit(step)") == 1
  np.testing.assert_array_equal(cases.origins, found.cases.origins)
  assert np.mean(abs(cases.images - found.cases.images) < 1e-6) > 0.999


def test_overlap_with_the_device_changes_nothing(found, fuzz, monkeypatch):
  monkeypatch.setattr(fuzzing.Campaign, "_cases_may_steer", lambda *_: True)
  np.testing.assert_array_equal(fuzz().cases.images, found.cases.images)
  assert found.stats.steps > 2


@pytest.mark.slow
def test_padding_changes_nothing(fuzz):
  full, padded = (
    fuzz(num_seeds=40, seed_attack=[], max_mutations=60, batch_size=n)
    for n in (40, 128)
  )
  assert full.stats.mutations == padded.stats.mutations == 60
  np.testing.assert_allclose(full.cases.images, padded.cases.images, atol=1e-6)


def test_a_mutation_follows_the_papers_objective(twins, fuzz, sample):
  fuzzer = fuzzers.twinfuzz(
    agreement=False,
    quality=None,
    energy=1,
    step_rule="raw",
    step_size=1e-3,
    bounded=False,
  )
  noise = np.random.default_rng(0).random((20, 28, 28, 1), np.float32)
  split = data.from_arrays(0.2 + 0.5 * sample.train.images[:20] + 0.1 * noise)
  cases = fuzz(fuzzer, split, seed_attack=[], max_mutations=20).cases
  x = split.images[cases.origins]
  agreed = twins[1](x).argmax(1)
  np.testing.assert_array_equal(cases.labels, agreed)  # There are no labels.

  def objective(x):
    return (kernels.fol(twins[1], x, agreed) + kernels.lib(twins[1](x), agreed)).sum()

  gradient = np.asarray(jax.jit(jax.grad(objective))(x)).reshape(20, -1)
  moved = (cases.images - x).reshape(20, -1)
  factors = (moved * gradient).sum(1) / (gradient**2).sum(1)
  np.testing.assert_allclose(moved, factors[:, None] * gradient, atol=1e-6)
  assert 5e-4 <= factors.min() < 9e-4 < 1.1e-3 < factors.max() <= 1.5e-3
  np.testing.assert_allclose(
    cases.scores["fol"], kernels.fol(twins[1], cases.images, agreed), 1e-3
  )


@pytest.mark.slow
def test_the_default_step_is_the_room_that_the_seed_has_left(twins, sample):
  split = data.from_arrays(0.3 + 0.4 * sample.train.images[:60])
  starts = split.images + np.repeat(np.float32([0, 0.06, 0.1]), 20)[:, None, None, None]
  fuzzer = fuzzers.twinfuzz(
    objective=lambda seen: -seen.image.sum(),
    agreement=False,
    quality=None,
    energy=1,
    bounded=False,
  )
  options = fuzzing.Options(max_mutations=60, batch_size=64)
  inputs = (fuzzer, twins[1], split, BUDGET, options)
  cases = fuzzing.fuzz(*inputs, vulnerable=twins[0], starts=starts).cases
  lengths = (starts[cases.origins] - cases.images).mean((1, 2, 3))
  factors = lengths / (0.1 * np.array([1, 0.4, 0.03])[cases.origins // 20])
  assert 0.499 < factors.min() < 0.6 < 1.4 < factors.max() < 1.501


@pytest.mark.skipif(kernels.kernel_path() == "plain", reason="counts native calls")
def test_a_mutation_costs_six_passes(twins, sample):
  options = fuzzing.Options(batch_size=128)
  campaign = fuzzing.Campaign(
    TWINFUZZ, twins[1], sample.train, BUDGET, options, vulnerable=twins[0]
  )
  arguments, _ = campaign._devices.arguments(campaign._no_parents(), 0)
  program = _step.step.lower(*arguments).compile().as_text()
  mutations, layers = 2, 2
  assert program.count('custom_call_target="twinfuzz') == 6 * mutations * layers


@pytest.mark.slow
def test_each_ablation_removes_its_part(found, fuzz):
  no_agreement = fuzz(fuzzers.twinfuzz(agreement=False)).cases
  assert (no_agreement.predictions != no_agreement.scores["twin_predictions"]).any()
  no_selection = fuzz(fuzzers.twinfuzz(quality=None)).cases
  assert no_selection.scores["ssim"].min() < found.stats.thresholds["ssim"]
  no_lib = fuzz(fuzzers.twinfuzz(lib=False)).cases
  fol_alone = fuzz(fuzzers.twinfuzz(objective=lambda seen: seen.fol)).cases
  np.testing.assert_array_equal(no_lib.images, fol_alone.images)
  assert not np.array_equal(no_lib.images, found.cases.images)


@pytest.mark.slow
def test_the_authors_rule_records_changes_of_class(fuzz):
  fuzzer = fuzzers.twinfuzz(
    record="class_change", step_rule="raw", step_size=0.1, bounded=False
  )
  cases = fuzz(fuzzer, seed_attack=[], num_cases=100).cases
  assert (cases.predictions != cases.origin_predictions).all()
  assert cases.scores["distance"].max() > 0.1


@pytest.mark.slow
def test_noise_steps_as_far_and_gains_less(fuzz, sample):
  settings = {"agreement": False, "quality": None, "energy": 1, "step_size": 0.25}
  split = data.from_arrays(0.25 + sample.train.images[:100] / 2)
  guided, blind = (
    fuzz(factory(**settings), split, seed_attack=[], max_mutations=100).cases
    for factory in (fuzzers.twinfuzz, fuzzers.noise)
  )
  # A mutant that lands on a boundary is no case, so pair them by origin.
  both, a, b = np.intersect1d(guided.origins, blind.origins, return_indices=True)
  assert len(both) >= 98
  lengths = guided.scores["distance"][a], blind.scores["distance"][b]
  np.testing.assert_allclose(*lengths, 1e-4)
  assert guided.scores["lib"].mean() > blind.scores["lib"].mean() + 0.5


def test_the_none_control_saves_each_candidate_once(fuzz, twins, sample):
  cases, stats = fuzz(fuzzers.none(), num_seeds=150, correct_only=True)
  assert (stats.mutations, stats.stopped_by) == (0, "exhausted")
  assert len(set(cases.origins)) == len(cases) >= 149
  np.testing.assert_array_equal(cases.origin_predictions, cases.labels)
  assert np.mean(cases.scores["twin_predictions"] != cases.labels) > 0.7


def test_limits_hold(found, fuzz):
  assert fuzz(num_cases=10).stats.candidates < 2000
  assert fuzz(max_mutations=301).stats.mutations == 301
  assert fuzz(max_seconds=0).stats.stopped_by == "max_seconds"
  cases, stats = fuzz(cases_per_seed=3, num_seeds=100)
  assert np.bincount(cases.origins).max() == 3
  assert cases.origins.max() < 100
  assert stats.stopped_by in ("exhausted", "no_new_cases")


def test_finding_nothing_is_a_result(fuzz):
  cases, stats = fuzz(budget=kernels.Budget(0.0), num_seeds=50)
  assert cases.images.shape == (0, 28, 28, 1)
  assert stats.stopped_by == "no_new_cases"
  assert stats.mutants_removed["unmoved"] == stats.mutations > 0


def test_best_of_lineage_matches_a_loop_over_rows():
  rng = np.random.default_rng(0)
  seeds, records = rng.integers(0, 6, 40), rng.random(6).astype("f")
  scores, eligible = rng.random((40, 3), "f") + 0.2, rng.random((40, 3)) < 0.7
  scores[rng.random((40, 3)) < 0.1] = np.nan
  children = fuzzing.Children(
    scores, eligible, eligible, seeds, records[seeds], None, None
  )
  merged = jax.jit(_feedback._merge)(children)
  for row, seed in enumerate(seeds):
    for child in range(3):
      better = eligible[row, child] and scores[row, child] > records[seed]
      assert merged.queue[row, child] == better
      records[seed] = scores[row, child] if better else records[seed]
    assert merged.seed_state[row] == records[seed]


def toy_run(fuzzer, **options):
  """Fuzzes four flat images under a model that compares two pixels."""
  model = models.wrap(lambda x: x[:, 0, :, 0] + jnp.array([2.0, 0]), (2, 2, 1))
  split = data.from_arrays(
    np.arange(4, dtype="f")[:, None, None] * np.ones((2, 2), "f") / 10
  )
  options = fuzzing.Options(**{"batch_size": 8} | options)
  return fuzzing.fuzz(fuzzer, model, split, kernels.Budget(0.5), options)


@pytest.mark.parametrize("children", [2, 8])
def test_state_lives_at_three_scopes(children):
  def step(parent, key):
    image = parent.image + parent.prepared["step"]
    return parent.replace(image=image, entry_state=parent.entry_state + 1)

  def merge(c):
    last = jnp.arange(children) == children - 1
    return fuzzing.Merged(c.real & last, c.seed_state + 1, c.run_state + c.real.sum())

  fuzzer = fuzzing.Fuzzer(
    prepare=lambda subject, split, seed: {"step": np.float32(0.01)},
    mutator=fuzzing.Mutator(step, children=children, init=lambda seed: jnp.int32(100)),
    feedback=fuzzing.Feedback(
      lambda child: None,
      merge,
      init_seed=lambda seed: jnp.int32(7),
      init_run=lambda subject, prepared: jnp.int32(0),
    ),
    scheduler=fuzzing.Scheduler(
      intake=lambda waiting, size: 0 if len(waiting.seeds) else size
    ),
    scores={
      "entry": lambda seen: seen.entry_state,
      "seed": lambda seen: seen.seed_state,
      "run": lambda seen: seen.run_state,
    },
  )
  cases = toy_run(fuzzer, max_mutations=3 * 4 * children).cases
  mine = {name: column[cases.origins == 2] for name, column in cases.scores.items()}
  depth = np.arange(3 * children)
  np.testing.assert_array_equal(mine["entry"], 101 + depth)
  np.testing.assert_allclose(mine["distance"], 0.01 * (depth + 1), 1e-4)
  np.testing.assert_array_equal(mine["seed"], 7 + depth // children)
  np.testing.assert_array_equal(mine["run"], 4 * children * (depth // children))


@pytest.mark.slow
def test_siblings_are_ranked_and_a_scheduler_sets_energy():
  def step(parent, key):
    return parent.replace(
      image=parent.image + parent.visit_state * jax.random.uniform(key)
    )

  def choose(waiting, size, rng):
    return fuzzing.Choice(np.arange(4), energy=np.array([6, 6, 3, 1]))

  everything = fuzzing.Fuzzer(
    mutator=fuzzing.Mutator(step, children=6, chained=False, begin=lambda p, key: 0.1),
    scheduler=fuzzing.Scheduler(choose=choose),
  )
  far = fuzzing.Filter("far", lambda seen: seen.distance, minimum=0, top=2)
  every = toy_run(everything, max_mutations=16).cases
  best = toy_run(everything.replace(case_filters=[far]), max_mutations=16).cases
  assert sorted(np.bincount(every.origins)) == [1, 3, 6, 6]
  assert every.scores["distance"].max() <= 0.1
  for origin in range(4):
    ours, candidates = (
      np.sort(c.scores["distance"][c.origins == origin]) for c in (best, every)
    )
    np.testing.assert_array_equal(ours, candidates[-2:])


def test_the_engine_bounds_a_wild_mutator_and_drops_its_repeats():
  wild = fuzzing.Mutator(
    lambda p, key: p.replace(image=(p.image + 9).at[0].set(jnp.nan))
  )
  cases, stats = toy_run(fuzzing.Fuzzer(mutator=wild), num_cases=50)
  np.testing.assert_allclose(cases.scores["distance"], [0.5] * 4, 1e-6)
  assert stats.mutants_removed["repeat"] == stats.mutations - 4 > 0


def test_a_find_on_the_boundary_is_not_a_case():
  model = models.wrap(lambda x: x[:, 0, :, 0] * 9 - 4, (2, 2, 1))
  split = data.from_arrays(np.array([[[0.5, 0.5], [0, 0]], [[0.5, 0.6], [0, 0]]], "f"))
  options = fuzzing.Options(seed_attack=[], num_cases=2)
  cases, stats = fuzzing.fuzz(fuzzers.none(), model, split, BUDGET, options)
  assert (cases.origins.tolist(), stats.mutants_removed["undecided"]) == ([1], 1)


def test_a_quantile_threshold_drops_its_share_of_the_candidates(twins, sample):
  bright = fuzzing.Filter("bright", lambda seen: seen.image.mean(), drop=0.25)
  fuzzer, split = fuzzers.none().replace(seed_filters=[bright]), sample.train[:128]
  options, starts = fuzzing.Options(num_cases=128), split.images * 0.95
  cases, stats = fuzzing.fuzz(fuzzer, twins[0], split, BUDGET, options, starts=starts)
  assert stats.candidates_removed == {"bright": 32}
  np.testing.assert_array_equal(cases.images, starts[cases.origins])


def test_seen_images_never_pass_twice():
  images = np.random.default_rng(0).integers(0, 2, (5000, 4, 4, 1)).astype("f")
  seen = _cases.KnownImages()
  new = np.concatenate(
    [seen.add(_cases.image_hashes(part)) for part in np.split(images, 10)]
  )
  firsts = np.unique(images.reshape(5000, -1), axis=0, return_index=True)[1]
  np.testing.assert_array_equal(np.flatnonzero(new), np.sort(firsts))


def test_the_timeline_stays_short_and_even():
  stats = fuzzing.Stats()
  tally = _stats.Tally(stats)
  for stats.steps in range(1, 3002):
    stats.mutations = stats.steps
    tally.mark()
  steps = [point[1] for point in stats.timeline]
  assert steps == [*range(8, 3001, 8), 3001]


def test_a_fuzzer_that_mutates_nothing_has_not_stalled():
  stats = fuzzing.Stats()
  tally = _stats.Tally(stats)
  for stats.steps in range(1, 20):
    stats.origins_broken = stats.steps
    tally.mark()
  assert stats.stalled_after is None


@pytest.mark.parametrize(
  ("slip", "message"),
  [
    (lambda m: tuple(m), "return a fuzzing.Merged"),
    (lambda m: m._replace(queue=m.queue.any(1)), r"queue of shape \(\d+, 1\)"),
    (lambda m: m._replace(keep=m.queue[0]), "keep of shape"),
    (lambda m: m._replace(seed_state=m.queue), "seed_state of shape"),
    (lambda m: m._replace(run_state=0), "run_state of shape None"),
  ],
)
def test_mistakes_in_feedback_are_named(twins, sample, slip, message):
  good = fuzzing.best_of_lineage(lambda seen: seen.image.sum())
  fuzzer = fuzzing.Fuzzer(
    mutator=fuzzing.Mutator(lambda parent, key: parent),
    feedback=dataclasses.replace(good, merge=lambda c: slip(good.merge(c))),
  )
  with pytest.raises(InputError, match=message):
    fuzzing.fuzz(fuzzer, twins[0], sample.train, BUDGET)
  with pytest.raises(InputError, match=r"`init_run` .* of \(model, prepared\)"):
    dataclasses.replace(good, init_run=lambda model: 0)


def test_mistakes_in_parts_are_named(fuzz, twins, sample):
  with pytest.raises(InputError, match=r"one number .* not shape \(10,\)"):
    fuzz(fuzzers.twinfuzz(objective=lambda seen: seen.logits))
  with pytest.raises(InputError, match="two models"):
    fuzzing.fuzz(TWINFUZZ, twins[0], sample.train, BUDGET)
  with pytest.raises(InputError, match="Two filters"):
    TWINFUZZ.replace(case_filters=[dataclasses.replace(TWINFUZZ.case_filters[0])])


@pytest.mark.parametrize(
  "name", ["lenet5", pytest.param("resnet20", marks=pytest.mark.slow)]
)
def test_the_benchmarks_peer_computes_our_objective(name, tmp_path, monkeypatch):
  torch = pytest.importorskip("torch")
  monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[2])
  from experiments.benchmarks import torch_models, torch_peer

  model = models.create(name, (28, 28, 1), 10)
  model = model.replace(state={k: 0.9 * v + 0.01 for k, v in model.state.items()})
  models.save(model, tmp_path / "m")
  x, y = np.random.default_rng(0).random((2, 4, 28, 28, 1), np.float32)
  labels = np.arange(4)
  ours = jax.grad(
    lambda x: (kernels.fol(model, x, labels) + kernels.lib(model(x), labels)).sum()
  )
  a, b = (torch.tensor(each).permute(0, 3, 1, 2) for each in (x, (x + y) / 2))
  np.testing.assert_allclose(
    torch_peer.ssim(a, b, torch_peer.band(28, a.device)),
    kernels.ssim(x, (x + y) / 2),
    1e-4,
  )
  peer = torch_models.build(torch_models.weights(tmp_path / "m"))
  objective = torch_peer.look(peer, a, torch.tensor(labels), again=True)[2]
  theirs = torch.autograd.grad(objective, a)[0].permute(0, 2, 3, 1)
  expected = jax.jit(ours)(x)
  np.testing.assert_allclose(theirs, expected, atol=1e-4 * np.abs(expected).max())


def test_only_a_bounded_fuzzer_projects_a_minimal_attacks_seeds(fuzz):
  options = {"num_cases": 16, "batch_size": 16, "seed_attack": ["deepfool"]}
  inside, free = (
    fuzz(fuzzers.none(bounded=each), budget=kernels.Budget(0.01), **options).cases
    for each in (True, False)
  )
  assert inside.scores["distance"].max() < 0.011
  assert free.scores["distance"].max() > 0.1
