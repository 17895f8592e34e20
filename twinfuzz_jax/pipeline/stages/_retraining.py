"""The stages that fine-tune on cases, and their control."""

from collections.abc import Sequence
from typing import Any

from twinfuzz_jax import _errors, data, repair, store
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.pipeline.engine import _fingerprints
from twinfuzz_jax.pipeline.engine._job import RESISTANT, RETRAINED, Job
from twinfuzz_jax.pipeline.settings import _settings
from twinfuzz_jax.pipeline.stages import _selection, _training
from twinfuzz_jax.pipeline.stages._training import EXAMPLES

OF_ROUNDS = ("rounds", *_settings.GATES)


def prepare(job: Job) -> tuple[str, dict[str, Any]]:
  """Plans what any retraining needs; returns its first model and its key."""
  if (start := _training.add_start(job)) == RESISTANT:
    _training.add_examples(job)
  names = ("vulnerable", "retrain_epochs", *_training.RECIPE)
  return start, job.facts.key(*names, start=start)


def check_own_cases(job: Job) -> None:
  if not job.has("fuzz"):
    raise _errors.InputError(
      "There are no cases to retrain on. Run `twinfuzz fuzz` in this --workdir first, "
      "or give --cases (none for the control)."
    )
  if job.settings.seed_split == "test":
    raise _selection.scored_split_error("--seed_split=test")


def retrain(
  job: Job, name: str, start: str, cases: Sequence[data.Split]
) -> dict[str, Any]:
  """Makes the model `name` from `start`."""
  splits = _training.training_data(job, job.has(EXAMPLES))
  recipe = job.inputs.recipe(job.settings.retrain_epochs)
  job.save(name, repair.retrain(job.model(start), [*splits, *cases], None, recipe))
  return {"trained": True, "start": start, "tunings": 1, "cases": sum(map(len, cases))}


def add_retraining(job: Job, name: str) -> None:
  """Fine-tunes once: on cases (RETRAINED), or on none (CONTROL)."""
  inputs, s, (start, key) = job.inputs, job.settings, prepare(job)
  key |= dict.fromkeys(OF_ROUNDS) | {"rounds": 1}
  after, given = [start, EXAMPLES], job.cases_given
  if name == RETRAINED:
    key |= _selection.key(job)
    key["cases"] = _fingerprints.hashed(inputs.cases.fingerprint()) if given else None
  if name == RETRAINED and given:
    _selection.trainable(job, inputs.cases)
    if store.is_ranking(s.select):
      _selection.ranked(s.select, inputs.cases)
    if inputs.cases.origin_hashes is None:
      inputs.warnings.append(
        f"{s.cases} has no `origin_hashes`, so it cannot be checked that its cases "
        "were not made from test images."
      )
  elif name == RETRAINED:
    check_own_cases(job)
    after.append("fuzz")
    if store.is_ranking(s.select) and "fuzz" in job.workdir.stages:
      _selection.ranked(s.select, inputs.read_cases(job.path(store.CASES)))

  def run() -> dict[str, Any]:
    if name != RETRAINED:
      return retrain(job, name, start, [])
    found = inputs.cases if given else inputs.read_cases(job.path(store.CASES))
    chosen = found.split[_selection.rows(job, found, job.model(start))]
    _progress.log.info("  on %d of %d cases", len(chosen), len(found.split))
    return retrain(job, name, start, [chosen])

  _training.add_model(job, name, key, run, *after)
