"""The stage that hardens a model."""

import functools

from twinfuzz_jax import repair, store
from twinfuzz_jax.pipeline.engine import HARDENED, Job
from twinfuzz_jax.pipeline.stages import _training

_FLAGS = (
  *("vulnerable", "eps", "norm", "threats", "augment"),
  *("hardener", "hardener_args", "harden_epochs", "harden_learning_rate"),
)


def _check_size(job: Job) -> int:
  """The directory's own once it has begun, so that scores may take another size."""
  finished = job.finished.get(HARDENED)
  key = finished.key if finished else job.workdir.begun.get(HARDENED, {})
  default = repair.default_check_size(job.inputs.model)
  return key.get("check_size") or job.settings.attack_size or default


def _harden(job: Job, start: str, check_size: int) -> store.SavedModel:
  methods, split = job.methods, job.inputs.split
  made = repair.harden(
    job.model(start),
    split("train"),
    split("validation"),
    methods.threat,
    methods.hardener,
    methods.hardening_recipe,
    attack_size=check_size,
  )
  job.save(HARDENED, made.classifier)
  return {
    "trained": True,
    "start": start,
    "hardener": methods.hardener_name,
    "threat": methods.threat_name,
    "checks": [check._asdict() for check in made.checks],  # type: ignore[misc]
    "chosen": made.chosen,
    "collapsed": made.collapsed,
  }


def add_hardening(job: Job) -> None:
  start, recipe = _training.add_start(job), job.methods.hardening_recipe
  own = {"start": start, "check_size": _check_size(job)}
  key = job.keys.of(*_FLAGS, train_batch_size=recipe.batch_size, **own)
  run = functools.partial(_harden, **own)  # type: ignore[arg-type]
  # --learning_rate acts only as the default of --harden_learning_rate.
  _training.add_model(job, HARDENED, key, run, [start], covered=["learning_rate"])
