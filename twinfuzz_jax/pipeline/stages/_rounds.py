"""The steps of `repair.rounds` as stages, so that each is saved, resumed and reused."""

import functools

import numpy as np

from twinfuzz_jax import _errors, _files, evaluation, repair, selection, store, threats
from twinfuzz_jax.pipeline.engine import (
  CONTROL,
  RETRAINED,
  VULNERABLE,
  Job,
  Stage,
  hashed,
)
from twinfuzz_jax.pipeline.settings import GATES, Settings
from twinfuzz_jax.pipeline.stages import _fuzzing, _retraining, _selection, _training
from twinfuzz_jax.pipeline.stages._scoring import OF_THE_SUITE
from twinfuzz_jax.pipeline.stages._training import EXAMPLES

_QUANTILES = np.linspace(0, 1, 21)


def floors(settings: Settings) -> dict[str, float]:
  """The `min_` flags that are set."""
  given = {gate: getattr(settings, gate) for gate in GATES}
  return {gate: floor for gate, floor in given.items() if floor is not None}


def wants_rounds(job: Job) -> bool:
  asked = job.settings.rounds > 1 or bool(floors(job.settings))
  return asked and job.has("fuzz") and not job.cases_given


def _found(job: Job, number: int) -> store.StoredCases:
  return job.inputs.read_cases(job.path(store.cases_file(number)))


def _rows_file(number: int) -> str:
  return f"stages/chosen{number}.npz"


def _select(job: Job, number: int, latest: str) -> dict[str, object]:
  found, model = _found(job, number), job.model(latest)
  rows = _selection.rows(job, found, model)
  with _files.atomic(job.path(_rows_file(number))) as partial:
    np.savez(partial, rows=rows)
  fol = selection.fol(_selection.pool_of(job, found, model)).scores
  fol = fol[np.isfinite(fol)]
  quantiles = np.quantile(fol, _QUANTILES).tolist() if len(fol) else []
  return {"found": len(found.split), "chosen": len(rows), "fol": quantiles}


def _retrain(job: Job, number: int, latest: str) -> store.SavedModel:
  chosen = [
    _found(job, n).split[_files.read_arrays(job.path(_rows_file(n)))["rows"]]
    for n in range(1, number + 1)
  ]
  return _retraining.retrain(job, f"round{number}", latest, chosen)


def _hash_of(job: Job, suite: evaluation.Suite) -> dict[str, str]:
  return hashed(
    [job.fingerprints.attacks(a) for a in (suite.transfer, suite.white_box)]
  )


def _suite(job: Job) -> evaluation.Suite:
  """Rounds that began under `quick` go on under it, unless a flag names attacks."""
  s, threat, first = job.settings, job.methods.threat, job.finished.get("check0")
  if first and threats.is_ball(threat) and not (s.suite or s.attacks):
    quick = evaluation.quick()
    if first.key.get("suite") == _hash_of(job, quick):
      return quick
  return job.methods.suite(threat)


def _validate(job: Job, name: str, source: str) -> dict[str, float]:
  s, methods = job.settings, job.methods
  return repair.validate(
    job.model(name),
    job.model(source),
    job.inputs.split("validation"),
    methods.threat,
    suite=_suite(job),
    attack_size=methods.attack_size,
    seed=s.seed,
    chunk_size=s.chunk_size,
  )


def _is_met(job: Job, number: int) -> bool:
  wanted = {gate.removeprefix("min_"): v for gate, v in floors(job.settings).items()}
  return repair.meets(job.result(f"check{number}"), wanted)


def _is_due(job: Job, number: int) -> bool:
  return not any(_is_met(job, earlier) for earlier in range(1, number))


def _finish(job: Job, name: str, start: str) -> store.SavedModel:
  """Keeps the last round's model, or its control."""
  numbers = [n for n in range(1, job.settings.rounds + 1) if _is_due(job, n)]
  last = f"{'round' if name == RETRAINED else CONTROL}{numbers[-1]}"
  job.save(name, job.model(last))
  made: store.SavedModel = job.result(last) | {"start": start, "tunings": len(numbers)}
  if name == RETRAINED:
    later = (job.result(f"check{n}") | job.result(f"select{n}") for n in numbers)
    made["rounds"] = [job.result("check0"), *later]
    made["floors"] = floors(job.settings)
    made["met"] = _is_met(job, numbers[-1]) if made["floors"] else None
  return made


def _check(job: Job) -> None:
  _retraining.check_own_cases(job)
  if store.is_ranking(job.settings.select) and job.settings.rounds > 1:
    raise _errors.InputError("Each round has new cases, so --select must be a method.")
  if job.methods.is_clean_only:
    raise _errors.InputError(
      "Rounds are judged under attack, so --attacks cannot be none."
    )
  if not job.inputs.validation:
    raise _errors.InputError("Rounds are judged on validation images. Give more data.")


def add_rounds(job: Job) -> None:
  """Plans every round. One that follows a success is never run."""
  start, tuning = _retraining.prepare(job)
  _check(job)
  source = VULNERABLE if job.has(VULNERABLE) else job.subject
  selecting, suite = tuning | _selection.key(job), _hash_of(job, _suite(job))
  scoring = job.keys.of("eps", "norm", "threats", "attack_size", suite=suite)

  def add_check(number: int, model: str, title: str) -> None:
    run = functools.partial(_validate, name=model, source=source)
    due, after = functools.partial(_is_due, job, number), [model, source]
    job.add(Stage(f"check{number}", title, scoring, run, after, [], due, OF_THE_SUITE))

  add_check(0, start, f"Validating the {start} model")
  latest, control, stages = start, start, ["check0"]
  for n in range(1, job.settings.rounds + 1):
    due = functools.partial(_is_due, job, n)
    fuzz = _fuzzing.add_later_round(job, n, latest, due) if n > 1 else "fuzz"
    job.add(
      Stage(
        f"select{n}",
        f"Round {n}: selecting",
        selecting,
        functools.partial(_select, number=n, latest=latest),
        after=[fuzz, latest],
        outputs=[_rows_file(n)],
        due=due,
        covered=(*_selection.COVERED, "eps", "norm"),  # Those of round one's fuzzing.
      )
    )
    run = functools.partial(_retrain, number=n, latest=latest)
    after = [latest, EXAMPLES, *(f"select{i + 1}" for i in range(n))]
    latest = f"round{n}"
    _training.add_model(job, latest, tuning, run, after, due=due)
    add_check(n, latest, f"Round {n}: validating")
    run = functools.partial(_retraining.retrain, name=f"{CONTROL}{n}", start=control)
    _training.add_model(job, f"{CONTROL}{n}", tuning, run, [control, EXAMPLES], due=due)
    control = f"{CONTROL}{n}"
    stages += [latest, control, f"check{n}"]
  key = selecting | job.keys.of(*_retraining.OF_ROUNDS, cases=None)
  for name in (RETRAINED, CONTROL):
    run = functools.partial(_finish, name=name, start=start)
    job.add(Stage(name, "", key, run, stages, [f"models/{name}"]))
