"""The stage that hardens a model."""

import functools

from twinfuzz_jax import repair, store
from twinfuzz_jax.pipeline.engine import HARDENED, Job
from twinfuzz_jax.pipeline.stages import _training

_FLAGS = (
  *("vulnerable", "eps", "norm", "threats", "augment"),
  *("hardener", "hardener_args", "harden_epochs", "harden_learning_rate"),
)


def _harden(job: Job, start: str) -> store.SavedModel:
  methods, split = job.methods, job.inputs.split
  made = repair.harden(
    job.model(start),
    split("train"),
    split("validation"),
    methods.threat,
    methods.hardener,
    methods.hardening_recipe,
  )
  job.save(HARDENED, made.classifier)
  return {
    "trained": True,
    "start": start,
    "hardener": job.settings.hardener,
    "threat": methods.threat_name,
    "checks": [check._asdict() for check in made.checks],  # type: ignore[misc]
    "chosen": made.chosen,
    "collapsed": made.collapsed,
  }


def add_hardening(job: Job) -> None:
  start, recipe = _training.add_start(job), job.methods.hardening_recipe
  key = job.keys.of(*_FLAGS, start=start, train_batch_size=recipe.batch_size)
  run = functools.partial(_harden, start=start)
  # --learning_rate acts only as the default of --harden_learning_rate.
  _training.add_model(job, HARDENED, key, run, [start], covered=["learning_rate"])
