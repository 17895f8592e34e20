"""Attacks against Foolbox and closed forms, and the driver's distrust."""

import foolbox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from twinfuzz_jax import InputError, attacks, kernels, models

BUDGET = kernels.Budget(0.05)


@pytest.fixture(scope="module")
def inputs(twins, sample):
  # Noise breaks the ties of flat regions, which rounding would decide.
  noise = np.random.default_rng(0).random((64, 28, 28, 1), np.float32)
  return twins[0], 0.9 * sample.test.images[:64] + 0.1 * noise, sample.test.labels[:64]


def theirs(attack, inputs, eps):
  model, images, labels = inputs
  wrapped = foolbox.JAXModel(model, bounds=(0, 1))
  _, found, success = attack(
    wrapped, jnp.array(images), jnp.array(labels), epsilons=eps
  )
  return np.asarray(found), np.asarray(success)


def linear(weights, bias=0.0):
  return models.wrap(lambda x: x.reshape(len(x), -1) @ weights + bias, (2, 2, 1))


STEPS = {"rel_stepsize": 0.25, "steps": 10, "random_start": False}


@pytest.mark.parametrize(
  ("ours", "reference", "budget"),
  [
    (attacks.fgsm(), foolbox.attacks.FGSM(), BUDGET),
    (attacks.bim(), foolbox.attacks.LinfBasicIterativeAttack(**STEPS), BUDGET),
    (
      attacks.bim(),
      foolbox.attacks.L2BasicIterativeAttack(**STEPS),
      kernels.Budget(1.0, "l2"),
    ),
  ],
  ids=["fgsm", "bim", "bim_l2"],
)
def test_deterministic_attacks_match_foolbox(inputs, ours, reference, budget):
  result = attacks.run(ours, *inputs, budget)
  images, success = theirs(reference, inputs, budget.eps)
  # A gradient within rounding of zero may take either sign.
  assert np.mean(abs(result.images - images) < 1e-4) > 0.99
  np.testing.assert_array_equal(result.success, success)
  assert 0.3 < success.mean() < 1


def test_mim_matches_its_definition_and_foolboxs_strength(inputs):
  # Foolbox's momentum skips the paper's L1 normalisation, so the images differ.
  model, clean, labels = inputs
  loss = optax.softmax_cross_entropy_with_integer_labels
  gradient = jax.jit(jax.grad(lambda x: loss(model(x), labels).sum()))
  x, momentum = clean, 0
  for _ in range(10):
    g = np.asarray(gradient(x))
    momentum += g / abs(g).sum((1, 2, 3), keepdims=True)
    x = np.clip(x + 0.0125 * np.sign(momentum), clean - 0.05, clean + 0.05).clip(0, 1)
  ours = attacks.run(attacks.mim(), *inputs, BUDGET)
  assert np.mean(abs(ours.images - x) < 1e-4) > 0.99
  reference = foolbox.attacks.LinfMomentumIterativeFastGradientMethod(**STEPS)
  assert ours.success.sum() >= theirs(reference, inputs, BUDGET.eps)[1].sum() - 1


def test_pgd_is_as_strong_as_foolboxs(inputs):
  reference = foolbox.attacks.LinfPGD(rel_stepsize=2.5 / 20, steps=20)
  ours = attacks.run(attacks.pgd(), *inputs, BUDGET)
  assert ours.success.sum() >= theirs(reference, inputs, BUDGET.eps)[1].sum() - 1
  assert ours.distances.max() <= BUDGET.eps + 1e-6


@pytest.mark.slow
def test_deepfool_finds_foolboxs_distances(inputs):
  budget = kernels.Budget(0.1, "l2")
  ours = attacks.run(attacks.deepfool(), *inputs, budget, project=False)
  images, _ = theirs(foolbox.attacks.L2DeepFoolAttack(), inputs, None)
  distances = np.linalg.norm((images - inputs[1]).reshape(64, -1), axis=1)
  assert ours.success.all()
  assert np.mean(np.isclose(ours.distances, distances, rtol=0.01)) > 0.95
  projected = attacks.run(attacks.deepfool(), *inputs, budget)
  assert projected.distances.max() <= 0.1 + 1e-6 < ours.distances.max()


def test_deepfool_crosses_a_linear_boundary_in_one_step():
  w = np.array([[1, -1], [2, 0], [0, 1], [-1, 1]], "f")
  x, normal = np.full((1, 2, 2, 1), 0.5, "f"), w[:, 1] - w[:, 0]
  gap = abs(x.ravel() @ normal) / np.linalg.norm(normal)
  result = attacks.run(
    attacks.deepfool(), linear(w), x, [0], kernels.Budget(1e-3, "l2"), project=False
  )
  np.testing.assert_allclose(result.distances, 1.02 * (gap + 1e-4), 1e-5)


def test_chunk_size_changes_nothing_and_a_seed_repeats(inputs):
  first = attacks.run(attacks.pgd(), *inputs, BUDGET, seed=3)
  again = attacks.run(attacks.pgd(), *inputs, BUDGET, seed=3)
  chunked = attacks.run(attacks.pgd(), *inputs, BUDGET, seed=3, chunk_size=5)
  other = attacks.run(attacks.pgd(), *inputs, BUDGET, seed=4)
  np.testing.assert_array_equal(first.images, again.images)
  assert np.mean(first.images == chunked.images) > 0.999
  assert np.mean(first.images == other.images) < 0.95


@pytest.mark.parametrize("attack", [attacks.pgd(), attacks.deepfool()])
def test_no_budget_moves_nothing(inputs, attack):
  result = attacks.run(attack, *inputs, kernels.Budget(0.0), project=False)
  np.testing.assert_array_equal(result.images, inputs[1])
  np.testing.assert_array_equal(
    result.success, inputs[0](inputs[1]).argmax(1) != inputs[2]
  )


def test_the_driver_enforces_the_budget_and_judges_for_itself(inputs):
  def wild(classifier, image, label, budget, key):
    return (image + 5).at[0].set(jnp.nan)

  result = attacks.run(attacks.Attack("wild", wild), *inputs, BUDGET, project=False)
  expected = np.minimum(inputs[1] + np.float32(0.05), 1)
  expected[:, 0] = inputs[1][:, 0]
  np.testing.assert_allclose(result.images, expected)
  np.testing.assert_array_equal(result.predictions, inputs[0](expected).argmax(1))


def test_scaled_logits_do_not_hide_a_weak_model(inputs):
  model = inputs[0]
  scaled = {k: v * 1e3 if k.startswith("head") else v for k, v in model.params.items()}
  plain, sure = (
    attacks.run(attacks.pgd(), m, *inputs[1:], BUDGET)
    for m in (model, model.replace(params=scaled))
  )
  assert sure.success.sum() >= plain.success.sum() - 2
  assert not sure.bad_gradients.any()


def test_bad_gradients_are_counted_and_spare_other_images():
  def model(x):  # The square root's gradient is infinite at zero, and zero past 0.9.
    total = jnp.sqrt(jnp.minimum(x, 0.9)).sum((1, 2, 3))
    return jnp.stack([total, 0 * total + 2.7], 1)

  x = np.array([0, 0.5, 1], "f").reshape(3, 1, 1, 1) * np.ones((2, 2, 1), "f")
  result = attacks.run(
    attacks.bim(), models.wrap(model, (2, 2, 1)), x, [1, 0, 0], BUDGET
  )
  np.testing.assert_array_equal(result.bad_gradients, [True, False, True])
  np.testing.assert_allclose(result.images[:, 0, 0, 0], [0, 0.45, 1], 1e-6)


def test_bad_input_is_refused(inputs):
  model, images, labels = inputs
  with pytest.raises(InputError, match=r"\[0, 1\]"):
    attacks.run(attacks.fgsm(), model, images * 255, labels, BUDGET)
  with pytest.raises(InputError, match="out of range"):
    attacks.run(attacks.fgsm(), model, images, labels + 5, BUDGET)
  with pytest.raises(InputError, match="steps"):
    attacks.pgd(steps=0)
