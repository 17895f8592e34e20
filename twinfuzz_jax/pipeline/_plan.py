"""Which stages a command needs, and whether its directory allows them."""

import re
import shlex
from collections.abc import Collection

from twinfuzz_jax import _errors, _plugins, store
from twinfuzz_jax.pipeline import engine, gate, stages
from twinfuzz_jax.pipeline.engine import (
  CONTROL,
  GIVEN,
  MODELS,
  RETRAINED,
  VULNERABLE,
  Job,
)
from twinfuzz_jax.pipeline.settings import SCORING
from twinfuzz_jax.pipeline.stages import Scored


def _directory_models(job: Job) -> list[Scored]:
  names = [name for name in MODELS if job.has(name)]
  if not job.inputs.trains_twins and job.subject == GIVEN:
    names[:0] = [VULNERABLE, GIVEN] if job.settings.vulnerable else [GIVEN]
  if not names:
    raise _errors.InputError(
      f"There is no trained model to score: {job.settings.model} has not been trained "
      "here. Give a trained --model, or the --workdir of `twinfuzz train`."
    )
  return [Scored(name) for name in names]


def _to_judge(job: Job, is_named: bool) -> Scored:
  names = (model.name for model in _directory_models(job))
  return Scored(gate.model_to_judge(job, names, is_named))


def _add_stages(
  job: Job, extra: Scored | None, is_named: bool
) -> list[store.Evaluation]:
  command = job.command
  if command == "scan":
    return stages.add_scan(
      job, None if job.settings.black_box else extra or _to_judge(job, is_named=False)
    )
  if command == "train":
    stages.add_twins(job)
  if command in ("run", "fuzz"):
    stages.add_fuzzing(job)
  if command in ("run", "retrain") and stages.wants_rounds(job):
    stages.add_rounds(job)
  elif command == "run":
    stages.add_retraining(job, RETRAINED)
    stages.add_retraining(job, CONTROL)
  elif command == "retrain":
    stages.add_retraining(job, CONTROL if job.settings.cases == "none" else RETRAINED)
  if command == "prioritize":
    stages.add_ranking(job)
  if command == "harden" or (command == "run" and job.settings.harden):
    stages.add_hardening(job)
  if command not in ("run", "evaluate"):
    return []
  if extra or job.paired:
    return stages.add_scoring(job, [extra or _to_judge(job, is_named)])
  return stages.add_scoring(job, _directory_models(job))


def _contradictions(job: Job, name: str, given: Collection[str]) -> list[str]:
  """How this command's flags and inputs differ from a finished stage's."""
  key = job.finished[name].key
  if name in job.planned:
    return engine.differences(key, job.planned[name].key, whole=True)
  if re.fullmatch(r"fuzz|hardened|check\d+", name):  # Their keys omit the plain ball.
    key = {"threats": None} | key
  if "augment" in key:  # It trained, and its key omits plain Adam.
    key = {"optimizer": None} | key
  return engine.differences(key, job.keys.now(key, given), whole=False)


def _drop_stale(job: Job, given: Collection[str]) -> bool:
  """Forgets the stages of --from that no longer hold; says whether there were any."""
  before, theirs = len(job.finished), job.source.stages
  for name, record in theirs.items():
    if name in job.finished and name not in job.workdir.stages:
      # A stage of the same name that this directory made is no input of the source's.
      same = all(job.finished.get(read) == theirs[read] for read in record.after)
      if not same or _contradictions(job, name, given):
        del job.finished[name]
  return len(job.finished) < before


def _scoring_as_it_is(job: Job, source: store.Workdir, lost: list[str]) -> str:
  """How to score models that a branch would have to make again."""
  intact = [name for name in lost if not source.altered(name)]
  if not intact:
    return f"`twinfuzz run --from={source.path}` makes them again."
  model = source.flags.get("model", "")
  code = model if _plugins.is_reference(model) else job.settings.definition
  flags = [f"--from={source.path}", f"--model={source.path}/models/{intact[-1]}"]
  flags += [f"--definition={code}"] if code else []
  return (
    "To score a model as it is, give `evaluate` these settings, a new --workdir and: "
    f"{shlex.join(flags)}. `twinfuzz run --from` trains new ones."
  )


def _check_models_kept(job: Job) -> None:
  """`evaluate` trains nothing, so it must not lose a model by branching."""
  source = job.source
  if lost := [name for name in MODELS if name in source.stages and not job.has(name)]:
    raise _errors.InputError(
      f"With these settings, {' and '.join(lost)} of {source.path} would have to be "
      f"made again. {_scoring_as_it_is(job, source, lost)}"
    )


def _branching(job: Job, stale: Collection[str], needs_models: bool) -> str:
  """How to go on, when these finished stages no longer hold."""
  workdir, lost = job.workdir, set(stale)
  for name, record in workdir.stages.items():  # Each comes after those that it read.
    if lost.intersection(record.after):
      lost.add(name)
  if needs_models and (names := [name for name in MODELS if name in lost]):
    return _scoring_as_it_is(job, workdir, names)
  return f"To branch, replace --workdir with {shlex.quote(f'--from={workdir.path}')}."


def _check(job: Job, given: Collection[str], needs_models: bool) -> None:
  """Refuses a command that contradicts its directory, or would overwrite something."""
  workdir = job.workdir
  stale = {
    n: found for n in workdir.stages if (found := _contradictions(job, n, given))
  }
  if stale:
    name, reasons = next(iter(stale.items()))
    raise _errors.InputError(
      f"This contradicts the finished stage `{name}` of {workdir.path}: "
      f"{'; '.join(reasons)}. Nothing was changed. "
      + _branching(job, stale, needs_models)
    )
  read = {name for stage in job.planned.values() for name in (stage.name, *stage.after)}
  for name in sorted(read & workdir.stages.keys()):
    if file := workdir.altered(name):
      raise _errors.InputError(
        f"{file} is missing or has changed since the stage `{name}` wrote it. Restore "
        f"it, or do without it. {_branching(job, [name], needs_models)}"
      )
  outputs = [store.RESULTS, store.FLAGS, store.REPORT]
  outputs += [path for stage in job.planned.values() for path in stage.outputs]
  outputs += [path for record in job.finished.values() for path in record.outputs]
  workdir.check_free(outputs)


def plan(
  job: Job, given: Collection[str], extra: Scored | None
) -> list[store.Evaluation]:
  """Fills `job.planned` and checks it; returns the evaluations that the command makes.

  Args:
    job: The command.
    given: The flags that no finished stage may contradict.
    extra: A model that `evaluate` brings from outside the directory.
  """
  source, needs_models = job.source, job.command in SCORING and not extra
  if source is not job.workdir:
    intact = {n: record for n, record in source.stages.items() if not source.altered(n)}
    job.finished = intact | job.workdir.stages
  _drop_stale(job, given)
  # The plan depends on what is reused, and what may be reused on the plan.
  while True:
    if needs_models:
      _check_models_kept(job)
    job.planned.clear()
    evaluations = _add_stages(job, extra, "model" in given)
    if not _drop_stale(job, given):
      break
  _check(job, given, needs_models)
  return evaluations
