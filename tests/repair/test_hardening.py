"""The closed loop and its baselines, against closed forms and a fresh attack."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import BRIEF, SMALL, results, twinfuzz
from flax import nnx
from scipy import special

from twinfuzz_jax import data, evaluation, kernels, models, repair, training
from twinfuzz_jax.repair import _checks, _corpus, _harden, _hardeners
from twinfuzz_jax.training import _augment

BUDGET, SHAPE = kernels.Budget(0.1), (8, 8, 1)


class Linear(nnx.Module):
  def __init__(self, normalised):
    self.norm = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0)) if normalised else None
    self.dense = nnx.Linear(64, 2, rngs=nnx.Rngs(0))

  def __call__(self, x):
    return self.dense((self.norm(x) if self.norm else x).reshape(len(x), -1))


def linear(normalised=False):
  """A two-class model, mid-grey images, and each one's worst direction."""
  module, rng = Linear(normalised), np.random.default_rng(0)
  images, labels = rng.uniform(0.3, 0.7, (40, *SHAPE)).astype("f"), np.arange(40) % 2
  towards_one = np.sign(np.diff(module.dense.kernel[...])).reshape(SHAPE)
  worst = (1 - 2 * labels)[:, None, None, None] * towards_one
  return models.wrap(module, SHAPE), data.from_arrays(images, labels), worst


def visit(hardener, model, image, label, offset, augment=(), seed=0):
  row = _corpus.Row(image, label, offset, jax.random.key(seed))
  visit = jax.jit(_corpus.visit, static_argnums=(0, 1))
  return visit(hardener, augment, _corpus.Shared(model, BUDGET, np.False_), row)


def test_the_corpus_carries_each_mutants_progress_between_epochs():
  model, split, worst = linear()
  hardener = repair.corpus(BUDGET, beta=0, steps=1, step_size=0.25, ramp=0)
  recipe = training.Recipe(epochs=5, batch_size=16, learning_rate=0)
  first = _harden.initial_progress(model, split, BUDGET, hardener)
  states = _harden.states(first, split, split[:0], BUDGET, hardener, recipe)
  for share, progress in zip((0.25, 0.5, 0.75, 1, 1), states, strict=True):
    np.testing.assert_allclose(progress.offsets, share * worst, atol=2e-3)


@pytest.mark.parametrize("name", ["pgd", "fast_fgsm", "trades"])
def test_a_baselines_eps_grows_over_its_ramp(name):
  part = _hardeners.Part(getattr(repair, name)(ramp=0.5), BUDGET)
  eps = _harden._ramped(part, np.arange(8), 8).eps
  np.testing.assert_allclose(eps / BUDGET.eps, [0.25, 0.5, 0.75, *[1] * 5], rtol=1e-6)


@pytest.mark.parametrize("name", ["pgd", "fast_fgsm", "trades"])
def test_a_baseline_makes_its_published_mutant(name):
  model, split, worst = linear()
  origin, mutant, offset = visit(
    getattr(repair, name)(), model, split.images[0], 0, None
  )
  along = (mutant - origin) / BUDGET.eps * worst[0]
  assert offset is None
  if name == "fast_fgsm":  # U(-1, 1) + 1.25, clipped.
    assert 0.25 - 1e-5 <= along.min() < 0.5
    assert 0.4 < np.isclose(along, 1, atol=1e-5).mean() < 0.8
  else:  # The divergence grows on both sides of the origin.
    side = 1 if name == "pgd" else np.sign(along.mean())
    np.testing.assert_allclose(along, side, atol=1e-5)


def test_the_loss_of_trades():
  clean, moved = np.random.default_rng(0).normal(size=(2, 5, 4)).astype("f")
  p, q = special.softmax(clean, 1), special.softmax(moved, 1)
  expected = -np.log(p[:, 0]) + 6 * special.rel_entr(p, q).sum(1)
  ours = repair.trades().loss(clean, moved, jnp.zeros(5, int))
  np.testing.assert_allclose(ours, expected, 1e-5)


@pytest.mark.slow
def test_an_offset_moves_with_the_crop_and_the_flip():
  model, split, _ = linear()
  hardener, both = repair.corpus(BUDGET, steps=1), ("crop", "flip")
  offset = np.random.default_rng(0).uniform(-1, 1, SHAPE).astype(np.float16)
  for seed in range(6):
    origin, mutant, new = visit(hardener, model, split.images[0], 0, offset, both, seed)
    key = jax.random.split(jax.random.key(seed), 3)[0]
    seen = _augment.augment(both, key, split.images[0] + BUDGET.eps * new.astype("f"))
    np.testing.assert_allclose(seen[origin > 0], mutant[origin > 0], atol=1e-4)
    assert abs(new - offset).max() == pytest.approx(0.5, abs=1e-2)


def test_batch_statistics_are_those_of_the_whole_batch_of_mutants():
  model, split, worst = linear(normalised=True)
  hardener = repair.corpus(BUDGET, beta=0, step_size=1, ramp=0, overshoot=1)
  recipe = training.Recipe(epochs=1, batch_size=40, learning_rate=0)
  state = repair.harden(
    model, split, split[:0], BUDGET, hardener, recipe
  ).classifier.state
  mutants = split.images + BUDGET.eps * worst
  expected = [mutants.mean() / 2, (1 + mutants.var()) / 2]
  np.testing.assert_allclose(np.sort(np.ravel(list(state.values()))), expected, 1e-4)


def test_hardening_withstands_a_fresh_attack(twins, sample):
  recipe = training.Recipe(epochs=8, batch_size=128, learning_rate=0.02)
  train, validation = sample.train.hold_out(0.05)
  made = repair.harden(twins[1], train, validation, BUDGET, recipe=recipe)
  before, after = (
    evaluation.evaluate(model, sample.test, BUDGET).white_box.value
    for model in (twins[1], made.classifier)
  )
  assert after > max(before + 0.15, 0.5)
  assert [check.epochs for check in made.checks] == list(range(9))
  assert (
    made.checks[0].white_box
    == evaluation.evaluate(twins[1], validation, BUDGET).white_box.value
  )
  again = evaluation.evaluate(made.classifier, validation, BUDGET).white_box.value
  assert again == made.checks[made.chosen].white_box
  assert (
    again
    >= max(check.white_box for check in made.checks) - 0.5 / len(validation) ** 0.5
  )
  assert not made.collapsed


@pytest.mark.parametrize(
  ("white_box", "clean", "collapsed", "chosen"),
  [
    ([0.1, 0.5, 0.7, 0.69], 0.8, False, 3),
    ([0.1, 0.6, 0.02, 0.01], 0.9, True, 1),
    ([0.04, 0.01, 0.3, 0.4], 0.8, False, 3),
    ([0.1, 0.1, 0.1, 0.1], 0.1, True, 3),
    ([0.1, 0.0, 0.03, 0.0], [0.1, 0.8, 0.8, 0.8], False, 2),
  ],
)
def test_a_collapse_is_seen_and_the_best_checkpoint_kept(
  white_box, clean, collapsed, chosen
):
  checks = [repair.Check(0, 0, *pair) for pair in np.broadcast(clean, white_box)]
  assert _checks.collapsed(checks, chance=0.1) == collapsed
  assert _checks.chosen(checks, chance=0.1) == chosen


@pytest.mark.slow
def test_a_loss_that_turns_nan_leaves_the_last_good_weights(twins, tmp_path):
  models.save(twins[1], tmp_path / "m")
  flags = (
    *SMALL,
    f"--model={tmp_path}/m",
    f"--workdir={tmp_path}/w",
    "--harden_epochs=1",
  )
  error = twinfuzz("harden", *flags, "--harden_learning_rate=1e30", code=2).err
  assert "--harden_learning_rate (1e+30)" in error
  kept = models.load(tmp_path / "w/models/hardened_last_good")
  assert np.isfinite(kept(np.zeros((28, 28, 1), "f"))).all()
  twinfuzz("harden", *flags, "--harden_learning_rate=0.01")
  assert list(results(tmp_path / "w")["saved_models"]) == ["hardened"]


@pytest.mark.slow
def test_harden_trains_what_it_needs(tmp_path):
  flags = ("--harden_epochs=2", "--hardener=fast_fgsm", "--augment=flip")
  printed = twinfuzz("harden", f"--workdir={tmp_path}", *SMALL, *BRIEF, *flags).out
  saved = results(tmp_path)["saved_models"]
  assert list(saved) == ["vulnerable", "resistant", "hardened"]
  assert saved["hardened"]["start"] == "resistant"
  assert "On the validation share" in printed


def test_a_wide_ball_gets_longer_visits_unless_told_otherwise():
  wide = kernels.Budget(0.3)
  hardeners = (repair.corpus(BUDGET), repair.corpus(wide), repair.corpus(wide, steps=1))
  found = [(h.mutator.children, h.overshoot) for h in hardeners]
  assert found == [(2, 1.15), (5, 1.3), (1, 1.3)]
