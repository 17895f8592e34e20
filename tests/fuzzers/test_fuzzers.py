"""The eight fuzzers: their shared contract, and each method's own checks."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import BRIEF_FUZZERS
from scipy import ndimage

from twinfuzz_jax import InputError, data, fuzzers, fuzzing, kernels, models
from twinfuzz_jax.fuzzers import _adapt_strategies as strategies
from twinfuzz_jax.fuzzers import _deepxplore, _dlfuzz, _names, _transformations
from twinfuzz_jax.fuzzing._observation import Context
from twinfuzz_jax.models import _neurons
from twinfuzz_jax.training import _cyclegan, _cyclegan_training

BUDGET, KEY = kernels.Budget(0.1), jax.random.key(0)
slow = pytest.mark.slow


@pytest.mark.parametrize(
  "name",
  [n if n == "robot" else pytest.param(n, marks=slow) for n in BRIEF_FUZZERS],
)
def test_contract(name, twins, sample):
  fuzzer = _names.named(name, BRIEF_FUZZERS[name])
  fuzzing.check_contract(fuzzer, twins[0], sample.train, vulnerable=twins[1])


def test_the_contract_catches_a_fuzzer_that_does_not_repeat():
  unseeded = np.random.default_rng(0)
  fuzzer = fuzzing.Fuzzer(
    mutator=fuzzing.Mutator(
      lambda parent, _: parent.replace(image=parent.image + 0.01)
    ),
    scheduler=fuzzing.Scheduler(
      choose=lambda waiting, *_: fuzzing.Choice(
        unseeded.permutation(len(waiting.ages))[:9]
      )
    ),
  )
  split = data.from_arrays(unseeded.random((99, 2, 2, 1), "f") / 2)
  model = models.wrap(lambda x: x[:, 0, :, 0] - 1, (2, 2, 1))
  with pytest.raises(AssertionError, match="same seed"):
    fuzzing.check_contract(fuzzer, model, split)


def observe(model, image, **fields):
  image = jnp.asarray(image)
  label, run_state = model(image).argmax(), fields.pop("run_state", None)
  context = Context(model, BUDGET, run_state=run_state)
  return fuzzing.Observation(image, image, label, label, context, **fields)


def fuzz(fuzzer, model, split, **options):
  return fuzzing.fuzz(fuzzer, model, split, BUDGET, fuzzing.Options(**options))


@pytest.mark.parametrize("variant", ["paper", "code"])
def test_robots_step_is_the_gradient_of_its_objective(variant):
  weights = np.random.default_rng(0).normal(size=(4, 6))
  model = models.wrap(lambda x: x.reshape(-1, 4) @ weights.astype("f"), (2, 2, 1))
  x = np.array([0.4, 0.5, 0.6, 0.5])
  order = np.argsort(-x @ weights)

  def objective(x):
    p = np.exp(x @ weights) / np.exp(x @ weights).sum()
    fol = np.linalg.norm(weights @ (p - np.eye(6)[order[0]]))
    return (variant == "paper") * p[order[1:5]].sum() - p[order[0]] + fol

  slope = (
    np.array([objective(x + h) - objective(x - h) for h in 1e-6 * np.eye(4)]) / 2e-6
  )
  mutator = fuzzers.robot(variant=variant).mutator
  seen = observe(model, x.reshape(2, 2, 1).astype("f"), entry_state=0.1)
  seen = seen.replace(visit_state=mutator.begin(seen, KEY))
  factors = (jax.jit(lambda: mutator.step(seen, KEY).image)().ravel() - x) / (
    0.1 * slope
  )
  assert 0.5 < factors[0] < 1.5
  np.testing.assert_allclose(factors, factors[0], 2e-3)


def test_robot_stops_queueing_a_seed_whose_fol_has_vanished():
  ones, seeds = jnp.ones((2, 3), bool), jnp.zeros(2, int)
  state = (jnp.ones(2), jnp.zeros(2, int))
  children = fuzzing.Children(jnp.zeros((2, 3)), ones, ones, seeds, state, None, None)
  merged = jax.jit(fuzzers.robot(max_queued=4).feedback.merge)(children)
  assert merged.queue.ravel().tolist() == [True] * 4 + [False] * 2


def test_deepxplores_constraints():
  move = np.random.default_rng(0).normal(size=(28, 28, 3)).astype("f")
  np.testing.assert_allclose(_deepxplore.light(move, KEY), np.sign(move.mean()))
  inside = np.zeros_like(move)
  inside[:10, :10] = move[:10, :10]
  np.testing.assert_array_equal(_deepxplore.occlusion(move, KEY), inside)
  moves = jax.jit(jax.vmap(_deepxplore.blackout, (None, 0)))(
    move, jax.random.split(KEY, 40)
  )
  assert set(np.unique(moves)) == {-1, 0}
  assert set(moves.sum((1, 2, 3)).tolist()) == {0, -6 * 6 * 3}
  assert ((moves * move).sum((1, 2, 3)) >= 0).all()


@slow
def test_deepxplore_records_disagreements_and_leaves_those_of_seeds_alone(
  twins, sample
):
  fuzzer, split = (
    fuzzers.deepxplore(peers=[twins[1], twins[1]], steps=5),
    sample.train[:200],
  )
  cases = fuzz(fuzzer, twins[0], split, max_mutations=3000, batch_size=64).cases
  assert (twins[1](cases.images).argmax(1) != cases.predictions).all()
  already = np.flatnonzero(
    twins[0](split.images).argmax(1) != twins[1](split.images).argmax(1)
  )
  assert set(cases.origins[cases.scores["distance"] == 0]) == set(already)
  assert len(already) < len(cases)


def test_an_unclipped_dlfuzz_step_is_longer_than_its_queue_allows(twins, sample):
  fuzzer, image = fuzzers.dlfuzz(), 0.2 + 0.6 * sample.test.images[0]

  def step():
    state = fuzzer.feedback.init_run(twins[0], None)
    seen = observe(twins[0], image, run_state=state, entry_state=0.02)
    seen = seen.replace(visit_state=fuzzer.mutator.begin(seen, KEY))
    child = fuzzing.direction(lambda s: s.logits[0], seen, "rms")
    return 0.02 * child, fuzzer.mutator.step(seen, KEY).relative_distance

  move, relative = jax.jit(step)()
  assert np.linalg.norm(move) == pytest.approx(0.56, 1e-3)
  assert relative > 0.02


def test_dlfuzzs_strategies_choose_their_kind_of_neuron(twins, sample):
  model, counts = twins[0], jnp.zeros(52).at[20:30].set(9)
  heavy = fuzzers.dlfuzz().feedback.init_run(model, None)[1]

  def choose():
    seen = observe(model, sample.test.images[0], run_state=(counts, heavy))
    chosen = [_dlfuzz.select(name, 4, 0.2, seen, KEY) for name in _dlfuzz.STRATEGIES]
    return seen.neurons("layer"), chosen

  scaled, (often, rarely, large, near) = jax.device_get(jax.jit(choose)())
  assert (
    often[20:30].sum() == often.sum() == 4 == rarely.sum() > rarely[20:30].sum() == 0
  )
  means = np.concatenate(
    [
      np.asarray(model.params[f"{n}/kernel"]).reshape(-1, w).mean(0)
      for n, w in (("conv1", 4), ("conv2", 12), ("head", 10))
    ]
  )
  assert large.sum() == 4
  assert _neurons.incoming_weights(model)[large > 0].min() >= np.sort(means)[-5] - 1e-7
  above, below = (
    np.flatnonzero((a < scaled[:32]) & (scaled[:32] < b))[:2]
    for a, b in ((0.2, 0.45), (0, 0.2))
  )
  np.testing.assert_array_equal(np.flatnonzero(near > 0), above)
  np.testing.assert_array_equal(np.flatnonzero(near < 0), below)


def test_adapts_features_are_one_of_each_group():
  fixed = np.asarray(
    jax.jit(strategies.fixed_features)(models.create("lenet5", (28, 28, 1), 10))
  )
  assert fixed.shape == (258, 17)
  for group in np.split(fixed, [4, 10], axis=1):
    assert (group.sum(1) == 1).all()
  assert fixed[:, 4:10].sum(0).tolist() == [26, 26, 26, 26, 25, 129]
  counts, blank = jnp.array([0, *range(1, 11)]), jnp.zeros((11, 17))
  scores = jax.jit(strategies.neuron_scores)(
    jnp.arange(29.0), blank, counts, counts == 10
  )
  assert scores.tolist() == [18, *range(28, 19, -1), 19 + 17]


def test_adapts_parents_cover_most_together_and_children_mix_them():
  covered = np.array([[0b1111_0000], [0b0111_0000], [0b11], [0b1], [0xFF]], np.uint8)
  assert strategies.parents(jnp.array(covered), jnp.arange(5) < 4, 3).tolist() == [
    0,
    2,
    1,
  ]
  children = jax.jit(strategies.breed)(KEY, jnp.full((50, 29), 2.0))
  assert children.shape == (100, 29)
  assert (children.mean(), children.std()) == pytest.approx((2, 1), abs=0.06)
  assert children.max() <= 5


@pytest.mark.slow
def test_adapts_strategies_change_from_generation_to_generation(twins, sample):
  adapt = fuzzers.adapt(population=20, steps=1, generations=4)
  scores = {"episode": adapt.scores["episode"], "strategy": lambda s: s.visit_state[0]}
  mutator = dataclasses.replace(
    adapt.mutator,
    step=lambda p, k: p.replace(image=p.image + jax.random.uniform(k) / 99),
  )
  spy = adapt.replace(scores=scores, case_filters=[], mutator=mutator)
  cases = fuzz(spy, twins[0], sample.train[:1], max_mutations=120).cases
  episodes, first = np.unique(cases.scores["episode"], return_index=True)
  assert episodes[:60].tolist() == list(range(60))
  tried = cases.scores["strategy"][first[:60]].reshape(3, 20, 29)
  assert len(np.unique(tried.reshape(60, 29), axis=0)) == 60
  # A gene is near one of its parents'; a fresh uniform one would lie 3.3 from each.
  gaps = np.sort(abs(tried[1, :, None] - tried[0]).mean(-1), 1)
  assert gaps[:, :2].mean() < 2.3 < gaps[:, 2:].mean()


def test_deephunters_blurs_match_scipy():
  image = np.random.default_rng(0).random((12, 12, 2), "f")
  ours, edge = (
    jax.jit(_transformations.blurs)(image),
    {"mode": "nearest", "axes": (0, 1)},
  )
  expected = [
    *(ndimage.uniform_filter(image, side, **edge) for side in (3, 4, 5)),
    *(
      ndimage.gaussian_filter(image, s, radius=r, **edge)
      for r, s in ((1, 0.8), (2, 1.1), (3, 1.4))
    ),
    *(ndimage.median_filter(image, side, **edge) for side in (3, 5)),
  ]
  np.testing.assert_allclose(ours[:8], expected, atol=1e-5)
  assert 0 < abs(ours[8] - image).mean() < abs(ours[2] - image).mean()


@slow
def test_no_deephunter_lineage_has_two_affine_steps(twins, sample):
  hunter = fuzzers.deephunter(children=4)
  gap = lambda seen: seen.image - seen.entry_state.reference  # noqa: E731
  spy = hunter.replace(case_filters=[], scores={**hunter.scores, "gap": gap})
  cases, stats = fuzz(spy, twins[0], sample.train, num_cases=3000, batch_size=16)
  assert set(cases.scores["affine_steps"]) == {0, 1}
  is_affine = np.isin(cases.scores["threat"], _transformations.AFFINE)
  assert 0 < is_affine.sum() < len(cases)
  assert cases.scores["affine_steps"][is_affine].all()
  # The limits are for the other steps: an affine one spreads a few changed pixels.
  gaps = abs(cases.scores["gap"]).reshape(len(cases), -1)[~is_affine]
  assert ((gaps.max(1) < 0.2) | ((gaps > 0.5 / 255).mean(1) < 0.02)).all()
  assert stats.queued > 500
  assert stats.max_distance > 0.5


@pytest.mark.slow
def test_the_cyclegan_has_the_published_size():
  gan, image = _cyclegan.CycleGAN(32, 128), jnp.zeros((1, 128, 128, 3))
  sizes = {
    _cyclegan.Generator: (1_545_411, 128, 3),
    _cyclegan.Discriminator: (2_764_737, 8, 1),
  }
  for kind, (count, side, channels) in sizes.items():
    weights = gan.init(kind, 3, 0)
    assert sum(w[0].size for w in weights.values() if w.ndim > 1) == count
    shape = jax.eval_shape(
      lambda w, kind=kind: gan.run(kind, w, 0, image), weights
    ).shape
    assert shape == (1, side, side, channels)


def test_the_cyclegans_domains_are_balanced_halves(sample):
  first, second = _cyclegan_training.halves(sample.train, 0)
  assert sorted([*first, *second]) == list(range(2000))
  counts = (np.bincount(sample.train.labels[rows]) for rows in (first, second))
  assert abs(np.subtract(*counts)).max() <= 1


def test_the_cyclegans_domains_may_be_two_classes(sample):
  labels = sample.train.labels
  threes, eights = _cyclegan_training.domains_of(sample.train, [3, 8], 0)
  assert (set(labels[threes]), set(labels[eights])) == ({3}, {8})
  assert len(threes) + len(eights) == np.isin(labels, [3, 8]).sum()
  with pytest.raises(InputError, match="class 12, which has no image"):
    _cyclegan_training.domains_of(sample.train, [3, 12], 0)


@pytest.mark.parametrize("classes", [3, "38", [3], [3, 3], [3, "bag"], [3, -1]])
def test_gan_classes_must_be_two_numbers(classes):
  with pytest.raises(InputError, match="gan_classes"):
    fuzzers.cagfuzz(gan_classes=classes)


@slow
def test_cagfuzz_learns_round_trips_and_keeps_the_most_alike(twins, sample):
  fuzzer = fuzzers.cagfuzz(
    gan_steps=300, features=twins[1], layer="conv2", min_similarity=0.8
  )
  cases, stats = fuzz(fuzzer, twins[0], sample.train, max_mutations=320, batch_size=16)
  assert np.bincount(cases.origins).max() == 5
  ours, theirs = (
    twins[1].apply(x).activations["conv2"].reshape(len(x), -1)
    for x in (cases.images, sample.train.images[cases.origins])
  )
  cosine = (
    (ours * theirs).sum(1)
    / np.linalg.norm(ours, axis=1)
    / np.linalg.norm(theirs, axis=1)
  )
  np.testing.assert_allclose(cases.scores["similarity"], cosine, atol=1e-4)
  assert cosine.min() >= 0.8
  assert 0.5 < stats.mean_ssim < 0.99


def test_a_weighted_pool_prefers_new_entries_and_drops_the_oldest():
  pool, rng = fuzzers.cagfuzz(temperature=1).scheduler, np.random.default_rng(0)
  waiting = fuzzing.Waiting(
    *np.array([np.arange(6), np.arange(6)[::-1], *np.zeros((2, 6))])
  )
  choices = [pool.choose(waiting, 1, rng) for _ in range(3000)]
  shares = np.bincount([c.positions[0] for c in choices], minlength=6) / 3000
  np.testing.assert_allclose(shares, jax.nn.softmax(-waiting.ages), atol=0.025)
  assert choices[0].leave.tolist() == [0, 1]


@pytest.mark.parametrize(
  ("name", "settings", "message"),
  [
    *(
      (name, {}, "only its logits")
      for name in BRIEF_FUZZERS
      if name not in ("twinfuzz", "robot", "hunt")
    ),
    ("robot", {"classes": 5}, "has 2 classes"),
    ("robot", {"variant": "mine"}, "paper, code"),
    ("dlfuzz", {"strategies": ["rare"]}, "rarely_covered"),
    ("deepxplore", {"peers": ["lenet1"]}, "two models"),
    ("deephunter", {"criterion": "idc"}, "kmnc"),
    ("adapt", {"neuron": 3}, "Did you mean neurons"),
  ],
)
def test_what_cannot_work_is_refused(name, settings, message):
  model = models.wrap(lambda x: x[:, 0, :, 0] - 1, (2, 2, 1))
  with pytest.raises(InputError, match=message):
    fuzz(_names.named(name, settings), model, data.from_arrays(np.zeros((3, 2, 2, 1))))


@slow
def test_a_blackout_that_rests_keeps_its_fifty_steps(twins, sample):
  fuzzer = fuzzers.deepxplore(peers=[twins[0], twins[0]], constraint="blackout")
  stats = fuzz(
    fuzzer, twins[0], sample.train[:16], max_mutations=800, batch_size=16
  ).stats
  assert (stats.stopped_by, stats.queued) == ("max_mutations", 49 * 16)


def towards_grey(seen):
  return -((seen.image - 0.5) ** 2).sum()


def test_an_objective_may_be_named(twins, sample):
  plain = {"agreement": False, "quality": None, "energy": 1, "step_size": 0.5}
  fuzzer = fuzzers.twinfuzz(objective=f"{__name__}:towards_grey", **plain)
  options = fuzzing.Options(seed_attack=[], max_mutations=20, batch_size=32)
  split = sample.test[:50]
  inputs = (fuzzer, twins[1], split, kernels.Budget(0.1), options)
  cases, stats = fuzzing.fuzz(*inputs, vulnerable=twins[0])
  assert stats.seeds_tried == len(cases) == 20 < stats.seeds
  origins = split.images[[list(split.indices).index(i) for i in cases.origins]]
  assert (np.sign(cases.images - origins) == np.sign(0.5 - origins)).all()
  with pytest.raises(ValueError, match="objective"):
    fuzzers.twinfuzz(objective="towards_grey")
