"""The stage that hardens a model."""

import functools
from typing import Any

from twinfuzz_jax import repair, store
from twinfuzz_jax.pipeline.engine import HARDENED, Job, Key
from twinfuzz_jax.pipeline.stages import _training

_FLAGS = (
  *("vulnerable", "eps", "norm", "threats", "augment", "optimizer"),
  *("hardener", "hardener_args", "harden_epochs", "harden_learning_rate"),
)
_EARLIER_RAMP = 0.1


def _earlier_key(job: Job) -> Key:
  finished = job.finished.get(HARDENED)
  return finished.key if finished else job.workdir.begun.get(HARDENED, {})


def _check_size(job: Job) -> int:
  """The directory's own once it has begun, so that scores may take another size."""
  default = repair.default_check_size(job.inputs.model)
  return _earlier_key(job).get("check_size") or job.settings.attack_size or default


def checked_images(job: Job) -> int:
  return min(_check_size(job), len(job.inputs.validation))


def _begun_by_first_release(job: Job) -> bool:
  """That release's key has no check size, and it ignored --min_clean."""
  key = _earlier_key(job)
  return "check_size" not in key if key else job.left_by_first_release(HARDENED)


def _as_stored(gains: dict[str, Any]) -> Any:
  return gains | {name: gains[name]._asdict() for name in ("clean", "white_box")}


def _harden(
  job: Job, start: str, check_size: int, clean_floor: float, ramp: float | None
) -> store.SavedModel:
  methods, split = job.methods, job.inputs.split
  made = repair.harden(
    job.model(start),
    split("train"),
    split("validation"),
    methods.threat,
    methods.hardener if ramp is None else repair.with_ramp(methods.hardener, ramp),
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
    "gains": made.gains and _as_stored(made.gains._asdict()),
    "chosen": made.chosen,
    "collapsed": made.collapsed,
    "vanished": vanished,
    "min_clean": clean_floor or None,
  }


def add_hardening(job: Job) -> None:
  start, recipe = _training.add_start(job), job.methods.hardening_recipe
  size, floor = _check_size(job), job.settings.min_clean
  is_old = _begun_by_first_release(job)
  if is_old and job.source.flags.get("min_clean") == floor:
    floor = None
  key = job.keys.of(*_FLAGS, train_batch_size=recipe.batch_size, start=start)
  key |= {} if is_old else {"check_size": size}  # Another key would lose checkpoints.
  key |= {"clean_floor": floor} if floor else {}
  # What an earlier release began goes on with its ramp, of which its key says nothing.
  is_earlier = is_old or (_earlier_key(job) and "ramp" not in _earlier_key(job))
  key |= {} if is_earlier else {"ramp": "by schedule"}
  run = functools.partial(
    _harden,
    start=start,
    check_size=size,
    clean_floor=floor or 0,
    ramp=_EARLIER_RAMP if is_earlier else None,
  )
  # --learning_rate acts only as the default of --harden_learning_rate.
  _training.add_model(job, HARDENED, key, run, [start], covered=["learning_rate"])
