"""The stages that make models: the twins, the retrained model and its control."""

from typing import Any

import numpy as np

from twinfuzz_jax import _errors, _files, _progress, data, repair, training
from twinfuzz_jax.pipeline import _facts
from twinfuzz_jax.pipeline._job import (
  CONTROL,
  RESISTANT,
  RETRAINED,
  VULNERABLE,
  Job,
  Stage,
)
from twinfuzz_jax.selection import _order
from twinfuzz_jax.store import _cases, _workdir
from twinfuzz_jax.training import _loop

_RECIPE = ("learning_rate", "train_batch_size", "augment")
_EXAMPLES, _EXAMPLES_FILE = "adversarial", "stages/adversarial.npz"


def _check_training(job: Job) -> None:
  _loop.check_trainable(job.inputs.model)
  job.inputs.recipe(1)


def add_model(job: Job, name: str, key: Any, run: Any, *after: str) -> None:
  """Plans the stage that trains a model by `run`, or else copies the user's."""
  title, rescued = f"Training the {name} model", f"{name}_last_good"

  def copy() -> dict[str, Any]:
    job.save(name, job.model(name), trained=False)
    return {"trained": False}

  def train() -> dict[str, Any]:
    try:
      return run()
    except training.DivergedError as error:
      job.save(rescued, error.classifier)
      raise _errors.InputError(
        f"{error} The last good weights are in {job.path(f'models/{rescued}')}."
      ) from error

  if run is None:
    job.add(
      Stage(name, f"Copying the {name} model", key, copy, after, [f"models/{name}"])
    )
  else:
    outputs = [f"models/{name}", f"models/{rescued}"]
    job.add(Stage(name, title, key, train, after, outputs))


def _add_examples(job: Job) -> None:
  inputs, s = job.inputs, job.settings

  def run() -> dict[str, Any]:
    examples = training.adversarial_examples(
      job.model(VULNERABLE),
      inputs.split("train"),
      inputs.budget,
      fraction=s.adversarial_fraction,
      seed=s.seed,
      chunk_size=s.chunk_size,
    )
    with _files.atomic(job.path(_EXAMPLES_FILE)) as partial:
      np.savez(partial, images=examples.stored.pixels, labels=examples.require_labels())
    return {"examples": len(examples)}

  key = job.facts.key("vulnerable", "eps", "norm", "adversarial_fraction")
  title = "Crafting FGSM and PGD examples"
  job.add(Stage(_EXAMPLES, title, key, run, [VULNERABLE], [_EXAMPLES_FILE]))


def _training_data(job: Job, with_examples: bool) -> list[data.Split]:
  examples = [_cases.read(job.path(_EXAMPLES_FILE)).split] if with_examples else []
  return [job.inputs.split("train"), *examples]


def add_twins(job: Job) -> None:
  """Trains both twins; or copies the user's, and derives what is missing."""
  inputs, s = job.inputs, job.settings

  def vulnerable() -> dict[str, Any]:
    recipe = inputs.recipe(s.epochs)
    job.save(VULNERABLE, training.train(inputs.model, inputs.split("train"), recipe))
    return {"trained": True}

  def resistant() -> dict[str, Any]:
    splits, recipe = _training_data(job, True), inputs.recipe(s.epochs)
    job.save(RESISTANT, training.train(job.model(VULNERABLE), splits, recipe))
    return {"trained": True}

  copied = job.facts.key("vulnerable", "fine_tune")
  if s.vulnerable:
    add_model(job, VULNERABLE, copied, None)
    add_model(job, RESISTANT, copied, None)
    return
  _check_training(job)
  trained = job.facts.key("vulnerable", "fine_tune", "epochs", *_RECIPE)
  if inputs.trains_twins:
    add_model(job, VULNERABLE, trained, vulnerable)
  else:
    add_model(job, VULNERABLE, copied, None)
  _add_examples(job)
  add_model(job, RESISTANT, trained, resistant, VULNERABLE, _EXAMPLES)


def add_start(job: Job) -> str:
  """Plans and names what repairs start from: the resistant twin, else the subject."""
  _check_training(job)
  if job.inputs.trains_twins or job.settings.vulnerable or job.has(RESISTANT):
    add_twins(job)
  return RESISTANT if job.has(RESISTANT) else job.subject


def scored_split_error(source: object) -> _errors.InputError:
  return _errors.InputError(
    f"The cases of {source} come from the test split, and training on them would "
    "falsify every score. Fuzz with --seed_split=train."
  )


def _chosen(job: Job, cases: _cases.StoredCases) -> data.Split:
  """The cases to train on: the selection, less any from the validation share."""
  inputs, s, count = job.inputs, job.settings, len(cases.split)
  scored = inputs.dataset.test
  if inputs.dataset.whole is None:  # Also the images that --test_size leaves out.
    scored = data.Split(scored.stored, np.arange(len(scored.stored.pixels)), None)
  # Public sets hold a few images twice; a training image is never held out.
  foreign = cases.rows_in(inputs.stored_split("train")) < 0
  # Bare indices tell the splits apart only where there is one stored split.
  comparable = cases.origin_hashes is not None or inputs.dataset.whole is not None
  if comparable and foreign.any() and (foreign & cases.made_from(scored)).any():
    raise scored_split_error(cases.path)
  rows = np.arange(count)
  if s.select_size is not None or _order.is_ranking(s.select):
    rows = _order.order(s.select, count, s.seed)
  rows = rows[~(foreign & cases.made_from(inputs.validation))[rows]]
  size = s.select_size
  return cases.split[rows[: round(size * count) if isinstance(size, float) else size]]


def add_retraining(job: Job, name: str) -> None:
  """Fine-tunes on cases (RETRAINED), or on none (CONTROL)."""
  inputs, s = job.inputs, job.settings
  if (start := add_start(job)) == RESISTANT:
    _add_examples(job)
  names, after = ["vulnerable", "retrain_epochs", *_RECIPE], [start, _EXAMPLES]
  own: dict[str, Any] = {"start": start}
  given = name == RETRAINED and job.cases_given
  if name == RETRAINED:
    names += ["select", "select_size"]
    own["cases"] = _facts.hashed(inputs.cases.fingerprint()) if given else None
    if not _order.is_ranking(s.select):
      _order.order(s.select, 0, 0)
    if given:
      _chosen(job, inputs.cases)
      if inputs.cases.origin_hashes is None:
        inputs.warnings.append(
          f"{s.cases} has no `origin_hashes`, so it cannot be checked that its cases "
          "were not made from test images."
        )
    elif not job.has("fuzz"):
      raise _errors.InputError(
        "There are no cases to retrain on. Run `twinfuzz fuzz` in this --workdir "
        "first, or give --cases (none for the control)."
      )
    elif s.seed_split == "test":
      raise scored_split_error("--seed_split=test")
    else:
      after.append("fuzz")

  def run() -> dict[str, Any]:
    cases = None
    if name != CONTROL:
      found = inputs.cases if given else inputs.read_cases(job.path(_workdir.CASES))
      cases = _chosen(job, found)
      _progress.log.info("  on %d of %d cases", len(cases), len(found.split))
    splits = _training_data(job, start == RESISTANT)
    recipe = inputs.recipe(s.retrain_epochs)
    job.save(name, repair.retrain(job.model(start), splits, cases, recipe))
    return {"trained": True, "start": start, "cases": len(cases or ())}

  add_model(job, name, job.facts.key(*names, **own), run, *after)
