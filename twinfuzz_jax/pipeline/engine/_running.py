"""Runs one stage, unless it is done already or can be copied."""

import contextlib
import importlib.metadata
import os
import platform
import time

import jax

import twinfuzz_jax
from twinfuzz_jax import _errors, _files, _sources, kernels, store
from twinfuzz_jax._runtime import _resume
from twinfuzz_jax._runtime._progress import log
from twinfuzz_jax.pipeline.engine import _checkpoints, _curves, _reuse
from twinfuzz_jax.pipeline.engine._fingerprints import hashed
from twinfuzz_jax.pipeline.engine._job import Job, Stage

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "dm-pix", "numpy")


def versions() -> store.Versions:
  return {
    "twinfuzz_jax": twinfuzz_jax.__version__,
    "source": _sources.of_this_package(),
    "python": platform.python_version(),
    **{name: importlib.metadata.version(name) for name in _LIBRARIES},
    "backend": jax.default_backend(),
    "devices": jax.device_count(),
    "processes": jax.process_count(),
    "kernel": kernels.kernel_path(),
  }


def check_can_run(job: Job) -> None:
  """Finds, before anything is written, what would stop every stage."""
  versions()  # Loads the CPU kernel, which may object.
  if job.settings.tensorboard:
    _curves.library()
  if job.settings.reuse and os.path.isfile(job.settings.reuse):
    raise _errors.InputError(f"--reuse={job.settings.reuse} is not a folder.")


def run_stage(job: Job, stage: Stage) -> None:
  workdir, began = job.workdir, time.perf_counter()
  if stage.due and not stage.due():
    return
  if stage.name in workdir.stages:
    if stage.title:
      log.info("%s: already done", stage.title)
    return
  if job.settings.reuse and (other := _reuse.maker(job.settings.reuse, workdir, stage)):
    workdir.copy_stage(other, stage.name)
    return
  if stage.title:
    log.info(stage.title)
  workdir.begun[stage.name] = stage.key
  workdir.claim(stage.outputs)
  after = [name for name in stage.after if name in workdir.stages]
  # A checkpoint serves only the same stage, with the same key and the same inputs.
  identity = hashed([stage.key, [workdir.stages[name].digests for name in after]])
  attempts = job.attempts(stage.name)
  view = job.as_seen_by(stage, attempts / identity["sha256"])
  curves = _curves.written_to(job.path(_curves.FOLDER) / stage.name)
  with (
    _resume.kept_by(_checkpoints.Checkpointer(view.unfinished)),
    curves if job.settings.tensorboard else contextlib.nullcontext(),
  ):
    result = stage.run(view)
  del workdir.begun[stage.name]
  workdir.stages[stage.name] = store.Record(
    key=stage.key,
    after=after,
    outputs=list(stage.outputs),
    digests=workdir.digests(stage.outputs),
    result=dict(result),
    seconds=time.perf_counter() - began,
    versions=versions(),
  )
  workdir.save()
  _files.remove(attempts)
