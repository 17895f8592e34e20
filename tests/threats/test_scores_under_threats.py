"""Attacks, scores and selectors under threats other than a norm's ball."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage
from user_threats import Darken, Dusk, Opaque, light_meter

from twinfuzz_jax import InputError, attacks, evaluation, kernels, selection, threats

MODEL, SPLIT, LEVELS = light_meter()
INPUTS = (MODEL, SPLIT.images, SPLIT.labels)
BREAKABLE = LEVELS * 0.5 < 0.3


@pytest.mark.parametrize(
  ("attack", "threat"),
  [
    (attacks.fgsm(), Darken()),
    pytest.param(attacks.mim(), Dusk(), marks=pytest.mark.slow),
    (attacks.pgd(), Dusk()),
    pytest.param(attacks.search(), Dusk(), marks=pytest.mark.slow),
    (attacks.search(), Opaque()),
  ],
  ids=lambda value: getattr(value, "name", type(value).__name__),
)
def test_an_attack_breaks_exactly_what_the_threat_allows(attack, threat):
  result = attacks.run(attack, *INPUTS, threat)
  images, _, success, severities, bad_gradients = result
  np.testing.assert_array_equal(success, BREAKABLE)
  np.testing.assert_allclose(severities, 0.5)
  assert not bad_gradients.any()
  again = jax.jit(jax.vmap(threat.apply))(SPLIT.images, result.parameters)
  np.testing.assert_allclose(again, images, atol=1e-6)


@pytest.mark.slow
def test_the_search_works_within_a_ball_too():
  result = attacks.run(attacks.search(steps=8), *INPUTS, kernels.Budget(0.12))
  np.testing.assert_array_equal(result.success, LEVELS - 0.12 < 0.3)
  assert result.parameters is result.images


@pytest.mark.slow
def test_refining_finds_a_peak_that_the_samples_miss():
  class Dip(Darken):
    def apply(self, origin, share):
      return origin * (1 - 6 * share * (0.8 - share))  # Darkest at 0.4.

  found = [
    attacks.run(attacks.search(samples=4, steps=steps), *INPUTS, Dip()).parameters
    for steps in (0, 12)
  ]
  assert abs(found[1] - 0.4).max() < 0.01 < abs(found[0] - 0.4).mean()


def test_the_search_nears_a_fine_grid_of_angles(twins, sample):
  model, test = twins[0], sample.test[:64]
  angles = np.linspace(-30, 30, 121)

  def turned(images, angle):
    return ndimage.rotate(images, angle, (-2, -3), False, order=1, mode="nearest")

  classes = evaluation.predict(
    model, np.concatenate([turned(test.images, a) for a in angles]).clip(0, 1)
  )
  grid = (classes.reshape(len(angles), -1) != test.labels).any(0)
  inputs = (model, test.images, test.labels, threats.rotation(30))
  result = attacks.run(attacks.search(), *inputs)
  assert 0.3 < grid.mean() < 1
  assert (grid & ~result.success).sum() <= 1
  assert abs(result.parameters).max() <= 30
  expected = list(map(turned, test.images, result.parameters))
  np.testing.assert_allclose(result.images, expected, atol=1e-4)


def test_the_driver_holds_a_plug_in_to_the_limit_and_warns(caplog):
  def wild(classifier, image, label, threat, key):
    return jnp.where(image.mean() > 0.8, jnp.nan, 0.99)

  result = attacks.run(attacks.Attack("wild", wild, any_threat=True), *INPUTS, Darken())
  np.testing.assert_array_equal(result.parameters, [0.5] * 7 + [0])
  np.testing.assert_array_equal(result.success, BREAKABLE)
  assert "on 7 of 8 images" in caplog.text
  assert "the threat's limit" in caplog.text


def test_attacks_refuse_what_they_cannot_do():
  own = attacks.Attack("own", lambda classifier, image, label, budget, key: image)
  names = ["apgd_ce", "apgd_t", "square", "deepfool", "cw", "jsma"]
  for attack in (own, *attacks.named(names, {})):
    with pytest.raises(InputError, match=f"{attack.name} works only .* darken"):
      attacks.run(attack, *INPUTS, Darken())
  with pytest.raises(InputError, match="pgd follows gradients"):
    evaluation.evaluate(MODEL, SPLIT, Opaque(), suite=evaluation.quick())
  with pytest.raises(InputError, match="deepfool works only"):
    evaluation.freeze(MODEL, SPLIT, Darken(), suite=evaluation.quick())
  with pytest.raises(InputError, match="must return parameters of darken"):
    attacks.run(attacks.Attack("own", own.perturb, any_threat=True), *INPUTS, Darken())


@pytest.mark.parametrize("threat", [Dusk(), Opaque()], ids=threats.name_of)
def test_scores_under_a_threat(threat):
  frozen = evaluation.freeze(MODEL, SPLIT, threat)
  scores = evaluation.evaluate(MODEL, SPLIT, threat, transfer_set=frozen)
  np.testing.assert_array_equal(scores.standing, ~BREAKABLE)
  np.testing.assert_array_equal(scores.transferred["search"], ~BREAKABLE)
  np.testing.assert_allclose(frozen.distances["search"], 0.5)
  assert not any("gradient" in warning for warning in scores.warnings)


def test_an_attack_stuck_without_a_slope_gets_a_warning():
  class Slow(Darken):
    def apply(self, origin, share):
      return origin * (1 - 2 * share**2)

  suite = evaluation.Suite((), [attacks.bim()])
  scores = evaluation.evaluate(MODEL, SPLIT, Slow(), suite=suite)
  assert (scores.white_box.value, scores.bad_gradients) == (1, 8)
  assert "parameters of slow" in scores.warnings[0]


def probe(threat, draws):
  judge, right = evaluation.judge_by(MODEL, 4), np.ones(len(SPLIT), bool)
  return evaluation.probe(
    judge, SPLIT, right, threat, draws=draws, seed=0, chunk_size=4
  )


def test_a_probe_tries_each_level_and_finds_the_mildest_fault():
  found, shares = probe(Darken(0.48), 12), np.linspace(0, 0.48, 6)
  np.testing.assert_array_equal(found.by_level, np.outer(LEVELS, 1 - shares) > 0.3)
  np.testing.assert_array_equal(found.broken, np.flatnonzero(LEVELS * 0.52 < 0.3))
  least = 1 - 0.3 / LEVELS[found.broken]
  np.testing.assert_allclose(found.faults.severities, least + 0.48 / 64, atol=0.013)
  np.testing.assert_array_equal(evaluation.predict(MODEL, found.faults.images), 1)


@pytest.mark.slow
def test_a_probe_finds_a_fault_that_no_level_shows():
  class Dip(Darken):
    def apply(self, origin, share):
      return origin * (1 - 0.9 * (abs(share - 0.25) < 0.04))

  found = probe(Dip(), 48)
  assert found.by_level.all()
  assert len(found.broken) == len(SPLIT)
  assert (abs(found.faults.severities - 0.25) < 0.04).all()


def test_fol_needs_a_ball_or_the_l2_norm():
  pool = selection.Pool(SPLIT, MODEL, budget=Darken())
  for method in (selection.fol, selection.be_st, selection.km_st):
    with pytest.raises(InputError, match=r"threat darken.*norm='l2'"):
      method(pool)
  # The cross-entropy's gradient is 20 / 16 of the other class's probability per pixel.
  expected = 4 * 20 / 16 / (1 + np.exp(20 * (LEVELS - 0.3)))
  np.testing.assert_allclose(selection.fol(pool, norm="l2").scores, expected, 1e-3)
