"""Runs one command: inherit settings, plan, check, run the stages, report."""

import contextlib
import datetime
import itertools
import os
import pathlib
from typing import NamedTuple

import numpy as np

from twinfuzz_jax import (
  _errors,
  _files,
  _machine,
  fuzzing,
  report,
  store,
  threats,
)
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax._runtime._progress import log
from twinfuzz_jax.pipeline import (
  _estimate,
  _first_release,
  _inherit,
  _plan,
  _request,
  _results,
  engine,
  gate,
  stages,
)
from twinfuzz_jax.pipeline.engine import GIVEN, Job
from twinfuzz_jax.pipeline.inputs import NEAR_CHANCE_SIZE, Methods
from twinfuzz_jax.pipeline.settings import (
  SCORING,
  Given,
  Settings,
  as_arguments,
  flagfile_text,
)

_EXIT_CODES = {"passed": 0, "failed": _errors.GATE_FAILED, "undecided": _errors.MISTAKE}


class Outcome(NamedTuple):
  summary: str
  code: int  # To exit with.


class Planned(NamedTuple):
  """A command that has been checked, and has written nothing yet."""

  job: Job
  flags: _inherit.ResolvedFlags
  evaluations: list[store.Evaluation]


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


def _plan_step(request: _request.Request, step: gate.Step) -> Planned:
  command, given, inputs = request.command, step.given, request.inputs
  workdir, source = _request.directories(request.folder, given)
  flags = _inherit.resolve(command, given, workdir, source)
  settings, extra = Settings(flags.effective), None
  if path := flags.extra_model.get("model"):
    extra = stages.Scored(GIVEN, inputs.outsider, path)
  if flags.passed_on != workdir.flags:  # Those stages will start again.
    workdir.begun.clear()
  recorded = {} if command in SCORING else engine.recorded_defaults(workdir)
  job = Job(command, settings, inputs, workdir, source, recorded)
  if command not in SCORING and (earlier := _first_release.unfinished_defaults(job)):
    recorded = {**earlier, **recorded}
    job = Job(command, settings, inputs, workdir, source, recorded)
  hardens = command == "harden" or (command == "run" and settings.harden)
  if hardens and settings.harden_minutes is not None:
    # From here on, it is as if the user had typed the epochs too.
    epochs = flags.effective.get("harden_epochs") or _estimate.hardening_epochs(job)
    length = {"harden_minutes": settings.harden_minutes, "harden_epochs": epochs}
    flags = _inherit.resolve(command, given | length, workdir, source)
    job = Job(command, Settings(flags.effective), inputs, workdir, source, recorded)
  if flags.other_ball:
    job.directory_ball = Methods(Settings(flags.passed_on), inputs, recorded).budget
  job.paired = step.paired
  evaluations = _plan.plan(job, flags.binding, extra)
  engine.check_can_run(job)
  return Planned(job, flags, evaluations)


def plan(command: str, given: Given, folder: pathlib.Path) -> Planned:
  """Checks a command. Of several evaluations it plans the last."""
  request = _request.prepare(command, given, folder)
  return _plan_step(request, request.steps[-1])


def _describe(job: Job) -> None:
  inputs, names = job.inputs, job.inputs.class_names
  log.info("Work directory: %s", job.workdir.path)
  if inputs.cases_only:
    return
  (train, validation, test), shape = (
    _results.sizes(job),
    inputs.dataset.train.image_shape,
  )
  rest = f" to train on, {validation} set aside for validation, {test}" if train else ""
  counts = f"{train} images{rest}" if train else f"{test} images"
  log.info("Data: %s to test on, each %s", counts, "x".join(map(str, shape)))
  log.info(
    "Classes, in order: %s%s", ", ".join(names[:12]), ", ..." * (len(names) > 12)
  )
  if job.command == "evaluate" and job.methods.is_clean_only:
    return
  limits = {
    name: (threats.limit_of(threat, shape), threats.unit_of(threat))
    for name, threat in job.methods.threats_by_name.items()
  }
  title = "Threats" if job.settings.threats else "Budget"
  log.info(
    "%s: %s", title, ", ".join(report.describe_threat(n, *v) for n, v in limits.items())
  )


def _warn_if_near_chance(planned: Planned) -> None:
  """A trained model that guesses has most likely been given the wrong input."""
  job, limit = planned.job, ""
  is_sized = planned.evaluations and job.command != "scan"
  if is_sized and not job.settings.attack_size and job.methods.attack_size:
    limit = f" Without --attack_size, at most {NEAR_CHANCE_SIZE} images are attacked."
  for flag, accuracy in job.inputs.near_chance.items():
    job.inputs.warnings.append(
      f"{flag} gets {accuracy.correct} of {accuracy.size} clean images right, which is "
      "near chance. Check its preprocessing (--mean, --std, --channel_order, "
      f"--image_size, --resize) and the order of its classes (--class_names).{limit}"
    )


def _begin(planned: Planned, is_gate: bool) -> None:
  """Notes the command in its directory, and copies the stages that it reuses."""
  job, flags = planned.job, planned.flags
  workdir, typed = job.workdir, [job.command, *as_arguments(flags.typed)]
  workdir.flags = flags.passed_on
  if typed not in workdir.commands:
    workdir.commands.append(typed)
  workdir.split_rule = job.inputs.split_rule
  terms = {name: getattr(job.settings, name) for name in stages.TERMS}
  for about in planned.evaluations:
    about["flags"] = terms | flags.extra_model
    about |= {"on_trial": True} if is_gate else {}
  own, workdir.evaluations = workdir.evaluations, []
  workdir.note([*job.source.evaluations, *own, *planned.evaluations])
  workdir.claim([store.RESULTS, store.FLAGS, store.REPORT])
  config = _results.config(job, Settings(flags.flagfile))
  for name in {"hardener", "harden_epochs"} - flags.flagfile.keys():
    if config["threats"]:  # They may choose their own.
      del config[name]
  lines = as_arguments(config)
  _files.write_text(job.path(store.FLAGS), flagfile_text(lines))
  for name in job.finished:
    if name not in workdir.stages:
      workdir.copy_stage(job.source, name)


def _pictures(file: pathlib.Path) -> dict[str, np.ndarray] | None:
  with contextlib.suppress(_errors.InputError):  # The page can do without them.
    return _files.read_arrays(file)
  return None


def _report(job: Job, results: store.Results) -> None:
  latest = {about["model"]: about for about in job.workdir.evaluations}
  _files.write_json(job.path(store.RESULTS), results)
  finds, top = (_pictures(job.path(name)) for name in (stages.GALLERY, stages.TOP))
  shown = None
  if results["models"]:
    stage = latest[report.leading_model(results)]["stages"]["score"]
    shown = _pictures(job.path(stages.pictures_file(stage)))
  _files.write_text(job.path(store.REPORT), report.render(results, finds, top, shown))


def _announce(planned: Planned, given: Given) -> None:
  job, warnings = planned.job, planned.job.inputs.warnings
  _describe(job)
  _warn_if_near_chance(planned)
  if (
    job.command == "evaluate" and given.get("attack_args") and not job.settings.attacks
  ):
    warnings.append("A suite is fixed: --attack_args needs --attacks to apply.")
  for warning in warnings:
    log.warning(warning)


def _accept(
  request: _request.Request,
  workdir: store.Workdir,
  passed: list[store.Evaluation],
  before: list[store.Evaluation],
) -> None:
  """A model that has passed its gate may be the baseline of the next."""
  if not (request.baseline or all(about.get("on_trial") for about in before)):
    # Floors alone do not clear a model that may have failed against the baseline.
    doubted = {gate.identity(about) for about in before if about.get("on_trial")}
    passed = [about for about in passed if gate.identity(about) not in doubted]
  workdir.note([about | {"on_trial": False} for about in passed])
  workdir.save()


def _execute(
  command: str,
  given: Given,
  folder: pathlib.Path,
  candidates: dict[str, fuzzing.CandidateCache] | None,
) -> Outcome:
  logged: list[str] = []
  with _progress.noting_warnings(logged):  # Such as those of the readers.
    request = _request.prepare(command, given, folder)
    # Every mistake shows before any work.
    *_, planned = [_plan_step(request, step) for step in request.steps]
    if request.gate:
      request.gate.check(planned.job, planned.evaluations)
    # A damaged model may do better by some other preprocessing, and must still fail.
    if not (request.baseline and request.baseline.takes_plain_pixels):
      request.inputs.check_preprocessing(is_new=not planned.job.finished)
  request.inputs.warnings[:0] = logged
  made: list[store.Evaluation] = []
  verdict, before = "passed", list(planned.job.workdir.evaluations)
  for step in request.steps:
    if len(request.steps) > 1:  # Each builds on the directory as the last one left it.
      planned = _plan_step(request, step)
    job = planned.job
    job.candidates = candidates
    _announce(planned, step.given)
    with job.workdir.locked():  # Only now is anything written.
      _begin(planned, is_gate=bool(request.gate))
      _estimate.announce(job)
      for stage in job.planned.values():
        engine.run_stage(job, stage)
      results = _results.assemble(job)
      made += planned.evaluations
      if request.gate:
        request.gate.add(job, step, planned.evaluations, results)
      if request.gate and step is request.steps[-1]:
        verdict = request.gate.conclude(job, results)
        _accept(request, job.workdir, made if verdict == "passed" else [], before)
      _report(job, results)
    for warning in results["warnings"]:  # The console shows each only once.
      log.warning(warning)
  text = f"{report.summary(results)}\nReport: {folder / store.REPORT}"
  return Outcome(text, _EXIT_CODES[verdict])


def execute(
  command: str,
  given: Given,
  candidates: dict[str, fuzzing.CandidateCache] | None = None,
) -> Outcome:
  """Runs a command with the flags that the user gave. A sweep shares `candidates`."""
  engine.join_processes(given)
  path = pathlib.Path(given.get("workdir") or new_folder())
  try:
    with engine.stopping_on_signals(), engine.own_folder(path) as folder:
      return _execute(command, given, folder, candidates)
  except BaseException as error:
    stopped = isinstance(error, engine.Stopped) or _machine.explain(error)
    if stopped and os.path.exists(path / store.MANIFEST):
      error.add_note(
        f"The same command with --workdir={path} resumes from the last saved state."
      )
    raise
