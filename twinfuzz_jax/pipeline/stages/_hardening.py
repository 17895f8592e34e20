"""The stage that hardens a model."""

import functools

from twinfuzz_jax import repair, store
from twinfuzz_jax.pipeline.engine import HARDENED, Job, Key, hashed
from twinfuzz_jax.pipeline.stages import _training

_FLAGS = (
  *("vulnerable", "eps", "norm", "threats", "augment", "optimizer"),
  *("hardener", "hardener_args", "harden_epochs", "harden_learning_rate"),
)


def _earlier_key(job: Job) -> Key:
  finished = job.finished.get(HARDENED)
  return finished.key if finished else job.workdir.begun.get(HARDENED, {})


def _check_size(job: Job) -> int:
  """The directory's own once it has begun, so that scores may take another size."""
  default = repair.default_check_size(job.inputs.model)
  return _earlier_key(job).get("check_size") or job.settings.attack_size or default


def checked_images(job: Job) -> int:
  return min(_check_size(job), len(job.inputs.validation))


def _clean_floor(job: Job) -> float | None:
  """--min_clean, unless an earlier release began this stage and did not apply it."""
  floor, key = job.settings.min_clean, _earlier_key(job)
  # Release 0.1 left no key of an unfinished stage, only its folder.
  attempts = job.path(store.UNFINISHED) / hashed(HARDENED)["sha256"]
  has_begun = key or (job.workdir.first_release and attempts.exists())
  was_ignored = "clean_floor" not in key and job.source.flags.get("min_clean") == floor
  return None if has_begun and was_ignored else floor


def _harden(
  job: Job, start: str, check_size: int, clean_floor: float = 0.0
) -> store.SavedModel:
  methods, split = job.methods, job.inputs.split
  made = repair.harden(
    job.model(start),
    split("train"),
    split("validation"),
    methods.threat,
    methods.hardener,
    methods.hardening_recipe,
    attack_size=check_size,
    min_clean=clean_floor,
  )
  pair, chunk_size = (job.model(start), made.classifier), job.settings.chunk_size
  vanished = repair.vanished_classes(*pair, split("validation"), chunk_size)
  job.save(HARDENED, made.classifier)
  return {
    "trained": True,
    "start": start,
    "hardener": methods.hardener_name,
    "threat": methods.threat_name,
    "checks": [check._asdict() for check in made.checks],  # type: ignore[misc]
    "chosen": made.chosen,
    "collapsed": made.collapsed,
    "vanished": vanished,
    "min_clean": clean_floor or None,
  }


def add_hardening(job: Job) -> None:
  start, recipe = _training.add_start(job), job.methods.hardening_recipe
  own = {"start": start, "check_size": _check_size(job)}
  if floor := _clean_floor(job):
    own["clean_floor"] = floor
  key = job.keys.of(*_FLAGS, train_batch_size=recipe.batch_size, **own)
  run = functools.partial(_harden, **own)  # type: ignore[arg-type]
  # --learning_rate acts only as the default of --harden_learning_rate.
  _training.add_model(job, HARDENED, key, run, [start], covered=["learning_rate"])
