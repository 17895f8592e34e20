"""Runs one command: inherit settings, plan, check, run the stages, report."""

import contextlib
import datetime
import itertools
import os
import pathlib
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from twinfuzz_jax import _errors, _files, _machine, report, store
from twinfuzz_jax._runtime import _progress, _resume
from twinfuzz_jax._runtime._progress import log
from twinfuzz_jax.pipeline import _gate, _plan, _results
from twinfuzz_jax.pipeline.engine import (
  _checkpoints,
  _curves,
  _fingerprints,
  _processes,
  _reuse,
)
from twinfuzz_jax.pipeline.engine._job import GIVEN, UNFINISHED, Job, Stage
from twinfuzz_jax.pipeline.inputs._inputs import Inputs
from twinfuzz_jax.pipeline.settings import _flagfile, _inherit, _settings
from twinfuzz_jax.pipeline.stages import _fuzzing, _ranking
from twinfuzz_jax.pipeline.stages._scoring import Scored


class Outcome(NamedTuple):
  summary: str
  code: int  # To exit with.


class Planned(NamedTuple):
  """A command that has been checked, and has written nothing yet."""

  job: Job
  flags: _inherit.Sorted
  evaluations: list[dict[str, Any]]
  visitor: Scored | None


def new_folder() -> pathlib.Path:
  stamp = datetime.datetime.now().strftime("%Y%m%d-%H%M%S")
  # The process id keeps apart runs that start in the same second.
  names = (f"{stamp}-{os.getpid() + i}" for i in itertools.count())
  return next(
    p for n in names if not (p := pathlib.Path("runs", n).absolute()).exists()
  )


def check_free(folder: pathlib.Path, mark: str, *names: str) -> None:
  """Refuses a folder with these files or results, unless its results have `mark`."""
  store.Workdir.open(folder)
  file, remedy = folder / store.RESULTS, "Choose another --workdir."
  if file.exists() and mark in _files.read_json(file, store.FORMAT_VERSION, remedy):
    return
  for name in (store.MANIFEST, store.RESULTS, *names):
    if (folder / name).exists():
      raise _errors.InputError(f"{folder / name} belongs to something else. {remedy}")


def _open(
  path: pathlib.Path, given: Mapping[str, Any]
) -> tuple[store.Workdir, store.Workdir]:
  """The directory to write, and the one to branch from; by default itself."""
  workdir = store.Workdir.open(path)
  if "from" not in given:
    return workdir, workdir
  source = store.Workdir.open(pathlib.Path(given["from"]))
  if not source.commands:
    raise _errors.InputError(
      f"--from={source.path} is not a work directory: it has no {store.MANIFEST}."
    )
  if source.path.resolve() == workdir.path.resolve():
    raise _errors.InputError("--from starts a new directory. Give another --workdir.")
  return workdir, source


def _run_stage(job: Job, stage: Stage) -> None:
  workdir, began = job.workdir, time.perf_counter()
  if stage.due and not stage.due():
    return
  if stage.name in workdir.stages:
    if stage.title:
      log.info("%s: already done", stage.title)
    return
  if other := job.settings.reuse and _reuse.maker(job, stage):
    workdir.copy_stage(other, stage.name)
    return
  if stage.title:
    log.info(stage.title)
  workdir.claim(stage.outputs)
  read = [workdir.stages[n].digests for n in stage.after if n in workdir.stages]
  # Saved state serves only the very stage that left it.
  mine = job.path(UNFINISHED) / _fingerprints.hashed(stage.name)["sha256"]
  job.unfinished = mine / _fingerprints.hashed([stage.key, read])["sha256"]
  curves = _curves.written_to(job.path(_curves.FOLDER) / stage.name)
  with (
    _resume.kept_by(_checkpoints.Keeper(job.unfinished)),
    curves if job.settings.tensorboard else contextlib.nullcontext(),
  ):
    result = stage.run()
  workdir.stages[stage.name] = store.Record(
    stage.key,
    [name for name in stage.after if name in workdir.stages],
    list(stage.outputs),
    workdir.digests(stage.outputs),
    result,
    time.perf_counter() - began,
    _results.versions(),
  )
  workdir.save()
  _files.remove(mine)


def _report(job: Job) -> dict[str, Any]:
  results = _results.assemble(job)
  _files.write_json(job.path(store.RESULTS), results)
  pictures: list[Any] = []
  for name in (_fuzzing.GALLERY, _ranking.TOP):
    pictures.append(None)
    with contextlib.suppress(_errors.InputError):  # The page can do without them.
      pictures[-1] = _files.read_arrays(job.path(name))
  _files.write_text(job.path(store.REPORT), report.render(results, *pictures))
  return results


def _describe(job: Job) -> None:
  inputs, names = job.inputs, job.inputs.class_names
  log.info("Work directory: %s", job.workdir.path)
  if inputs.cases_only:
    return
  sizes = _results.sizes(job)
  counts = "{train} images to train on, {validation} set aside for validation, {test}"
  log.info(
    "Data: %s to test on, each %s",
    (counts if sizes["train"] else "{test} images").format(**sizes),
    "x".join(map(str, inputs.dataset.train.image_shape)),
  )
  log.info(
    "Classes, in order: %s%s", ", ".join(names[:12]), ", ..." * (len(names) > 12)
  )
  log.info(
    "Budget: %s", report.describe_budget(inputs.budget.norm, float(inputs.budget.eps))
  )


def _make_plan(
  job: Job,
  command: str,
  source: store.Workdir,
  binding: set[str],
  visitor: Scored | None,
) -> list[dict[str, Any]]:
  """Plans and checks the stages; returns the evaluations among them."""
  workdir = job.workdir
  if source is not workdir:
    intact = {n: record for n, record in source.stages.items() if not source.altered(n)}
    job.finished = intact | workdir.stages
  _plan.keep_matching(job, source, binding)
  # The plan depends on what is reused, and what may be reused on the plan.
  while True:
    if command == "evaluate" and not visitor:
      _plan.check_models_kept(job, source)
    job.planned.clear()
    evaluations = _plan.plan(job, command, visitor)
    if not _plan.keep_matching(job, source, binding):
      break
  _plan.check(job, binding, trains=command != "evaluate" or bool(visitor))
  return evaluations


def _begin(
  job: Job,
  command: str,
  flags: _inherit.Sorted,
  source: store.Workdir,
  evaluations: list[dict[str, Any]],
) -> None:
  """Notes the command in its directory, and copies the stages that it reuses."""
  workdir, typed = job.workdir, [command, *_settings.as_arguments(flags.typed)]
  workdir.flags = flags.kept
  if typed not in workdir.commands:
    workdir.commands.append(typed)
  every = [*source.evaluations, *workdir.evaluations, *evaluations]
  workdir.evaluations = [e for i, e in enumerate(every) if e not in every[i + 1 :]]
  workdir.claim([store.RESULTS, store.FLAGS, store.REPORT])
  lines = _settings.as_arguments(
    _results.config(job, _settings.Settings(flags.repeating))
  )
  _files.write_text(job.path(store.FLAGS), _flagfile.text_of(lines))
  for name in job.finished:
    if name not in workdir.stages:
      workdir.copy_stage(source, name)


def plan(command: str, given: Mapping[str, Any], folder: pathlib.Path) -> Planned:
  workdir, source = _open(folder, given)
  flags = _inherit.sort(command, given, workdir, source)
  inputs = Inputs(
    _settings.Settings(flags.effective), flags.cases_only, workdir.first_release
  )
  visitor = None
  if path := flags.visitor.get("model"):
    opened = inputs.open_model(path, _settings.Settings(flags.visitor))
    visitor = Scored(GIVEN, inputs.fit(inputs.in_own_order(opened)), path)
  job = Job(inputs, workdir, source, command)
  evaluations = _make_plan(job, command, source, flags.binding, visitor)
  if job.settings.tensorboard:
    _curves.library()
  if job.settings.reuse and os.path.isfile(job.settings.reuse):
    raise _errors.InputError(f"--reuse={job.settings.reuse} is not a folder.")
  return Planned(job, flags, evaluations, visitor)


def _execute(command: str, given: Mapping[str, Any], folder: pathlib.Path) -> Outcome:
  logged: list[str] = []
  with _progress.noting_warnings(logged):  # Such as those of the readers.
    job, flags, evaluations, visitor = plan(command, given, folder)
  inputs, workdir, source = job.inputs, job.workdir, job.source
  gates, gated = _gate.floors(job.settings) if command == "evaluate" else {}, None
  if gates:
    named = "model" in given and not inputs.trains_twins
    gated = _gate.choose(
      gates, evaluations, job.subject if named else None, inputs.labelled
    )
  _results.versions()  # Loads the CPU kernel, which may object.
  _describe(job)
  _plan.warn_if_near_chance(job, visitor)
  if command == "evaluate" and given.get("attack_args") and not job.settings.attacks:
    inputs.warnings.append("A suite is fixed: --attack_args needs --attacks to apply.")
  for warning in dict.fromkeys(inputs.warnings):
    log.warning(warning)
  inputs.warnings[:0] = logged

  with workdir.locked():  # Only now is anything written.
    _begin(job, command, flags, source, evaluations)
    for stage in job.planned.values():
      _run_stage(job, stage)
    results = _report(job)
  for warning in results["warnings"]:
    if warning not in inputs.warnings:
      log.warning(warning)
  lines, passed = _gate.judge(gates, results["models"][gated]) if gated else ([], True)
  summary = [report.summary(results), *lines, f"Report: {job.path(store.REPORT)}"]
  return Outcome("\n".join(summary), 0 if passed else _errors.GATE_FAILED)


def execute(command: str, given: Mapping[str, Any]) -> Outcome:
  """Runs a command with the flags that the user gave."""
  _processes.join(given)
  path = pathlib.Path(given.get("workdir") or new_folder())
  try:
    with (
      _checkpoints.on_signal(_checkpoints.stop_now),
      _processes.own_folder(path) as folder,
    ):
      return _execute(command, given, folder)
  except BaseException as error:
    stopped = isinstance(error, _checkpoints.Stopped) or _machine.explain(error)
    if stopped and os.path.exists(path / store.MANIFEST):
      error.add_note(
        f"The same command with --workdir={path} resumes from the last saved state."
      )
    raise
