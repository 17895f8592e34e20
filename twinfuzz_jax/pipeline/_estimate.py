"""How long a command will take, from the model's pace on this machine."""

import time

import jax
import numpy as np
from jax.experimental import multihost_utils

from twinfuzz_jax import _errors, evaluation, models, repair
from twinfuzz_jax._runtime._progress import log
from twinfuzz_jax.pipeline import stages
from twinfuzz_jax.pipeline.engine import (
  CONTROL,
  HARDENED,
  RESISTANT,
  RETRAINED,
  VULNERABLE,
  Job,
  Stage,
)

# Work is counted in gradients of one image, such as an attack takes at each step.
_FORWARD, _TRAINING = 0.4, 1.5
_EXAMPLE = 8  # Half are FGSM's, and PGD stops early on images that break.
_ATTACK_SHARE = 0.25  # A suite counts two passes a gradient, and stops early too.
_LONG = 3e11  # Multiply-adds in the forward passes: some 20 seconds on two cores.
_TIMED = 2e10  # The same, for the images that give the pace.
_MOST_TIMED = 8192


def _attack_passes(job: Job, kind: str) -> float:
  methods = job.methods
  if methods.is_clean_only:
    return 0
  suites = map(methods.suite, methods.threats_by_name.values())
  each = sum(attack.passes for suite in suites for attack in getattr(suite, kind))
  size = min(methods.attack_size, len(job.inputs.dataset.test))
  return size * each * _ATTACK_SHARE


def _passes(job: Job, stage: Stage) -> float | None:
  """None where the work depends on what is found."""
  s, methods = job.settings, job.methods
  images = len(job.inputs.stored_split("train"))
  with_examples = images * (1 + s.adversarial_fraction * job.has(stages.EXAMPLES))
  if stage.title.startswith("Copying"):
    return 0
  if stage.name in (VULNERABLE, RESISTANT):
    return s.epochs * _TRAINING * (with_examples if stage.name == RESISTANT else images)
  if stage.name in (RETRAINED, CONTROL):
    return s.retrain_epochs * _TRAINING * with_examples
  if stage.name == stages.EXAMPLES:
    return images * s.adversarial_fraction * _EXAMPLE
  if stage.name == HARDENED:
    epochs, threat = methods.hardening_recipe.epochs, methods.threat
    visits = epochs * images * repair.passes_a_visit(methods.hardener, threat)
    return visits + repair.passes_of_checks(threat, epochs, stages.checked_images(job))
  if stage.name.startswith("freeze/"):
    return _attack_passes(job, "transfer")
  if stage.name.startswith("score/"):
    return _attack_passes(job, "white_box") + len(job.inputs.dataset.test) * _FORWARD
  return None


def _seconds_a_pass(model: models.Classifier, chunk_size: int | None) -> float:
  """From classifying blank images, which compiles nothing that scores do not need."""
  count = int(np.clip(_TIMED / max(model.multiply_adds, 1), 16, _MOST_TIMED))
  images = np.zeros((count, *model.input_shape), np.float32)
  evaluation.predict(model, images[:16], chunk_size=chunk_size)
  began = time.perf_counter()
  evaluation.predict(model, images, chunk_size=chunk_size)
  return (time.perf_counter() - began) / count / _FORWARD


def duration(seconds: float) -> str:
  if seconds < 90:
    return f"{max(float(f'{seconds:.1g}'), 1):.0f} s"
  return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def announce(job: Job) -> None:
  """Before a long command, lists the stages that are left and the time of each."""
  if job.command in ("scan", "prioritize"):  # A scan is told its time.
    return
  left = [s for s in job.planned.values() if s.title and s.name not in job.finished]
  passes = [_passes(job, stage) for stage in left]
  known = sum(filter(None, passes))
  model = job.inputs.outsider or job.inputs.model
  if known * model.multiply_adds <= _LONG:
    return
  pace, limit = (
    _seconds_a_pass(model, job.settings.chunk_size),
    job.settings.max_seconds,
  )
  log.info("Stages to run, with rough times at this machine's pace:")
  for stage, count in zip(left, passes, strict=True):
    if stage.name == "fuzz" and limit:
      log.info("  %s: up to %s", stage.title, duration(limit))
    elif count is None:
      log.info("  %s: not estimated", stage.title)
    elif count:
      log.info("  %s: %s", stage.title, duration(count * pace))
  others = ", and the stages without an estimate" * (None in passes)
  log.info("  In all, about %s%s.", duration(known * pace), others)


def hardening_epochs(job: Job) -> int:
  """Those that fit in --harden_minutes."""
  methods, minutes = job.methods, job.settings.harden_minutes or 0
  log.info("Timing a few steps, to choose --harden_epochs")
  epochs = repair.epochs_within(
    60 * minutes,
    job.inputs.model,
    job.inputs.split("train"),
    methods.threat,
    methods.hardener,
    methods.hardening_recipe,
    stages.checked_images(job),
  )
  if jax.process_count() > 1:  # Each has its own pace, and all must train alike.
    epochs = int(multihost_utils.broadcast_one_to_all(epochs))
  if not epochs:
    raise _errors.InputError(
      f"Not even one epoch fits in --harden_minutes={minutes:g} on this machine. Allow "
      "more time, or lower --train_size."
    )
  log.info("  --harden_epochs=%d fits in %g min", epochs, minutes)
  return epochs
