"""The closed loop: fuzzing the live model inside training."""

import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from twinfuzz_jax import _files, data, evaluation, kernels, models, training
from twinfuzz_jax._runtime import _progress, _resume
from twinfuzz_jax.repair import _harden_step, _hardeners

EPOCHS, BATCH_SIZE = 35, 128
_CHECKS = 8  # At most; and one an epoch, since each costs a costly model minutes.
_TIE = 0.02  # Validation is a small sample, so a later checkpoint wins this near a tie.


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
  offsets: np.ndarray | None  # The corpus: a mutant per image, in units of eps.
  best: models.Classifier
  checks: np.ndarray  # [checks, 4]; NaN where still to come.


def with_defaults(
  recipe: training.Recipe,
  hardener: _hardeners.Hardener,
  classifier: models.Classifier,
  images: int,
) -> training.Recipe:
  """Fills in the batch size and the rate. An import has more to lose: a quarter."""
  size, rate = recipe.batch_size or BATCH_SIZE, recipe.learning_rate
  if rate is None:
    rate = hardener.learning_rate / math.sqrt(
      max(recipe.epochs * images / size / 1000, 1)
    )
    rate = float(f"{rate if classifier.source_format == 'builtin' else rate / 4:.2g}")
  return dataclasses.replace(recipe, learning_rate=rate, batch_size=size)


def _sample(validation: data.Split, classifier: models.Classifier) -> data.Split:
  return validation.first(evaluation.default_attack_size(classifier, None))


def _chance(validation: data.Split) -> float:
  return np.bincount(validation.require_labels()).max() / len(validation)


def _chosen(checks: list[Check], chance: float) -> int:
  """A model that guesses is robust too, so it comes last."""
  merit = np.array([c.white_box + (c.clean > chance + _TIE) for c in checks])
  return int(np.flatnonzero(merit >= merit.max() - _TIE)[-1])


def collapsed(checks: list[Check], chance: float) -> bool:
  """Whether white-box accuracy halved from its peak, or the model ended up guessing."""
  scores = np.array([c.white_box * (c.clean > chance + _TIE) for c in checks])
  peaks = np.maximum.accumulate(scores)
  fell = (scores < peaks / 2) & (peaks - scores > 0.1)
  return bool(fell.any() or checks[-1].clean <= chance + _TIE)


def _made(checks: np.ndarray) -> list[Check]:
  return [Check(*row) for row in checks.tolist() if not np.isnan(row[0])]


def start(
  classifier: models.Classifier, train: data.Split, hardener: _hardeners.Hardener
) -> Progress:
  offsets = None
  if hardener.restart is None:
    offsets = _files.scratch((len(train), *train.image_shape), np.float16)
  checks = np.full((_CHECKS, len(Check._fields)), np.nan)
  return Progress(training.start(classifier), offsets, classifier, checks)


def states(
  progress: Progress,
  train: data.Split,
  validation: data.Split,
  budget: kernels.Budget,
  hardener: _hardeners.Hardener,
  recipe: training.Recipe,
) -> Iterator[Progress]:
  """Hardens on from `progress`, yielding the whole state every few steps."""
  state, offsets, best, checks = progress
  training.check_trainable(best, train, validation)
  schedule = training.Schedule(best, len(train), recipe)
  chunk_size = recipe.chunk_size or best.chunk_size
  sample = _sample(validation, best)
  began = time.perf_counter() - np.nanmax(checks[:, 1], initial=0)

  def advance(state: training.State, call: training.Call) -> tuple[training.State, Any]:
    grown = np.minimum((call.numbers + 1) / max(hardener.ramp * schedule.total, 1), 1)
    eps = (hardener.overshoot * budget.eps * grown).astype(np.float32)
    state, loss, moved = _harden_step.steps(
      state,
      call,
      *training.gather([train], call.rows),
      None if offsets is None else offsets[call.rows],
      kernels.Budget(eps, budget.norm),
      hardener=hardener,
      augment=tuple(recipe.augment),
      chunk_size=chunk_size,
    )
    if offsets is not None:
      real = call.weights[: call.taken] > 0
      offsets[call.rows[: call.taken][real]] = np.asarray(moved)[: call.taken][real]
    return state, loss

  names = ("hardening", "harden_learning_rate")
  for state in training.follow(schedule, progress.training, advance, *names):
    slot, live = (
      min(recipe.epochs, _CHECKS) * state.done // schedule.total - 1,
      state.classifier,
    )
    if not len(sample):
      best = live
    elif slot >= 0 and np.isnan(checks[slot, 0]):
      scores = evaluation.evaluate(
        live, sample, budget, seed=recipe.seed, chunk_size=recipe.chunk_size
      )
      when = (state.done / schedule.per_epoch, time.perf_counter() - began)
      checks[slot] = (*when, scores.clean.value, scores.white_box.value)
      if _chosen(made := _made(checks), _chance(sample)) == len(made) - 1:
        best = live
      _progress.record(state.done, clean=checks[slot, 2], white_box=checks[slot, 3])
      line = "  after %.1f epochs: %.1f%% clean, %.1f%% white-box on validation"
      _progress.log.info(line, when[0], *(100 * checks[slot, 2:]))
    yield Progress(state, offsets, best, checks)


def finish(progress: Progress, validation: data.Split) -> Hardened:
  best = training.on_device(progress.best)
  if not (checks := _made(progress.checks)):
    return Hardened(best, [], None, False)
  chance = _chance(_sample(validation, best))
  return Hardened(best, checks, _chosen(checks, chance), collapsed(checks, chance))


def harden(
  classifier: models.Classifier,
  train: data.Split,
  validation: data.Split,
  budget: kernels.Budget,
  hardener: _hardeners.Hardener | None = None,
  recipe: training.Recipe | None = None,
) -> Hardened:
  """Trains a model on mutants that are made against its current weights.

  Args:
    classifier: The model to start from.
    train: Its labelled training data.
    validation: Images that it is not trained on, which choose the checkpoint.
    budget: The ball that it should withstand.
    hardener: By default `corpus(budget)`.
    recipe: By default 35 epochs in batches of 128, at the hardener's rate.
  """
  hardener = hardener or _hardeners.corpus(budget)
  recipe = recipe or training.Recipe(epochs=EPOCHS)
  recipe = with_defaults(recipe, hardener, classifier, len(train))

  def inputs() -> list[Any]:
    return [budget, budget.norm, *training.inputs_of([train, validation], recipe)]

  with _resume.loop("hardening", classifier, inputs=inputs) as slot:
    progress = slot.restore(start(classifier, train, hardener))
    for progress in states(progress, train, validation, budget, hardener, recipe):  # noqa: B020
      milestone = training.ends_epoch(progress.training, len(train), recipe)
      slot.offer(progress, milestone=milestone)
  return finish(progress, validation)
