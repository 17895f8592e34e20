"""Training against a hand-written optax loop, and scores against direct counts."""

import jax
import numpy as np
import optax
import pytest
from scipy import stats

from twinfuzz_jax import (
  InputError,
  attacks,
  evaluation,
  kernels,
  models,
  repair,
  training,
)
from twinfuzz_jax.evaluation import _accuracy
from twinfuzz_jax.training import _augment

BUDGET = kernels.Budget(0.05)


@pytest.mark.parametrize("chunk_size", [None, 7])
def test_training_matches_plain_optax(twins, sample, chunk_size):
  model, split = twins[0], sample.train[:50]

  @jax.jit
  @jax.grad
  def gradient(params, x, y):
    logits = model.replace(params=params)(x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).sum() / 32

  # Four steps are too few for a warm-up, which leaves the cosine.
  adam, params = optax.adam(optax.cosine_decay_schedule(1e-3, 4)), model.params
  state = adam.init(params)
  for epoch in range(2):
    order = np.random.default_rng([0, epoch]).permutation(50)
    for rows in (order[:32], order[32:]):
      updates, state = adam.update(
        gradient(params, split.images[rows], split.labels[rows]), state
      )
      params = optax.apply_updates(params, updates)

  recipe = training.Recipe(
    epochs=2, batch_size=32, learning_rate=1e-3, chunk_size=chunk_size
  )
  ours = training.train(model, split, recipe)
  for name, expected in params.items():
    assert abs(expected - model.params[name]).max() > 1e-3
    np.testing.assert_allclose(ours.params[name], expected, atol=2e-5)


def test_the_resistant_twin_withstands_attacks_on_the_vulnerable_one(twins, sample):
  suite = evaluation.Suite([attacks.bim()], [attacks.pgd()])
  budget = kernels.Budget(0.1)
  frozen = evaluation.freeze(twins[0], sample.test, budget, suite=suite)
  weak, strong = (
    evaluation.evaluate(m, sample.test, budget, transfer_set=frozen, suite=suite)
    for m in twins
  )
  assert min(weak.clean.value, strong.clean.value) > 0.75
  assert strong.transfer["bim"].value > weak.transfer["bim"].value + 0.3
  assert strong.white_box.value < strong.transfer["bim"].value


def test_retraining_learns_its_cases_and_repeats(twins, sample):
  model, train = twins[0], sample.train[:256]
  wrong = evaluation.predict(model, sample.test) != sample.test.labels
  cases, recipe = sample.test[wrong], training.Recipe(epochs=8, learning_rate=1e-2)
  first, again, control = (
    repair.retrain(model, train, c, recipe) for c in (cases, cases, None)
  )
  jax.tree.map(np.testing.assert_array_equal, first, again)
  right = [
    np.mean(evaluation.predict(m, cases) == cases.labels) for m in (first, control)
  ]
  assert right[0] > right[1] + 0.2


def test_a_diverging_loss_names_the_rate_and_keeps_good_weights(twins, sample):
  split, recipe = sample.train[:256], training.Recipe(learning_rate=1e30)
  with pytest.raises(training.DivergedError, match="`learning_rate=`") as caught:
    training.train(twins[0], split, recipe)
  assert isinstance(caught.value, InputError)
  assert np.isfinite(caught.value.classifier(split.images)).all()


@pytest.mark.slow
def test_augmentation_shifts_and_mirrors():
  image = np.zeros((16, 16, 1), "f")
  image[8, 4] = 1
  keys = jax.random.split(jax.random.key(0), 600)
  moved = jax.vmap(lambda k: _augment.augment(("crop", "flip"), k, image))(keys)
  _, rows, cols, _ = np.nonzero(np.asarray(moved))
  assert len(rows) == 600
  assert set(rows) == set(range(6, 11))
  assert set(cols) == {*range(2, 7), *range(9, 14)}


def test_white_box_is_the_worst_case_per_image_over_all_images(twins, sample):
  model, part = twins[0], sample.test[:120]
  suite = evaluation.quick()
  scores = evaluation.evaluate(model, sample.test, BUDGET, suite=suite, attack_size=120)
  standing = model(part.images).argmax(1) == part.labels
  for attack in suite.white_box:
    standing &= ~attacks.run(attack, model, part.images, part.labels, BUDGET).success
  assert scores.white_box == (standing.sum(), 120)
  assert scores.clean.size == 200
  assert scores.transfer is None


def test_with_no_budget_robust_accuracy_is_clean_accuracy(twins, sample):
  scores = evaluation.evaluate(twins[0], sample.test, kernels.Budget(0.0))
  assert scores.white_box == scores.clean


def test_a_model_with_nan_logits_is_never_right(twins, sample):
  broken = twins[0].replace(params=jax.tree.map(lambda w: w * np.nan, twins[0].params))
  scores = evaluation.evaluate(broken, sample.test, BUDGET)
  assert (scores.clean.correct, scores.white_box.correct) == (0, 0)


@pytest.mark.parametrize(("correct", "size"), [(0, 10), (7, 10), (1000, 1000)])
def test_intervals_match_scipy(correct, size):
  expected = stats.binomtest(correct, size).proportion_ci(method="wilson")
  np.testing.assert_allclose(
    evaluation.Accuracy(correct, size).interval, expected, atol=1e-7
  )


def test_the_paired_interval_covers_the_true_difference():
  rng, covered = np.random.default_rng(0), 0
  for _ in range(2000):
    kinds = rng.choice(4, 300, p=[0.5, 0.06, 0.03, 0.41])  # Both, a, b, neither.
    _, low, high = _accuracy.paired_difference(kinds <= 1, kinds % 2 == 0)
    covered += low <= 0.03 <= high
  assert 0.935 < covered / 2000 < 0.97


def test_new_weights_compile_nothing(twins, sample, compilations):
  evaluation.predict(twins[0], sample.test)
  compilations.clear()
  evaluation.predict(twins[1], sample.test[:17])
  assert compilations == []
  evaluation.predict(models.create("lenet1", (28, 28, 1), 3), sample.test)
  assert compilations


@pytest.mark.parametrize(("name", "reach"), [("crop", 4), ("small_crop", 2)])
def test_a_crop_shifts_by_every_offset_within_its_reach(name, reach):
  dot = jax.numpy.zeros((32, 32, 1)).at[16, 16].set(1)
  keys = jax.random.split(jax.random.key(0), 200)
  moved = jax.vmap(lambda key: training.augment([name], key, dot))(keys)
  _, rows, columns, _ = np.nonzero(np.asarray(moved))
  assert set(rows - 16) == set(columns - 16) == set(range(-reach, reach + 1))
