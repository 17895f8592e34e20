"""The stages that make models: the twins, and what others share."""

from typing import Any

import numpy as np

from twinfuzz_jax import _errors, _files, data, store, training
from twinfuzz_jax.pipeline.engine._job import RESISTANT, VULNERABLE, Job, Stage

RECIPE = ("learning_rate", "train_batch_size", "augment")
EXAMPLES, _EXAMPLES_FILE = "adversarial", "stages/adversarial.npz"


def _check_training(job: Job) -> None:
  training.check_trainable(job.inputs.model)
  job.inputs.recipe(1)
  labels = job.inputs.dataset.train.labels
  if labels is not None and len(present := np.unique(labels)) == 1:
    raise _errors.InputError(
      f"Every training image has the label {job.inputs.class_names[present[0]]}, and a "
      "classifier needs two classes or more to learn from. Check the labels and "
      "--train_size."
    )


def add_model(
  job: Job,
  name: str,
  key: Any,
  run: Any,
  *after: str,
  due: Any = None,
  verb: str = "Training",
) -> None:
  """Plans the stage that trains a model by `run`, or else copies the user's."""
  title, rescued = f"{verb} the {name} model", f"{name}_last_good"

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
    job.add(Stage(name, title, key, train, after, outputs, due))


def add_examples(job: Job) -> None:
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
  title = "Crafting FGSM and PGD examples" if s.adversarial_fraction else ""
  job.add(Stage(EXAMPLES, title, key, run, [VULNERABLE], [_EXAMPLES_FILE]))


def training_data(job: Job, with_examples: bool) -> list[data.Split]:
  examples = [store.read_cases(job.path(_EXAMPLES_FILE)).split] if with_examples else []
  return [job.inputs.split("train"), *examples]


def add_twins(job: Job) -> None:
  """Trains both twins; or copies the user's, and derives what is missing."""
  inputs, s = job.inputs, job.settings

  def vulnerable() -> dict[str, Any]:
    recipe = inputs.recipe(s.epochs)
    job.save(VULNERABLE, training.train(inputs.model, inputs.split("train"), recipe))
    return {"trained": True}

  def resistant() -> dict[str, Any]:
    model = job.model(VULNERABLE)
    if trained := s.adversarial_fraction > 0:
      model = training.train(model, training_data(job, True), inputs.recipe(s.epochs))
    job.save(RESISTANT, model, trained=trained or inputs.trains_twins)
    return {"trained": trained}

  copied = job.facts.key("vulnerable", "fine_tune")
  if s.vulnerable:
    add_model(job, VULNERABLE, copied, None)
    add_model(job, RESISTANT, copied, None)
    return
  _check_training(job)
  trained = job.facts.key("vulnerable", "fine_tune", "epochs", *RECIPE)
  if inputs.trains_twins:
    add_model(job, VULNERABLE, trained, vulnerable)
  else:
    add_model(job, VULNERABLE, copied, None)
  add_examples(job)
  verb = "Training" if s.adversarial_fraction else "Copying"
  add_model(job, RESISTANT, trained, resistant, VULNERABLE, EXAMPLES, verb=verb)


def add_start(job: Job) -> str:
  """Plans and names what repairs start from: the resistant twin, else the subject."""
  _check_training(job)
  if job.inputs.trains_twins or job.settings.vulnerable or job.has(RESISTANT):
    add_twins(job)
  return RESISTANT if job.has(RESISTANT) else job.subject
