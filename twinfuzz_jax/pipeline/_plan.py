"""Which stages a command needs, and whether its directory allows them."""

import shlex
from collections.abc import Collection
from typing import Any

from twinfuzz_jax import _errors, _plugins, evaluation, store
from twinfuzz_jax.pipeline.engine import _keys
from twinfuzz_jax.pipeline.engine._job import (
  CONTROL,
  GIVEN,
  MODELS,
  RETRAINED,
  VULNERABLE,
  Job,
)
from twinfuzz_jax.pipeline.inputs import _class_order
from twinfuzz_jax.pipeline.stages import (
  _fuzzing,
  _hardening,
  _ranking,
  _retraining,
  _rounds,
  _scoring,
  _training,
)
from twinfuzz_jax.pipeline.stages._scoring import Scored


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


def plan(job: Job, command: str, visitor: Scored | None) -> list[dict[str, Any]]:
  """Fills `job.planned`; returns the evaluations that the command makes."""
  if command == "train":
    _training.add_twins(job)
  if command in ("run", "fuzz"):
    _fuzzing.add_fuzzing(job)
  if command in ("run", "retrain") and _rounds.wanted(job):
    _rounds.add_rounds(job)
  elif command == "run":
    _retraining.add_retraining(job, RETRAINED)
    _retraining.add_retraining(job, CONTROL)
  elif command == "retrain":
    name = CONTROL if job.settings.cases == "none" else RETRAINED
    _retraining.add_retraining(job, name)
  if command == "prioritize":
    _ranking.add_ranking(job)
  if command == "harden" or (command == "run" and job.settings.harden):
    _hardening.add_hardening(job)
  if command not in ("run", "evaluate"):
    return []
  scored = [visitor] if visitor else _directory_models(job)
  return _scoring.add_scoring(job, scored, command)


def contradictions(job: Job, name: str, given: Collection[str]) -> list[str]:
  """How this command's flags and inputs differ from a finished stage's."""
  key = job.finished[name].key
  if name in job.planned:
    return _keys.differences(key, job.planned[name].key)
  return _keys.differences(key, job.facts.shared_with(key, given))


def keep_matching(job: Job, source: store.Workdir, given: Collection[str]) -> bool:
  """Forgets the stages of `source` that no longer hold; says whether there were any."""
  before = len(job.finished)
  for name, record in source.stages.items():
    if name in job.finished and name not in job.workdir.stages:
      # A stage of the same name that this directory made is no input of the source's.
      same = all(job.finished.get(each) == source.stages[each] for each in record.after)
      if not same or contradictions(job, name, given):
        del job.finished[name]
  return len(job.finished) < before


def _scoring_as_it_is(job: Job, source: store.Workdir, lost: list[str]) -> str:
  """How to score models that a branch would have to make again."""
  intact = [name for name in lost if not source.altered(name)]
  if not intact:
    return f"`twinfuzz run --from={source.path}` makes them again."
  model, s = source.flags.get("model", ""), job.settings
  code = model if _plugins.is_reference(model) else s.definition
  flags = [f"--from={source.path}", f"--model={source.path}/models/{intact[-1]}"]
  flags += [f"--definition={code}"] if code else []
  return (
    f"To score a model as it is, give `evaluate` these settings, a new --workdir and: "
    f"{shlex.join(flags)}. `twinfuzz run --from` trains new ones."
  )


def check_models_kept(job: Job, source: store.Workdir) -> None:
  """`evaluate` trains nothing, so it must not lose a model by branching."""
  if lost := [name for name in MODELS if name in source.stages and not job.has(name)]:
    raise _errors.InputError(
      f"With these settings, {' and '.join(lost)} of {source.path} would have to be "
      f"made again. {_scoring_as_it_is(job, source, lost)}"
    )


def _branching(job: Job, stale: Collection[str], trains: bool) -> str:
  """How to go on, when these finished stages no longer hold."""
  workdir, lost = job.workdir, set(stale)
  for name, record in workdir.stages.items():  # Each comes after those that it read.
    if lost.intersection(record.after):
      lost.add(name)
  if not trains and (names := [name for name in MODELS if name in lost]):
    return _scoring_as_it_is(job, workdir, names)
  return f"To branch, replace --workdir with {shlex.quote(f'--from={workdir.path}')}."


def check(job: Job, given: Collection[str], *, trains: bool) -> None:
  """Refuses a command that contradicts its directory, or would overwrite something.

  `trains` is false if the command needs the directory's models and makes none.
  """
  workdir = job.workdir
  stale = {n: found for n in workdir.stages if (found := contradictions(job, n, given))}
  if stale:
    name, reasons = next(iter(stale.items()))
    raise _errors.InputError(
      f"This contradicts the finished stage `{name}` of {workdir.path}: "
      f"{'; '.join(reasons)}. Nothing was changed. {_branching(job, stale, trains)}"
    )
  read = {each for stage in job.planned.values() for each in (stage.name, *stage.after)}
  for name in sorted(read & workdir.stages.keys()):
    if file := workdir.altered(name):
      raise _errors.InputError(
        f"{file} is missing or has changed since the stage `{name}` wrote it. Restore "
        f"it, or do without it. {_branching(job, [name], trains)}"
      )
  outputs = [store.RESULTS, store.FLAGS, store.REPORT]
  outputs += [each for stage in job.planned.values() for each in stage.outputs]
  outputs += [each for record in job.finished.values() for each in record.outputs]
  workdir.check_free(outputs)


def warn_if_near_chance(job: Job, visitor: Scored | None) -> None:
  """A trained model that guesses has most likely been given the wrong input."""
  inputs = job.inputs
  given = {
    "--model": visitor.visitor if visitor else job.given(GIVEN),
    "--vulnerable": inputs.vulnerable,
  }
  for flag, model in given.items():
    if model is None or not inputs.labelled:
      continue
    part = _class_order.sample(model, inputs.dataset.train)
    predictions = evaluation.predict(model, part, chunk_size=job.settings.chunk_size)
    accuracy = evaluation.Accuracy.of(predictions == part.labels)
    chance = 1 / model.num_classes
    if accuracy.value <= chance + 0.15 * (1 - chance):
      inputs.warnings.append(
        f"{flag} gets {accuracy.correct} of {accuracy.size} clean images right, which "
        "is near chance. Check its preprocessing (--mean, --std, --channel_order, "
        "--image_size, --resize) and the order of its classes (--class_names)."
      )
