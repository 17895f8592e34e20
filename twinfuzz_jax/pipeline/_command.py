"""Runs one command: inherit settings, plan, check, run the stages, report."""

import contextlib
import datetime
import itertools
import os
import pathlib
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from twinfuzz_jax import _errors, _files, models
from twinfuzz_jax._progress import log
from twinfuzz_jax.pipeline import _fuzzing_stages, _plan, _results, _settings
from twinfuzz_jax.pipeline._inputs import Inputs
from twinfuzz_jax.pipeline._job import GIVEN, MODELS, RESISTANT, RETRAINED, Job, Stage
from twinfuzz_jax.pipeline._scoring_stages import Scored
from twinfuzz_jax.report import _page, _text
from twinfuzz_jax.store import _workdir

_MODEL_FLAGS = ("model", "mean", "std", "definition")
_SUITE_FLAGS = ("attacks", "attack_args", "suite", "cases")
# A new value of the first makes inherited values of the others meaningless.
_GOVERNS = {
  "fuzzer": ("fuzzer_args",),
  "norm": ("eps",),
  "attacks": ("attack_args",),
  "seed_attack": ("seed_cases",),
  "seed_cases": ("seed_attack",),
}


class Outcome(NamedTuple):
  summary: str
  passed: bool  # False if a score is below its floor.


def _new_folder() -> pathlib.Path:
  stamp = datetime.datetime.now().strftime("%Y%m%d-%H%M%S")
  # The process id keeps apart runs that start in the same second.
  names = (f"{stamp}-{os.getpid() + i}" for i in itertools.count())
  return next(
    p for n in names if not (p := pathlib.Path("runs", n).absolute()).exists()
  )


def _open(given: Mapping[str, Any]) -> tuple[_workdir.Workdir, _workdir.Workdir]:
  """The directory to write, and the one to branch from; by default itself."""
  workdir = _workdir.Workdir.open(pathlib.Path(given.get("workdir") or _new_folder()))
  if "from" not in given:
    return workdir, workdir
  source = _workdir.Workdir.open(pathlib.Path(given["from"]))
  if not source.commands:
    raise _errors.InputError(
      f"--from={source.path} is not a work directory: it has no {_workdir.MANIFEST}."
    )
  if source.path.resolve() == workdir.path.resolve():
    raise _errors.InputError("--from starts a new directory. Give another --workdir.")
  return workdir, source


def _inherit(
  command: str, old: Mapping[str, Any], new: Mapping[str, Any]
) -> dict[str, Any]:
  before, flags = _settings.Settings(old), dict(old)
  for name, dependants in _GOVERNS.items():
    if name in new and new[name] != getattr(before, name):
      flags = {k: v for k, v in flags.items() if k not in dependants}
  if command != "retrain":
    flags.pop("cases", None)
  if "suite" in new and "attacks" not in new:
    flags.pop("attacks", None)
  return flags | dict(new)


def _with_absolute_models(given: Mapping[str, Any]) -> dict[str, Any]:
  flags = dict(given)
  for name in flags.keys() & {"model", "vulnerable"}:
    path = os.path.expanduser(flags[name])
    if flags[name] not in models.ARCHITECTURES and os.path.exists(path):
      flags[name] = os.path.abspath(path)
  return flags


def _gated(job: Job, evaluations: list[dict[str, Any]]) -> dict[str, Any] | None:
  """The evaluation that the floors apply to: of the model that a user would ship."""
  if all(getattr(job.settings, gate) is None for gate in _settings.GATES):
    return None
  by_name = {about["model"]: about for about in evaluations}
  about = next(
    by_name[n]
    for n in (RETRAINED, RESISTANT, *by_name.keys() & {GIVEN}, *by_name)
    if n in by_name
  )
  if job.settings.min_transfer is not None and "transfer" not in about["stages"]:
    raise _errors.InputError(f"--min_transfer cannot be judged. {_results.NO_TRANSFER}")
  return about


def _judge(job: Job, scores: Mapping[str, Any]) -> tuple[list[str], bool]:
  values = {
    "min_clean": scores["clean"],
    "min_transfer": min((scores["transfer"] or {"": 0.0}).values()),
    "min_white_box": scores["white_box"]["worst_case"],
  }
  floors = {gate: getattr(job.settings, gate) for gate in values}
  met = {
    gate: values[gate] >= floor for gate, floor in floors.items() if floor is not None
  }
  return [
    f"{'Passed' if ok else 'FAILED'} --{gate}={floors[gate]:g}: `{scores['model']}` "
    f"scores {values[gate]:.4f}."
    for gate, ok in met.items()
  ], all(met.values())


def _run_stage(job: Job, stage: Stage) -> None:
  workdir, began = job.workdir, time.perf_counter()
  if stage.name in workdir.stages:
    if stage.title:
      log.info("%s: already done", stage.title)
    return
  if stage.title:
    log.info(stage.title)
  workdir.claim(stage.outputs)
  result = stage.run()
  workdir.stages[stage.name] = _workdir.Record(
    stage.key,
    list(stage.after),
    list(stage.outputs),
    workdir.digests(stage.outputs),
    result,
    time.perf_counter() - began,
    _results.versions(),
  )
  workdir.save()


def _report(job: Job) -> dict[str, Any]:
  results = _results.assemble(job)
  _files.write_json(job.path(_workdir.RESULTS), results)
  gallery = None
  with contextlib.suppress(_errors.InputError):  # The page can do without it.
    gallery = _files.read_arrays(job.path(_fuzzing_stages.GALLERY))
  _files.write_text(job.path(_workdir.REPORT), _page.render(results, gallery))
  return results


def _describe(job: Job) -> None:
  inputs, names = job.inputs, job.inputs.model.class_names
  log.info("Work directory: %s", job.workdir.path)
  log.info(
    "Data: %d images to train on, %d set aside for validation, %d to test on, each %s",
    *map(len, (inputs.stored_split("train"), inputs.validation, inputs.dataset.test)),
    "x".join(map(str, inputs.model.input_shape)),
  )
  log.info(
    "Classes, in order: %s%s", ", ".join(names[:12]), ", ..." * (len(names) > 12)
  )
  log.info("Budget: %s", _text.budget(inputs.budget.norm, float(inputs.budget.eps)))


def execute(command: str, given: Mapping[str, Any]) -> Outcome:
  """Runs a command with the flags that the user gave."""
  given = _with_absolute_models(given)
  workdir, source = _open(given)
  inherited = source.flags | workdir.flags

  # `evaluate` may bring a model, attacks and cases of its own to a directory.
  own: dict[str, Any] = {}
  if command == "evaluate" and (source.stages.keys() | workdir.stages) & {
    *MODELS,
    "fuzz",
  }:
    name = given.get("model", _settings.FLAGS["model"].default)
    if name not in (*models.ARCHITECTURES, inherited.get("model")):
      own = {k: given[k] for k in _MODEL_FLAGS if k in given}
  shared = {k: v for k, v in given.items() if k not in own}
  inputs = Inputs(_settings.Settings(_inherit(command, inherited, shared)))
  visitor = None
  if own:
    opened = inputs.open_model(own["model"], _settings.Settings(own))
    visitor = Scored(GIVEN, inputs.fit(opened), own["model"])
  local = _SUITE_FLAGS if command == "evaluate" else ("cases",)
  binding = shared.keys() - set(local)

  job = Job(inputs, workdir, command)
  intact = {
    n: r for n, r in source.stages.items() if source is workdir or not source.altered(n)
  }
  job.finished = intact | workdir.stages
  _plan.keep_matching(job, source, binding)
  evaluations = _plan.plan(job, command, visitor)
  while _plan.keep_matching(job, source, binding):
    job.planned.clear()
    evaluations = _plan.plan(job, command, visitor)
  _plan.check(job, binding)
  gated = _gated(job, evaluations)
  _results.versions()  # Loads the CPU kernel, which may object.
  _describe(job)
  _plan.warn_if_near_chance(job)
  for warning in dict.fromkeys(inputs.warnings):
    log.warning(warning)

  # Only now is anything written.
  passing = {*_settings.PASSING, *(local if command == "evaluate" else ())}
  passing |= {"cases"} if inputs.settings.cases == "none" else set()
  kept = {k: v for k, v in shared.items() if k not in passing}
  workdir.flags = _inherit("retrain", inherited, kept)
  typed = [command, *_settings.as_arguments(given | {"workdir": None, "from": None})]
  if source is not workdir:
    typed = [
      command,
      *_settings.as_arguments(
        inputs.settings.given | own | {"workdir": None, "from": None}
      ),
    ]
  workdir.commands += [] if typed in workdir.commands else [typed]
  stale = [
    e for e in (*source.evaluations, *workdir.evaluations) if e not in evaluations
  ]
  workdir.evaluations = [
    e for i, e in enumerate(stale) if e not in stale[:i]
  ] + evaluations
  try:
    workdir.claim([_workdir.RESULTS, _workdir.FLAGS, _workdir.REPORT])
  except OSError as error:
    raise _errors.InputError(
      f"Cannot write to {workdir.path} ({error.strerror}). Choose another --workdir."
    ) from error
  flags = _settings.as_arguments(_results.config(job))
  _files.write_text(job.path(_workdir.FLAGS), "\n".join(flags) + "\n")
  for name in job.finished:
    if name not in workdir.stages:
      workdir.copy_stage(source, name)
  for stage in job.planned.values():
    _run_stage(job, stage)

  results = _report(job)
  lines, passed = (
    _judge(job, results["models"][gated["model"]]) if gated else ([], True)
  )
  summary = [_text.summary(results), *lines, f"Report: {job.path(_workdir.REPORT)}"]
  return Outcome("\n".join(summary), passed)
