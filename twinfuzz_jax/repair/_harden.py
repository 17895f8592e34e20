"""The closed loop: fuzzing the live model inside training."""

import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from twinfuzz_jax import data, evaluation, models, threats, training
from twinfuzz_jax._runtime import _chunks, _progress, _resume
from twinfuzz_jax.repair import _corpus, _harden_step, _hardeners

EPOCHS, BATCH_SIZE = 35, 128
_CHECKS = 8  # At most, and at most one an epoch: on a large model each takes minutes.
_CATALOGUE_WORK = 5e12  # The multiply-adds of one pass over every epoch's images.
_GENTLE_RATE = 1.5e-3
_SMALL_MODEL = 2e7  # Multiply-adds.
_TIE = 0.02  # Scores this close count as equal, since validation is a small sample.


class Check(NamedTuple):
  """A checkpoint's scores on the validation share.

  Attributes:
    seconds: Of hardening so far, with its compilation and checks.
  """

  epochs: float
  seconds: float
  clean: float
  white_box: float


class Hardened(NamedTuple):
  """What `harden` returns.

  Attributes:
    chosen: The check whose weights these are; None without validation.
    collapsed: Robustness was lost after it had been gained, or never came.
  """

  classifier: models.Classifier
  checks: list[Check]
  chosen: int | None
  collapsed: bool


class Progress(NamedTuple):
  """The whole state of hardening, as arrays."""

  training: training.State
  # The corpus, or None; with several parts, a list. Checkpoints know it by this name.
  offsets: _corpus.Entry
  best: models.Classifier
  checks: np.ndarray  # [checks, 4]; NaN where still to come.


def default_epochs(
  threat: threats.Threat, classifier: models.Classifier, images: int
) -> int:
  """35; under built-in threats, fewer where that would take more than some minutes."""
  if not threats.is_built_in(threat):
    return EPOCHS
  affordable = _CATALOGUE_WORK / max(images * classifier.multiply_adds, 1)
  return int(np.clip(round(affordable), 2, EPOCHS))


def _gentle_rate(classifier: models.Classifier, steps: float) -> float:
  """For a change that a trained model can learn without unlearning what it knows.

  Adam moves every weight by about the rate, so a large model needs a lower one. A short
  schedule has too few steps to mend what a high rate would damage.
  """
  weights = sum(np.size(each) for each in classifier.params.values())
  by_size = min(math.sqrt(1e5 / max(weights, 1)), 1)
  return _GENTLE_RATE * by_size * min(steps / 1000, 1) ** 0.5


def with_defaults(
  recipe: training.Recipe,
  hardener: _hardeners.Hardener,
  classifier: models.Classifier,
  images: int,
  threat: threats.Threat,
) -> training.Recipe:
  """Fills in the batch size and the rate."""
  size, rate = recipe.batch_size or BATCH_SIZE, recipe.learning_rate
  if rate is None:
    steps = recipe.epochs * images / size
    rate = hardener.learning_rate / math.sqrt(max(steps / 1000, 1))
    if classifier.source_format != "builtin" and threats.is_built_in(threat):
      rate = _gentle_rate(classifier, steps)
    elif classifier.source_format != "builtin":
      rate /= 4  # Pretrained weights are easy to damage.
    rate = float(f"{rate:.2g}")
  return dataclasses.replace(recipe, learning_rate=rate, batch_size=size)


def default_check_size(classifier: models.Classifier) -> int:
  """How many validation images each check attacks, on any device.

  With fewer than 200, chance would choose among the checkpoints.
  """
  return 1000 if classifier.multiply_adds <= _SMALL_MODEL else 200


def _chance(validation: data.Split) -> float:
  """The accuracy of always predicting the commonest class."""
  return np.bincount(validation.require_labels()).max() / len(validation)


def _chosen(checks: list[Check], chance: float) -> int:
  """The last of the most robust checks; one at chance accuracy only if all are."""
  merit = np.array([c.white_box + (c.clean > chance + _TIE) for c in checks])
  return int(np.flatnonzero(merit >= merit.max() - _TIE)[-1])


def collapsed(checks: list[Check], chance: float) -> bool:
  """Whether white-box accuracy halved from its peak, or the model ended up guessing."""
  scores = np.array([c.white_box * (c.clean > chance + _TIE) for c in checks])
  peaks = np.maximum.accumulate(scores)
  fell = (scores < peaks / 2) & (peaks - scores > 0.1)
  return bool(fell.any() or checks[-1].clean <= chance + _TIE)


def _completed(checks: np.ndarray) -> list[Check]:
  return [Check(*row) for row in checks.tolist() if not np.isnan(row[0])]


def initial_progress(
  classifier: models.Classifier,
  train: data.Split,
  threat: threats.Threat,
  hardener: _hardeners.Hardener,
) -> Progress:
  corpora = [
    _corpus.empty(train, part.threat) if part.hardener.restart is None else None
    for part in _hardeners.parts(hardener, threat)
  ]
  corpus = corpora if len(corpora) > 1 else corpora[0]
  checks = np.full((_CHECKS, len(Check._fields)), np.nan)
  return Progress(training.initial_state(classifier), corpus, classifier, checks)


def _ramped(part: _hardeners.Part, numbers: np.ndarray, total: int) -> threats.Threat:
  """The threat at each of the steps with these numbers, stacked along a first axis."""
  hardener, threat = part
  shares = np.minimum((numbers + 1) / max(hardener.ramp * total, 1), 1)
  widest = jax.device_get(threat).scaled(hardener.overshoot)

  def stack(*values: float) -> np.ndarray:
    stacked = np.stack(jax.device_get(values))
    return stacked.astype(np.float32) if stacked.dtype == np.float64 else stacked

  return jax.tree.map(stack, *map(widest.scaled, shares))


def _scores(
  model: models.Classifier,
  checked: data.Split,
  parts: list[_hardeners.Part],
  recipe: training.Recipe,
) -> tuple[float, float]:
  """Clean accuracy, and the share of images that withstand every part's threat."""
  keywords: dict[str, Any] = {"seed": recipe.seed, "chunk_size": recipe.chunk_size}
  found = [
    evaluation.evaluate(
      model, checked, part.threat, attack_size=len(checked), **keywords
    )
    for part in parts
  ]
  return found[0].clean.value, float(np.all([s.standing for s in found], 0).mean())


def states(
  progress: Progress,
  train: data.Split,
  checked: data.Split,
  threat: threats.Threat,
  hardener: _hardeners.Hardener,
  recipe: training.Recipe,
) -> Iterator[Progress]:
  """Hardens on from `progress`, yielding the whole state every few steps."""
  first, corpus, best, checks = progress
  training.check_trainable(best, train, checked)
  schedule = training.Schedule(best, len(train), recipe)
  devices = training.mesh(best, schedule.batch_size, schedule.chunk_size)
  parts = _hardeners.parts(hardener, threat)
  corpora = corpus if len(parts) > 1 else [corpus]
  began = time.perf_counter() - np.nanmax(checks[:, 1], initial=0)

  def step(
    state: training.State, batches: training.Batches
  ) -> tuple[training.State, training.Report]:
    call = batches.call
    ramped = [_ramped(part, call.numbers, schedule.total) for part in parts]
    state, report, entries = _harden_step.steps(
      state,
      batches._replace(call=_chunks.put(call, devices)),
      _chunks.put(jax.tree.map(lambda a: a[call.rows], corpora), devices, axis=1),
      *_chunks.put((ramped, call.numbers[0] < schedule.per_epoch), devices),
      hardeners=tuple(part.hardener for part in parts),
      augment=tuple(recipe.augment),
      chunk_size=schedule.chunk_size,
    )
    _corpus.write_back(corpora, call, entries)
    return state, report

  names = ("hardening", "the hardening recipe's `learning_rate=`")
  for state in training.run_schedule(step, first, [train], schedule, *names):
    due = min(recipe.epochs, _CHECKS) * state.done // schedule.total - 1
    if not len(checked):
      best = state.classifier
    elif due >= 0 and np.isnan(checks[due, 0]):
      live = jax.device_get(state.classifier)
      scores = _scores(live, checked, parts, recipe)
      epochs, seconds = state.done / schedule.per_epoch, time.perf_counter() - began
      check = Check(epochs, seconds, *scores)
      checks[due] = check
      if _chosen(so_far := _completed(checks), _chance(checked)) == len(so_far) - 1:
        best = live
      _progress.record(state.done, clean=check.clean, white_box=check.white_box)
      line = "  after %.1f epochs: %.1f%% clean, %.1f%% white-box on validation"
      _progress.log.info(line, epochs, 100 * check.clean, 100 * check.white_box)
    yield Progress(state, corpus, best, checks)


def _result(progress: Progress, checked: data.Split) -> Hardened:
  best = training.on_default_device(progress.best)
  if not (checks := _completed(progress.checks)):
    return Hardened(best, [], None, False)
  chance = _chance(checked)
  return Hardened(best, checks, _chosen(checks, chance), collapsed(checks, chance))


def harden(
  classifier: models.Classifier,
  train: data.Split,
  validation: data.Split,
  budget: threats.Threat,
  hardener: _hardeners.Hardener | None = None,
  recipe: training.Recipe | None = None,
  *,
  attack_size: int | None = None,
) -> Hardened:
  """Trains a model on mutants that are made against its current weights.

  Args:
    classifier: The model to start from.
    train: Its labelled training data.
    validation: Images that it is not trained on, which choose the checkpoint.
    budget: The ball, or any other threat, that it should withstand. For several, give
      `threats.any_of`; each step then has a mutant for each ball and one for the rest.
    hardener: By default `corpus(budget)`; under several built-in threats, `augment`.
    recipe: By default 35 epochs in batches of 128, at the hardener's rate. Under
      built-in threats a costly model gets fewer, and an imported one a gentle rate.
    attack_size: How many of those images each check attacks; by default 1,000, or 200
      for a costly model.

  Example:
    >>> dry_run = training.Recipe(epochs=0)
    >>> repair.harden(model, split[:24], split[24:], budget, recipe=dry_run).checks
    []
  """
  threats.check(budget, train.image_shape)
  default = _hardeners.default_hardener(budget)
  hardener = hardener or _hardeners.named_hardener(default, {}, budget)
  _hardeners.check_threat(hardener, budget, classifier)
  recipe = recipe or training.Recipe(
    epochs=default_epochs(budget, classifier, len(train))
  )
  recipe = with_defaults(recipe, hardener, classifier, len(train), budget)

  checked = validation.first(attack_size or default_check_size(classifier))

  def inputs() -> list[object]:
    others = training.checkpoint_inputs([train, checked], recipe)
    return [budget, threats.name_of(budget), *others]

  with _resume.loop("hardening", classifier, inputs=inputs) as slot:
    progress = slot.restore(initial_progress(classifier, train, budget, hardener))
    for progress in states(progress, train, checked, budget, hardener, recipe):  # noqa: B020
      milestone = training.ends_epoch(progress.training, len(train), recipe)
      slot.offer(progress, milestone=milestone)
  return _result(progress, checked)
