"""APGD, Square, C&W and JSMA against closed forms, and the suite's warnings."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from linear import DUAL, boundary_distances, dividing_budget, linear

from twinfuzz_jax import InputError, attacks, evaluation, kernels, models
from twinfuzz_jax.attacks import _apgd, _jsma, _square


@pytest.mark.parametrize(
  ("classes", "norm"),
  [
    (10, "linf"),
    *(
      pytest.param(*p, marks=pytest.mark.slow)
      for p in [(2, "l2"), (3, "linf"), (1000, "l2")]
    ),
  ],
)
def test_the_suite_breaks_exactly_what_a_linear_model_allows(classes, norm):
  model, weights, split = linear(classes)
  distances = boundary_distances(weights, split, DUAL[norm])
  budget = dividing_budget(distances, norm)
  scores = evaluation.evaluate(model, split, budget, suite=evaluation.standard())
  np.testing.assert_array_equal(scores.standing, distances > budget.eps)
  for before, after in itertools.pairwise(scores.withstood.values()):
    assert not (after & ~before).any()
  assert ["too few" in warning for warning in scores.warnings] == [True] * (classes < 4)


@pytest.mark.parametrize(("norm", "dual", "spare"), [("linf", 1, 1.05), ("l2", 2, 1.3)])
@pytest.mark.slow
def test_square_alone_nears_the_linear_optimum(norm, dual, spare):
  model, weights, split = linear(2)
  distances = boundary_distances(weights, split, dual)
  budget = kernels.Budget(float(np.median(distances)), norm)
  result = attacks.run(attacks.square(), model, split.images, split.labels, budget)
  assert result.success[spare * distances < budget.eps].all()
  assert not result.success[distances > budget.eps].any()


def test_schedules_are_the_published_ones():
  checkpoints = np.flatnonzero(_apgd.intervals(100)) + 1
  assert checkpoints.tolist() == [22, 41, 57, 70, 80, 87, 93, 99]
  assert _square.sides(5000, 0.8, (32, 32, 3))[0] == 29
  sides = _square.sides(5000, 0.8, (28, 28, 1))
  assert sides[[0, 10, 11, 51, 4999]].tolist() == [25, 25, 18, 13, 2]


def test_the_targeted_loss_ignores_shift_and_scale():
  logits = jnp.array([3.0, 7.0, 1.0, 2.0, 0.0])
  for changed in (logits, 5 * logits - 11):
    assert _apgd.targeted_dlr(changed, 1, 0) == pytest.approx(-4 / (7 - 1.5))


@pytest.mark.parametrize(
  "attack", [attacks.apgd_t(steps=5), attacks.square(queries=50)]
)
@pytest.mark.slow
def test_an_image_ignores_its_chunk(attack):
  model, _, split = linear(5, 12)
  inputs = (attack, model, split.images, split.labels, kernels.Budget(0.004))
  alone, together = (attacks.run(*inputs, chunk_size=size) for size in (1, 8))
  assert 0 < alone.success.sum() < 12
  np.testing.assert_allclose(alone.images, together.images, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("suite", [evaluation.standard, evaluation.adaptive])
def test_masked_gradients_fool_pgd_but_not_the_suite(twins, sample, suite):
  def masked(images):
    """The plain model's values, with a gradient that says nothing."""
    hidden = jax.lax.stop_gradient(images)
    return twins[0](hidden) + (images - hidden)[:, 0, :10, 0]

  model, budget = models.wrap(masked, (28, 28, 1)), kernels.Budget(0.15)
  quick = evaluation.evaluate(model, sample.test[:24], budget, suite=evaluation.quick())
  assert quick.white_box.value > 0.5
  assert not quick.warnings
  full = evaluation.evaluate(model, sample.test[:24], budget, suite=suite())
  assert full.white_box.value < 0.2
  assert "masked gradients" in full.warnings[0]


@pytest.mark.parametrize(
  ("change", "warning"),
  [
    (jax.nn.softmax, "probabilities"),
    (lambda z: z + jax.random.normal(jax.random.key(0), z.shape) / 99, "random"),
    (jnp.round, "gradient is zero"),
  ],
)
def test_a_doubtful_model_gets_its_warning(change, warning):
  model, _, split = linear(4, 8)

  class Changed:
    layers = model.layers

    def apply(self, *arguments):
      outputs = model.network.apply(*arguments)
      return outputs._replace(logits=change(9 * outputs.logits))

  suite, changed = (
    evaluation.Suite((), [attacks.fgsm()]),
    model.replace(network=Changed()),
  )
  (found,) = evaluation.evaluate(
    changed, split, kernels.Budget(0.1), suite=suite
  ).warnings
  assert warning in found


def test_cw_approaches_the_boundary_from_above():
  model, weights, split = linear(3, 8)
  attack, budget = attacks.cw(steps=1000, learning_rate=0.002), kernels.Budget(1, "l2")
  result = attacks.run(attack, model, split.images, split.labels, budget)
  least = boundary_distances(weights, split, 2)
  assert result.success.all()
  assert (least < result.distances).all()
  assert (result.distances < 1.02 * least + 1e-3).all()


def test_jsmas_pair_is_the_best_of_the_whole_table():
  rng = np.random.default_rng(0)
  (a, b), free = rng.normal(size=(2, 20)).astype(np.float32), rng.random(20) < 0.7
  pairs = itertools.combinations(np.flatnonzero(free), 2)
  valid = [p for p in map(list, pairs) if a[p].sum() > 0 > b[p].sum()]
  *pair, found = _jsma.best_pair(a, jnp.array(b), free)
  assert found
  assert sorted(pair) == max(valid, key=lambda p: -a[p].sum() * b[p].sum())
  assert not _jsma.best_pair(abs(a), jnp.abs(b), free)[2]


def test_jsma_changes_few_pixels_and_reaches_its_target():
  model, _, split = linear(4, 16)
  inputs = (model, split.images, split.labels, kernels.Budget(0.1))
  result = attacks.run(attacks.jsma(gamma=0.25, target=2), *inputs, project=False)
  changed = result.images != split.images
  assert changed.sum((1, 2, 3)).max() <= 0.25 * 36
  assert (result.images[changed] == 1).all()
  assert (result.predictions == 2).all()
  assert not changed[split.labels == 2].any()

  large = models.wrap(lambda x: x.mean((1, 2)) - 1, (65, 64, 3))
  with pytest.raises(InputError, match="every pair"):
    attacks.run(attacks.jsma(), large, np.zeros((1, 65, 64, 3)), [0], inputs[3])
