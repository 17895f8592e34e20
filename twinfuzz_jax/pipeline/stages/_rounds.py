"""RobOT's outer loop: fuzz the latest model, select, retrain, until it is enough."""

import functools
from typing import Any

import numpy as np

from twinfuzz_jax import _errors, _files, data, evaluation, selection, store
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.pipeline import _gate
from twinfuzz_jax.pipeline.engine import _fingerprints
from twinfuzz_jax.pipeline.engine._job import CONTROL, RETRAINED, VULNERABLE, Job, Stage
from twinfuzz_jax.pipeline.stages import (
  _fuzzing,
  _retraining,
  _scoring,
  _selection,
  _training,
)
from twinfuzz_jax.pipeline.stages._training import EXAMPLES

_QUANTILES = np.linspace(0, 1, 21)


def wanted(job: Job) -> bool:
  asked = job.settings.rounds > 1 or bool(_gate.floors(job.settings))
  return asked and job.has("fuzz") and not job.cases_given


def _found(job: Job, number: int) -> store.StoredCases:
  return job.inputs.read_cases(job.path(_fuzzing.cases_file(number)))


def _rows_file(number: int) -> str:
  return f"stages/chosen{number}.npz"


def _select(job: Job, number: int, latest: str) -> dict[str, Any]:
  found, model = _found(job, number), job.model(latest)
  rows = _selection.rows(job, found, model)
  with _files.atomic(job.path(_rows_file(number))) as partial:
    np.savez(partial, rows=rows)
  fol = selection.fol(_selection.pool_of(job, found, model)).scores
  fol = fol[np.isfinite(fol)]
  quantiles = np.quantile(fol, _QUANTILES).tolist() if len(fol) else []
  return {"found": len(found.split), "chosen": len(rows), "fol": quantiles}


def _retrain(job: Job, number: int, latest: str) -> dict[str, Any]:
  chosen: list[data.Split] = [
    _found(job, each).split[_files.read_arrays(job.path(_rows_file(each)))["rows"]]
    for each in range(1, number + 1)
  ]
  return _retraining.retrain(job, f"round{number}", latest, chosen)


def _validate(job: Job, name: str, source: str) -> dict[str, float]:
  on = (job.inputs.split("validation"), job.inputs.budget)
  sizes = _scoring.attack_keywords(job)
  frozen = evaluation.freeze(job.model(source), *on, **sizes)
  scores = evaluation.evaluate(job.model(name), *on, transfer_set=frozen, **sizes)
  found = {
    "clean": scores.clean.value,
    "transfer": min(each.value for each in (scores.transfer or {}).values()),
    "white_box": scores.white_box.value,
  }
  line = "  %.1f%% clean, %.1f%% transfer, %.1f%% white-box on validation"
  _progress.log.info(line, *(100 * value for value in found.values()))
  return found


def _is_met(job: Job, number: int) -> bool:
  floors, scores = (
    _gate.floors(job.settings),
    job.workdir.stages[f"check{number}"].result,
  )
  return bool(floors) and all(_gate.met(floors, scores).values())


def _is_due(job: Job, number: int) -> bool:
  return not any(_is_met(job, earlier) for earlier in range(1, number))


def _finish(job: Job, name: str, start: str) -> dict[str, Any]:
  """Keeps the last round's model, or its control."""
  results = {stage: record.result for stage, record in job.workdir.stages.items()}
  numbers = [n for n in range(1, job.settings.rounds + 1) if _is_due(job, n)]
  last = f"{'round' if name == RETRAINED else CONTROL}{numbers[-1]}"
  job.save(name, job.model(last))
  made = results[last] | {"start": start, "tunings": len(numbers)}
  if name == CONTROL:
    return made
  floors = _gate.floors(job.settings)
  rounds = [
    results["check0"],
    *(results[f"check{n}"] | results[f"select{n}"] for n in numbers),
  ]
  met = _is_met(job, numbers[-1]) if floors else None
  return made | {
    "rounds": rounds,
    "floors": floors,
    "met": met,
  }


def add_rounds(job: Job) -> None:
  """Plans every round. One that follows a success is never run."""
  s, (start, tuning) = job.settings, _retraining.prepare(job)
  _retraining.check_own_cases(job)
  if store.is_ranking(s.select) and s.rounds > 1:
    raise _errors.InputError("Each round has new cases, so --select must be a method.")
  if not job.inputs.validation:
    raise _errors.InputError("Rounds are judged on validation images. Give more data.")
  source = VULNERABLE if job.has(VULNERABLE) else job.subject
  choosing = tuning | _selection.key(job)
  scoring = job.facts.key(
    "eps",
    "norm",
    "attack_size",
    suite=_fingerprints.hashed(
      list(map(job.fingerprints.attacks, job.inputs.suite[:2]))
    ),
  )

  def add(name: str, title: str, key: Any, run: Any, number: int, *after: str) -> None:
    due = functools.partial(_is_due, job, number)
    outputs = [_rows_file(number)] if name.startswith("select") else []
    job.add(Stage(name, title, key, run, after, outputs, due))

  run = functools.partial(_validate, job, start, source)
  add("check0", f"Validating the {start} model", scoring, run, 0, start, source)
  latest, control, stages = start, start, ["check0"]
  for n in range(1, s.rounds + 1):
    due, model = functools.partial(_is_due, job, n), f"round{n}"
    fuzz = _fuzzing.add_later_round(job, n, latest, due) if n > 1 else "fuzz"
    run = functools.partial(_select, job, n, latest)
    add(f"select{n}", f"Round {n}: selecting", choosing, run, n, fuzz, latest)
    run = functools.partial(_retrain, job, n, latest)
    after = (latest, EXAMPLES, *(f"select{each + 1}" for each in range(n)))
    _training.add_model(job, model, tuning, run, *after, due=due)
    run = functools.partial(_validate, job, model, source)
    add(f"check{n}", f"Round {n}: validating", scoring, run, n, model, source)
    run = functools.partial(_retraining.retrain, job, f"{CONTROL}{n}", control, [])
    _training.add_model(job, f"{CONTROL}{n}", tuning, run, control, EXAMPLES, due=due)
    latest, control = model, f"{CONTROL}{n}"
    stages += [latest, control, f"check{n}"]
  key = choosing | job.facts.key(*_retraining.OF_ROUNDS, cases=None)
  for name in (RETRAINED, CONTROL):
    run = functools.partial(_finish, job, name, start)
    job.add(Stage(name, "", key, run, stages, [f"models/{name}"]))
