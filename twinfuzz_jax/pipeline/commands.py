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
  _baseline,
  _estimate,
  _first_release,
  _gate,
  _inherit,
  _plan,
  _results,
  engine,
  stages,
)
from twinfuzz_jax.pipeline.engine import GIVEN, Job
from twinfuzz_jax.pipeline.inputs import NEAR_CHANCE_SIZE, Inputs, Methods
from twinfuzz_jax.pipeline.settings import (
  SCORING,
  Given,
  Settings,
  as_arguments,
  flagfile_text,
)


class Outcome(NamedTuple):
  summary: str
  code: int  # To exit with.


class Planned(NamedTuple):
  """A command that has been checked, and has written nothing yet."""

  job: Job
  flags: _inherit.ResolvedFlags
  evaluations: list[store.Evaluation]
  baseline: _baseline.Baseline | None


class _Finished(NamedTuple):
  results: store.Results
  gate_lines: list[str]
  passed: bool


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


def _open(path: pathlib.Path, given: Given) -> tuple[store.Workdir, store.Workdir]:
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


def _at_each_eps(command: str, given: Given) -> list[Given]:
  """`evaluate` with several eps is one evaluation after another."""
  if not isinstance(several := given.get("eps"), list):
    return [given]
  if command != "evaluate" or given.get("baseline") or given.get("threats"):
    raise _errors.InputError(
      "Give one --eps here. Only `evaluate` takes several, and only without --baseline "
      "and --threats. To train or fuzz at each of them, use `twinfuzz sweep`."
    )
  return [given | {"eps": eps} for eps in several]


def plan(command: str, given: Given, folder: pathlib.Path) -> Planned:
  """Of several eps it takes the largest, since only that one can be out of range."""
  given = max(_at_each_eps(command, given), key=lambda each: each.get("eps", 0))
  workdir, source = _open(folder, given)
  baseline = None
  if command == "evaluate" and given.get("baseline"):
    baseline = _baseline.read(given["baseline"])
    given = _baseline.terms(baseline, given) | given
  flags = _inherit.resolve(command, given, workdir, source)
  settings = Settings(flags.effective)
  inputs, extra = Inputs(settings, flags.cases_only, workdir.first_release), None
  if path := flags.extra_model.get("model"):
    inputs.outsider = inputs.extra_model(path, Settings(flags.extra_model))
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
  job.baseline_rows = baseline and _baseline.attacked_rows(job, baseline)
  evaluations = _plan.plan(job, flags.binding, extra)
  engine.check_can_run(job)
  return Planned(job, flags, evaluations, baseline)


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


def _begin(planned: Planned) -> None:
  """Notes the command in its directory, and copies the stages that it reuses."""
  job, flags = planned.job, planned.flags
  workdir, typed = job.workdir, [job.command, *as_arguments(flags.typed)]
  workdir.flags = flags.passed_on
  if typed not in workdir.commands:
    workdir.commands.append(typed)
  every = [*job.source.evaluations, *workdir.evaluations, *planned.evaluations]
  workdir.evaluations = [e for i, e in enumerate(every) if e not in every[i + 1 :]]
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


def _report(planned: Planned, gated: str | None) -> store.Results:
  job, results = planned.job, _results.assemble(planned.job)
  latest = {about["model"]: about for about in job.workdir.evaluations}
  if planned.baseline and gated:
    compared = (planned.baseline, latest[gated], job.settings.max_drop)
    results["baseline"] = _baseline.compare(job, *compared)
  _files.write_json(job.path(store.RESULTS), results)
  finds, top = (_pictures(job.path(name)) for name in (stages.GALLERY, stages.TOP))
  shown = None
  if results["models"]:
    stage = latest[report.leading_model(results)]["stages"]["score"]
    shown = _pictures(job.path(stages.pictures_file(stage)))
  _files.write_text(job.path(store.REPORT), report.render(results, finds, top, shown))
  return results


def _execute(
  command: str,
  given: Given,
  folder: pathlib.Path,
  candidates: dict[str, fuzzing.CandidateCache] | None,
) -> _Finished:
  logged: list[str] = []
  with _progress.noting_warnings(logged):  # Such as those of the readers.
    planned = plan(command, given, folder)
  job, warnings = planned.job, planned.job.inputs.warnings
  job.candidates = candidates
  gated = None
  if command == "evaluate" and _gate.wanted(job.settings):
    gated = _gate.choose(job, planned.evaluations, "model" in given)
  if command == "evaluate" and "max_drop" in given and not planned.baseline:
    raise _errors.InputError("--max_drop needs a --baseline to compare with.")
  _describe(job)
  _warn_if_near_chance(planned)
  if command == "evaluate" and given.get("attack_args") and not job.settings.attacks:
    warnings.append("A suite is fixed: --attack_args needs --attacks to apply.")
  for warning in warnings:
    log.warning(warning)
  warnings[:0] = logged

  with job.workdir.locked():  # Only now is anything written.
    _begin(planned)
    _estimate.announce(job)
    for stage in job.planned.values():
      engine.run_stage(job, stage)
    results = _report(planned, gated)
  for warning in results["warnings"]:  # The console shows each only once.
    log.warning(warning)
  lines, passed = _gate.judge(job, results["models"][gated]) if gated else ([], True)
  if "baseline" in results and results["baseline"]["falls"]:
    passed = False
  return _Finished(results, lines, passed)


def _outcome(done: list[tuple[Given, _Finished]], folder: pathlib.Path) -> Outcome:
  """The last results hold all evaluations. The floors must be met at every eps."""
  lines = [
    f"At eps {given['eps']:g}: {line}" if len(done) > 1 else line
    for given, finished in done
    for line in finished.gate_lines
  ]
  summary = report.summary(done[-1][1].results)
  text = "\n".join([summary, *lines, f"Report: {folder / store.REPORT}"])
  passed = all(finished.passed for _, finished in done)
  return Outcome(text, 0 if passed else _errors.GATE_FAILED)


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
      if len(each := _at_each_eps(command, given)) > 1:
        plan(command, given, folder)  # Shows a mistake before any work.
      done = [(one, _execute(command, one, folder, candidates)) for one in each]
      return _outcome(done, folder)
  except BaseException as error:
    stopped = isinstance(error, engine.Stopped) or _machine.explain(error)
    if stopped and os.path.exists(path / store.MANIFEST):
      error.add_note(
        f"The same command with --workdir={path} resumes from the last saved state."
      )
    raise
