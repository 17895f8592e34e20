"""The stages that fine-tune on cases, and their control."""

import functools
from collections.abc import Sequence

from twinfuzz_jax import _errors, data, repair, store
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.pipeline.engine import RESISTANT, RETRAINED, Job, Key, hashed
from twinfuzz_jax.pipeline.settings import GATES
from twinfuzz_jax.pipeline.stages import _selection, _training
from twinfuzz_jax.pipeline.stages._training import EXAMPLES

OF_ROUNDS = ("rounds", *GATES)


def prepare(job: Job) -> tuple[str, Key]:
  """Plans what any retraining needs; returns its first model and its key."""
  if (start := _training.add_start(job)) == RESISTANT:
    _training.add_examples(job)
  flags = ("vulnerable", "retrain_epochs", *_training.RECIPE)
  return start, job.keys.of(*flags, start=start)


def check_own_cases(job: Job) -> None:
  if not job.has("fuzz"):
    raise _errors.InputError(
      "There are no cases to retrain on. Run `twinfuzz fuzz` in this --workdir first, "
      "or give --cases (none for the control)."
    )
  if job.settings.seed_split == "test":
    raise _selection.scored_split_error("--seed_split=test")


def retrain(
  job: Job, name: str, start: str, cases: Sequence[data.Split] = ()
) -> store.SavedModel:
  """Makes the model `name` from `start`."""
  splits = [*_training.training_data(job), *cases]
  recipe = job.methods.recipe(job.settings.retrain_epochs)
  job.save(name, repair.retrain(job.model(start), splits, None, recipe))
  return {"trained": True, "start": start, "tunings": 1, "cases": sum(map(len, cases))}


def _own_cases(job: Job) -> store.StoredCases:
  return job.inputs.read_cases(job.path(store.CASES))


def _retrain_on_cases(job: Job, start: str) -> store.SavedModel:
  found = job.methods.cases if job.cases_given else _own_cases(job)
  chosen = found.split[_selection.rows(job, found, job.model(start))]
  _progress.log.info("  on %d of %d cases", len(chosen), len(found.split))
  return retrain(job, RETRAINED, start, [chosen])


def _check_cases(job: Job) -> None:
  s = job.settings
  if not job.cases_given:
    check_own_cases(job)
    if store.is_ranking(s.select) and "fuzz" in job.workdir.stages:
      _selection.ranked(s.select, _own_cases(job))
    return
  cases = job.methods.cases
  _selection.trainable(job, cases)
  if store.is_ranking(s.select):
    _selection.ranked(s.select, cases)
  if cases.origin_hashes is None:
    job.inputs.warnings.append(
      f"{s.cases} has no `origin_hashes`, so it cannot be checked that its cases "
      "were not made from test images."
    )


def add_retraining(job: Job, name: str) -> None:
  """Fine-tunes once: on cases (RETRAINED), or on none (CONTROL)."""
  start, key = prepare(job)
  key |= dict.fromkeys(OF_ROUNDS) | {"rounds": 1}
  after = [start, EXAMPLES]
  if name != RETRAINED:
    control = functools.partial(retrain, name=name, start=start)
    _training.add_model(job, name, key, control, after)
    return
  key |= _selection.key(job)
  key["cases"] = hashed(job.methods.cases.fingerprint()) if job.cases_given else None
  _check_cases(job)
  after += [] if job.cases_given else ["fuzz"]
  run = functools.partial(_retrain_on_cases, start=start)
  _training.add_model(job, name, key, run, after, covered=_selection.COVERED)
