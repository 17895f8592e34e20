"""The adaptive suite and the nearest fault, against closed forms."""

import jax
import numpy as np
import pytest
from linear import DUAL, SHAPE, boundary_distances, dividing_budget, linear

from twinfuzz_jax import attacks, evaluation, kernels, models
from twinfuzz_jax._runtime import _chunks
from twinfuzz_jax.attacks import _rounds

slow = pytest.mark.slow


@pytest.fixture
def rounds(monkeypatch):
  """The attack and the number of images of each round."""
  taken, map_blocks = [], _chunks.map_blocks

  def note(function, shared, rows, count, *rest):
    if function is _rounds._search_one:
      taken.append((shared.attack.name, count))
    return map_blocks(function, shared, rows, count, *rest)

  monkeypatch.setattr(_chunks, "map_blocks", note)
  return taken


@pytest.mark.parametrize(
  ("classes", "norm"),
  [(10, "linf"), *(pytest.param(*p, marks=slow) for p in [(2, "l2"), (1000, "l2")])],
)
def test_it_breaks_exactly_what_a_linear_model_allows(classes, norm, rounds):
  model, weights, split = linear(classes)
  distances = boundary_distances(weights, split, DUAL[norm])
  budget = dividing_budget(distances, norm)
  scores = evaluation.evaluate(model, split, budget, suite=evaluation.adaptive())
  np.testing.assert_array_equal(scores.standing, distances > budget.eps)
  assert not scores.warnings
  # Square broke none, so it stayed with its sample, whose rounds shrink.
  sizes = [count for name, count in rounds if name == "square"]
  assert len(sizes) == len(attacks.ranked_square().rounds)
  assert sizes == sorted(sizes, reverse=True)
  assert (sizes[0], sizes[-1]) == (scores.white_box.correct, 8)


def test_an_attack_after_square_does_not_hide_masked_gradients():
  model, weights, split = linear(2)
  budget = dividing_budget(boundary_distances(weights, split, 1), "linf")
  first, last = (attacks.Attack(name, lambda _, image, *rest: image) for name in "ab")
  strong = attacks.Attack("square", attacks.fgsm().perturb)
  suite = evaluation.Suite((), [first, strong, last], cascade=True)
  scores = evaluation.evaluate(model, split, budget, suite=suite)
  broken = scores.attacked_right.sum() - scores.white_box.correct
  assert f"broke {broken} of {len(split)} images" in scores.warnings[0]


@slow
def test_square_takes_every_survivor_once_it_has_broken_one(rounds):
  model, weights, split = linear(4)
  distances = boundary_distances(weights, split, 1)
  budget = dividing_budget(distances, "linf")

  def masked(images):
    hidden = jax.lax.stop_gradient(images)
    return model(hidden) + (images - hidden)[:, 0, :4, 0]

  blind = models.wrap(masked, SHAPE)
  scores = evaluation.evaluate(blind, split, budget, suite=evaluation.adaptive())
  np.testing.assert_array_equal(scores.standing, distances > budget.eps)
  assert "masked gradients" in scores.warnings[0]
  sizes = [count for name, count in rounds if name == "square"]
  assert sizes[len(attacks.ranked_square().rounds)] >= scores.white_box.correct


@pytest.mark.parametrize("norm", ["linf", pytest.param("l2", marks=slow)])
def test_the_breaking_eps_of_a_linear_model_is_its_distance_to_the_boundary(norm):
  model, weights, split = linear(3)
  exact = boundary_distances(weights, split, DUAL[norm])
  labels = np.where(np.arange(len(split)) < 4, (split.labels + 1) % 3, split.labels)
  found = evaluation.breaking_eps(model, split.with_labels(labels), norm)
  assert not found[:4].any()
  assert (found[4:] > exact[4:]).all()
  assert np.quantile(found[4:] / exact[4:], 0.9) < 1.02


@slow
def test_a_model_that_cannot_be_broken_has_no_breaking_eps():
  _, _, split = linear(2, 4)
  constant = models.wrap(lambda x: 0 * x[:, 0, :2, 0] + np.float32([3, 0]), SHAPE)
  found = evaluation.breaking_eps(constant, split.with_labels(np.zeros(4)))
  assert np.isposinf(found).all()


@slow
def test_the_nearest_fault_is_as_near_as_foolboxs(twins, sample):
  foolbox = pytest.importorskip("foolbox")
  model, test = twins[0], sample.test[:48]
  test = test[evaluation.predict(model, test) == test.labels]
  peer = foolbox.JAXModel(jax.jit(model.__call__), (0, 1), data_format="channels_last")
  inputs = (jax.numpy.asarray(test.images), jax.numpy.asarray(test.labels))
  theirs, *_ = foolbox.attacks.DDNAttack()(peer, *inputs, epsilons=None)
  median = np.median(kernels.distance(theirs, test.images, "l2"))
  assert np.median(evaluation.breaking_eps(model, test, "l2")) < 1.03 * median


@slow
def test_a_cheaper_suite_and_more_devices_score_more_images(monkeypatch):
  resnet = models.create("resnet20", (32, 32, 3), 10)
  standard, adaptive = evaluation.standard(), evaluation.adaptive()
  monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
  monkeypatch.setattr(jax, "device_count", lambda: 2)
  assert evaluation.default_attack_size(resnet, standard) == 32
  assert evaluation.default_attack_size(resnet, adaptive) >= 200
  monkeypatch.setattr(jax, "device_count", lambda: 16)
  assert evaluation.default_attack_size(resnet, standard) == 200
