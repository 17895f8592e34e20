"""Hardening never hands back a worse model in silence."""

import jax.numpy as jnp
import numpy as np
import pytest
from commands import SMALL, results, twinfuzz

from twinfuzz_jax import data, evaluation, kernels, models, repair, training
from twinfuzz_jax.repair import _checks, _harden, _hardeners, _pace
from twinfuzz_jax.report import _hardening_text


def check(clean, white_box, epochs=1):
  return repair.Check(epochs, 0, clean, white_box)


@pytest.mark.parametrize(
  ("start", "best", "floor", "wins"),
  [
    ((0.9, 0.0), (0.35, 0.01), 0, True),  # It lost much and gained nothing.
    ((0.9, 0.0), (0.89, 0.01), 0, False),
    ((0.9, 0.0), (0.6, 0.3), 0, False),
    ((0.9, 0.0), (0.6, 0.3), 0.8, True),
    ((0.7, 0.0), (0.6, 0.3), 0.8, False),  # Neither meets the floor.
    ((0.8, 0.6), (0.85, 0.5), 0, True),
    ((0.9, 0.0), (0.1, 0.1), 0, True),  # A constant answer withstands every attack.
    ((0.1, 0.1), (0.5, 0.0), 0, False),
  ],
)
def test_when_the_starting_weights_win(start, best, floor, wins):
  assert _checks.start_wins(check(*start), check(*best), 0.1, floor) == wins


def test_the_floor_bounds_the_choice():
  checks = [check(0.85, 0.2), check(0.81, 0.4), check(0.7, 0.6)]
  chosen = [_checks.chosen(checks, 0.1, floor) for floor in (0, 0.8, 0.85, 0.9)]
  assert chosen == [2, 1, 0, 2]


def test_a_few_images_cannot_favour_an_early_checkpoint(sample):
  checks = [check(0.83, 46 / 84), check(0.88, 44 / 84)]
  ties = [_checks.tie_on(sample.train[:size]) for size in (84, 1000)]
  assert [_checks.chosen(checks, 0.1, tie=tie) for tie in ties] == [1, 0]


def test_a_class_that_is_never_predicted_has_vanished(twins, sample):
  model, (*_, last) = (
    twins[1],
    (n for n, a in twins[1].params.items() if a.shape == (10,)),
  )
  bias = np.array(model.params[last])
  bias[[1, 8]] = -1e3
  blind = model.replace(params=model.params | {last: bias})
  assert repair.vanished_classes(model, blind, sample.test) == [1, 8]
  assert repair.vanished_classes(blind, model, sample.test) == []


def said_of(clean, robust, vanished=(), chosen=1):
  """The headline and warnings. A change is (images, right before, lost, gained)."""
  clean, robust = evaluation.Change(*clean), evaluation.Change(*robust)
  checks = [check(0.9, 0, 0)._asdict(), check(0.8, 0.5)._asdict()]
  made = {"checks": checks, "chosen": chosen, "collapsed": False, "start": "model"}
  made["gains"] = {"epochs": 1, "clean": clean._asdict(), "white_box": robust._asdict()}
  made |= {"vanished": list(vanished), "threat": "linf"}
  names = ["cat", "dog"]
  found = {"saved_models": {"hardened": made}, "data": {"class_names": names}}
  line = _hardening_text.summary(found, "accuracy")
  return line, _hardening_text.warnings(made, names, "accuracy")


@pytest.mark.parametrize(
  ("lost", "gained", "vanished", "advice", "warning"),
  [
    (100, 500, [], "Ship models/hardened", None),
    (400, 100, [], "Ship your own model, unless", "40.0 points of clean accuracy"),
    (100, 500, [1], "Ship your own model, unless", "any more: dog."),
    (0, 10, [], "no clear gain", None),
  ],
)
def test_the_headline_says_which_model_to_ship(lost, gained, vanished, advice, warning):
  line, warnings = said_of((1000, 900, lost, 0), (1000, 0, 0, gained), vanished)
  assert f"from 900 of 1,000 (90.0%) to {900 - lost} of 1,000" in line
  assert f"from 0 of 1,000 (0.0%) to {gained} of 1,000" in line
  assert advice in line
  assert [warning in each for each in warnings] == ([True] if warning else [])


@pytest.mark.parametrize("chosen", [0, 1])
def test_a_few_images_cannot_tell(chosen):
  line, _ = said_of((18, 17, 0, 0), (18, 11, 0, 2), chosen=chosen)
  assert "from 11 of 18 (61.1%) to 13 of 18" in line
  assert "cannot tell" in line and "Ship" not in line


def test_the_headline_is_not_fooled_by_masked_gradients(twins, sample):
  def rounding(x):
    return twins[0](jnp.round(x * 64) / 64)

  model, budget = models.wrap(rounding, (28, 28, 1)), kernels.Budget(0.1)
  checked, recipe = sample.test[:24], training.Recipe(epochs=1)
  parts = _hardeners.parts(repair.corpus(budget), budget)
  progress = _harden.initial_progress(model, checked, budget, parts[0].hardener)
  progress.start[0] = progress.checks[0] = _harden._check(
    model, checked, parts, recipe, (1, 1.0), 0
  )
  made = _harden._result(model, progress, checked, parts, recipe, 0)
  adaptive = evaluation.evaluate(model, checked, budget, suite=evaluation.adaptive())
  assert made.gains.white_box.after == adaptive.white_box.correct
  assert made.checks[-1].white_box < progress.checks[0, -1] - 0.15


@pytest.mark.parametrize(
  ("steps", "eps", "ramp"),
  [
    (30, 0.1, 0.5),
    (500, 0.1, 0.2),
    (5000, 0.1, 0.1),
    (600, 0.3, 0.5),
    (2000, 0.3, 0.2),
  ],
)
def test_the_ramp_follows_the_schedule_unless_it_is_given(steps, eps, ramp):
  budget = kernels.Budget(eps)
  for given, expected in ((None, ramp), (0.4, 0.4)):
    (part,) = _hardeners.parts(repair.corpus(budget, ramp=given, overshoot=1), budget)
    halfway = np.array([expected * steps / 2 - 1])
    assert _harden._ramped(part, halfway, steps).eps == pytest.approx(eps / 2)


def test_a_ruinous_rate_gives_back_the_starting_weights(twins, tmp_path):
  models.save(twins[1], tmp_path / "m")
  flags = (*SMALL, f"--model={tmp_path}/m", f"--workdir={tmp_path}/w")
  flags += ("--harden_epochs=1", "--harden_learning_rate=3", "--min_clean=0.5")
  printed = twinfuzz("harden", *flags)
  assert "ship your own model" in " ".join(printed.out.split())
  assert "No checkpoint improved on the starting weights" in printed.err
  kept = models.load(tmp_path / "w/models/hardened")
  for name, array in twins[1].params.items():
    np.testing.assert_array_equal(kept.params[name], array)
  error = twinfuzz("harden", *flags, "--min_clean=0.6", code=2).err
  assert "is 0.6 but was 0.5" in error


def test_the_epochs_that_fit(monkeypatch, twins, sample):
  budget, train = kernels.Budget(0.1), sample.train[:1000]
  inputs = (twins[1], train, budget, repair.corpus(budget), training.Recipe())
  monkeypatch.setattr(_pace, "_seconds_a_visit", lambda *_: 0.01)
  assert repair.epochs_within(65, *inputs, check_size=0) == 6
  assert repair.epochs_within(9, *inputs, check_size=0) == 0
  # An epoch takes 10 s and a check 7.5, and there is one more check than epochs. Then
  # come two full scores, each as much dearer than a check as its suite is.
  quick, full = (
    sum(attack.passes for attack in suite.white_box)
    for suite in (evaluation.quick(), evaluation.adaptive())
  )
  seconds = 65 + 2 * 7.5 * full / quick
  assert repair.epochs_within(seconds, *inputs, check_size=100) == 3


@pytest.mark.slow
def test_minutes_become_epochs_that_repeat(twins, tmp_path, monkeypatch):
  models.save(twins[1], tmp_path / "m")
  flags = (*SMALL, f"--model={tmp_path}/m", "--optimizer=sgd", "--attack_size=20")
  first, again = tmp_path / "first", tmp_path / "again"
  error = twinfuzz("harden", *flags, f"--workdir={first}", "--harden_minutes=0", code=2)
  assert "Not even one epoch" in error.err
  monkeypatch.setattr(repair, "epochs_within", lambda *_: 2)
  twinfuzz("harden", *flags, f"--workdir={first}", "--harden_minutes=1")
  monkeypatch.setattr(repair, "epochs_within", lambda *_: 3)
  twinfuzz("harden", *flags, f"--workdir={first}", "--harden_minutes=1")
  twinfuzz("harden", f"--flagfile={first}/flags.cfg", f"--workdir={again}")
  found = results(first)
  assert found["config"]["harden_epochs"] == 2
  assert ["--harden_epochs=2" in each for each in found["commands"]] == [True]
  ours, theirs = (np.load(w / "models/hardened/weights.npz") for w in (first, again))
  assert all(np.array_equal(ours[name], theirs[name]) for name in ours)
  for change, words in (
    ("--harden_minutes=2", "--harden_epochs is 3 but was 2"),
    ("--optimizer=adam", "--optimizer is unset but was sgd"),
    ('--optimizer_args={"momentum": 0}', "but was sgd"),
    ('--optimizer_args={"momentun": 0}', "momentum"),
  ):
    assert words in twinfuzz("harden", f"--workdir={first}", change, code=2).err


def test_an_imports_rate_falls_with_a_short_schedule():
  images = data.from_arrays(np.zeros((2, 28, 28, 1), "f"), np.arange(2))
  model = models.wrap(lambda x: x.reshape(len(x), -1)[:, :2], images.image_shape)
  budget, recipe = kernels.Budget(0.1), training.Recipe(epochs=1)
  rates = [
    repair.with_defaults(recipe, repair.corpus(budget), model, 128 * steps, budget)
    for steps in (24, 160, 1000, 4000)
  ]
  assert [each.learning_rate for each in rates] == [3e-4, 2e-3, 4e-3, 2e-3]
