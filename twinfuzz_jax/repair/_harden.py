"""The closed loop: fuzzing the live model inside training."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from twinfuzz_jax import _errors, data, evaluation, models, threats, training
from twinfuzz_jax._runtime import _chunks, _progress, _resume
from twinfuzz_jax.repair import _checks, _corpus, _defaults, _harden_step, _hardeners
from twinfuzz_jax.repair._checks import Check, Gains


class Hardened(NamedTuple):
  """What `harden` returns.

  Attributes:
    checks: The first is of the starting weights.
    chosen: The check whose weights these are; None without validation.
    collapsed: Robustness was lost after it had been gained, or never came.
    gains: What training gained and lost, image by image; None without validation.
  """

  classifier: models.Classifier
  checks: list[Check]
  chosen: int | None
  collapsed: bool
  gains: Gains | None = None


class Progress(NamedTuple):
  """The whole state of hardening, as arrays."""

  training: training.State
  # The corpus, or None; with several parts, a list. Checkpoints know it by this name.
  offsets: _corpus.Entry
  best: models.Classifier
  checks: np.ndarray  # [checks, 4]; NaN where still to come.
  start: np.ndarray  # [1, 4]: the same, for the starting weights.


def initial_progress(
  classifier: models.Classifier,
  train: data.Split,
  threat: threats.Threat,
  hardener: _hardeners.Hardener,
  optimizer: training.Optimizer | None = None,
) -> Progress:
  corpora = [
    _corpus.empty(train, part.threat) if part.hardener.restart is None else None
    for part in _hardeners.parts(hardener, threat)
  ]
  corpus = corpora if len(corpora) > 1 else corpora[0]
  checks, start = (np.full((n, len(Check._fields)), np.nan) for n in (_checks.MOST, 1))
  state = training.initial_state(classifier, optimizer)
  return Progress(state, corpus, classifier, checks, start)


def _ramped(part: _hardeners.Part, numbers: np.ndarray, total: int) -> threats.Threat:
  """The threat at each of the steps with these numbers, stacked along a first axis."""
  hardener, threat = part
  ramp = hardener.ramp
  ramp = _defaults.default_ramp(total, threat) if ramp is None else ramp
  shares = np.minimum((numbers + 1) / max(ramp * total, 1), 1)
  widest = jax.device_get(threat).scaled(hardener.overshoot)

  def stack(*values: float) -> np.ndarray:
    stacked = np.stack(jax.device_get(values))
    return stacked.astype(np.float32) if stacked.dtype == np.float64 else stacked

  return jax.tree.map(stack, *map(widest.scaled, shares))


def _check(
  model: models.Classifier,
  checked: data.Split,
  parts: list[_hardeners.Part],
  recipe: training.Recipe,
  when: tuple[int, float],
  began: float,
) -> Check:
  """Scores and logs a checkpoint. `when` is its steps and its epochs."""
  steps, epochs = when
  right = _checks.right(model, checked, parts, recipe, _checks.quick_suite)
  check = Check(epochs, time.perf_counter() - began, *(float(r.mean()) for r in right))
  _progress.record(steps, clean=check.clean, white_box=check.white_box)
  line = "  after %.1f epochs: %.1f%% clean, at most %.1f%% white-box on validation"
  _progress.log.info(line, epochs, 100 * check.clean, 100 * check.white_box)
  return check


def states(
  progress: Progress,
  train: data.Split,
  checked: data.Split,
  threat: threats.Threat,
  hardener: _hardeners.Hardener,
  recipe: training.Recipe,
  min_clean: float = 0,
) -> Iterator[Progress]:
  """Hardens on from `progress`, yielding the whole state every few steps."""
  first, corpus, best, checks, start = progress
  schedule = training.Schedule(best, len(train), recipe)
  devices = training.mesh(best, schedule.batch_size, schedule.chunk_size)
  parts = _hardeners.parts(hardener, threat)
  corpora = corpus if len(parts) > 1 else [corpus]
  began = time.perf_counter() - np.nanmax([*start[:, 1], *checks[:, 1], 0])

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
      optimizer=recipe.optimizer,
    )
    _corpus.write_back(corpora, call, entries)
    return state, report

  names = ("hardening", "the hardening recipe's `learning_rate=`")
  for state in training.run_schedule(step, first, [train], schedule, *names):
    due = min(recipe.epochs, _checks.MOST) * state.done // schedule.total - 1
    if not len(checked):
      best = state.classifier
    elif due >= 0 and np.isnan(checks[due, 0]):
      live = jax.device_get(state.classifier)
      when = (state.done, state.done / schedule.per_epoch)
      checks[due] = _check(live, checked, parts, recipe, when, began)
      so_far, chance = _checks.completed(checks), _checks.chance_on(checked)
      if (
        _checks.chosen(so_far, chance, min_clean, _checks.tie_on(checked))
        == len(so_far) - 1
      ):
        best = live
    yield Progress(state, corpus, best, checks, start)


def _result(
  classifier: models.Classifier,
  progress: Progress,
  checked: data.Split,
  parts: list[_hardeners.Part],
  recipe: training.Recipe,
  min_clean: float,
) -> Hardened:
  best = training.on_default_device(progress.best)
  if not (checks := _checks.completed(progress.checks)):
    return Hardened(best, [], None, False)
  (start,), chance = _checks.completed(progress.start), _checks.chance_on(checked)
  tie = _checks.tie_on(checked)
  chosen = _checks.chosen(checks, chance, min_clean, tie)
  collapsed = _checks.collapsed(checks, chance)
  _progress.log.info("  scoring the best checkpoint and the start in full")
  before, after = (
    _checks.right(model, checked, parts, recipe, evaluation.default_suite)
    for model in (classifier, best)
  )
  gains = Gains(checks[chosen].epochs, *map(evaluation.Change.of, before, after))
  start = start._replace(white_box=float(before[1].mean()))
  checks[chosen] = checks[chosen]._replace(white_box=float(after[1].mean()))
  if _checks.start_wins(start, checks[chosen], chance, min_clean, tie):
    return Hardened(classifier, [start, *checks], 0, collapsed, gains)
  return Hardened(best, [start, *checks], chosen + 1, collapsed, gains)


def harden(
  classifier: models.Classifier,
  train: data.Split,
  validation: data.Split,
  budget: threats.Threat,
  hardener: _hardeners.Hardener | None = None,
  recipe: training.Recipe | None = None,
  *,
  attack_size: int | None = None,
  min_clean: float = 0.0,
) -> Hardened:
  """Trains a model on mutants that are made against its current weights.

  It returns the most robust checkpoint, which may be the starting weights.

  Args:
    classifier: The model to start from.
    train: Its labelled training data.
    validation: Images that it is not trained on, which choose the checkpoint.
    budget: The ball, or any other threat, that it should withstand. For several, give
      `threats.any_of`; each step then has a mutant for each ball and one for the rest.
    hardener: By default `corpus(budget)`; under several built-in threats, `augment`.
    recipe: By default 35 epochs in batches of 128, at the hardener's rate. Under
      built-in threats a costly model gets fewer. An imported one gets a gentle rate.
    attack_size: How many of those images each check attacks; by default 1,000, or 200
      for a costly model.
    min_clean: A checkpoint below this clean accuracy is chosen only if all are.

  Example:
    >>> dry_run = training.Recipe(epochs=0)
    >>> repair.harden(model, split[:24], split[24:], budget, recipe=dry_run).checks
    []
  """
  _errors.check_number("min_clean", min_clean, 0, 1)
  threats.check(budget, train.image_shape)
  default = _hardeners.default_hardener(budget)
  hardener = hardener or _hardeners.named_hardener(default, {}, budget)
  _hardeners.check_threat(hardener, budget, classifier)
  recipe = recipe or training.Recipe(
    epochs=_defaults.default_epochs(budget, classifier, len(train))
  )
  recipe = _defaults.with_defaults(recipe, hardener, classifier, len(train), budget)

  checked = validation.first(attack_size or _checks.default_check_size(classifier))
  training.check_trainable(classifier, train, checked)

  def inputs() -> list[object]:
    others = training.checkpoint_inputs([train, checked], recipe)
    return [budget, threats.name_of(budget), *others, min_clean or None]

  parts = _hardeners.parts(hardener, budget)
  with _resume.loop("hardening", classifier, inputs=inputs) as slot:
    progress = slot.restore(
      initial_progress(classifier, train, budget, hardener, recipe.optimizer)
    )
    if len(checked) and recipe.epochs and np.isnan(progress.start).all():
      now = time.perf_counter()
      progress.start[0] = _check(classifier, checked, parts, recipe, (0, 0.0), now)
    remaining = states(progress, train, checked, budget, hardener, recipe, min_clean)
    for progress in remaining:
      milestone = training.ends_epoch(progress.training, len(train), recipe)
      slot.offer(progress, milestone=milestone)
    return _result(classifier, progress, checked, parts, recipe, min_clean)
