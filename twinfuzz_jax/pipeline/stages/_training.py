"""The stages that make the twins, and what all stages that train have in common."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from twinfuzz_jax import _errors, _files, data, store, training
from twinfuzz_jax.pipeline.engine import RESISTANT, VULNERABLE, Job, Key, Stage

RECIPE = ("learning_rate", "train_batch_size", "augment", "optimizer")
EXAMPLES, _EXAMPLES_FILE = "adversarial", "stages/adversarial.npz"


def _check_training(job: Job) -> None:
  training.check_trainable(job.inputs.model)
  job.methods.recipe(1)
  job.inputs.require_training_images()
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
  key: Key,
  train: Callable[[Job], store.SavedModel],
  after: Sequence[str] = (),
  *,
  due: Callable[[], bool] | None = None,
  covered: Sequence[str] = (),
  verb: str = "Training",
) -> None:
  """Plans a stage that trains a model. If it diverges, the last good one is saved."""
  rescued = f"{name}_last_good"

  def run(job: Job) -> store.SavedModel:
    try:
      return train(job)
    except training.DivergedError as error:
      job.save(rescued, error.classifier)
      raise _errors.InputError(
        f"{error} The last good weights are in {job.path(f'models/{rescued}')}."
      ) from error

  title, outputs = f"{verb} the {name} model", [f"models/{name}", f"models/{rescued}"]
  job.add(Stage(name, title, key, run, after, outputs, due, covered))


def _copy(job: Job, name: str) -> store.SavedModel:
  job.save(name, job.model(name), trained=False)
  return {"trained": False}


def _add_copy(job: Job, name: str) -> None:
  """Plans a copy of the user's own model, under a twin's name."""
  key, run = job.keys.of("vulnerable", "fine_tune"), functools.partial(_copy, name=name)
  title = f"Copying your model to models/{name}"
  job.add(Stage(name, title, key, run, [], [f"models/{name}"]))


def _craft_examples(job: Job) -> dict[str, int]:
  s = job.settings
  examples = training.adversarial_examples(
    job.model(VULNERABLE),
    job.inputs.split("train"),
    job.methods.budget,
    fraction=s.adversarial_fraction,
    seed=s.seed,
    chunk_size=s.chunk_size,
  )
  with _files.atomic(job.path(_EXAMPLES_FILE)) as partial:
    np.savez(partial, images=examples.stored.pixels, labels=examples.require_labels())
  return {"examples": len(examples)}


def add_examples(job: Job) -> None:
  key = job.keys.of("vulnerable", "eps", "norm", "adversarial_fraction")
  title = "Crafting FGSM and PGD examples" if job.settings.adversarial_fraction else ""
  job.add(Stage(EXAMPLES, title, key, _craft_examples, [VULNERABLE], [_EXAMPLES_FILE]))


def training_data(job: Job) -> list[data.Split]:
  """The training images, and any adversarial examples of the resistant twin."""
  splits = [job.inputs.split("train")]
  if job.has(EXAMPLES):
    splits.append(store.read_cases(job.path(_EXAMPLES_FILE)).split)
  return splits


def _train_vulnerable(job: Job) -> store.SavedModel:
  inputs, recipe = job.inputs, job.methods.recipe(job.settings.epochs)
  job.save(VULNERABLE, training.train(inputs.model, inputs.split("train"), recipe))
  return {"trained": True}


def _train_resistant(job: Job) -> store.SavedModel:
  model, recipe = job.model(VULNERABLE), job.methods.recipe(job.settings.epochs)
  if trained := job.settings.adversarial_fraction > 0:
    model = training.train(model, training_data(job), recipe)
  job.save(RESISTANT, model, trained=trained or job.inputs.trains_twins)
  return {"trained": trained}


def add_twins(job: Job) -> None:
  """Trains both twins; or copies the user's, and derives what is missing."""
  if job.settings.vulnerable:
    _add_copy(job, VULNERABLE)
    _add_copy(job, RESISTANT)
    return
  _check_training(job)
  key = job.keys.of("vulnerable", "fine_tune", "epochs", *RECIPE)
  if job.inputs.trains_twins:
    add_model(job, VULNERABLE, key, _train_vulnerable)
  else:
    _add_copy(job, VULNERABLE)
  add_examples(job)
  verb = "Training" if job.settings.adversarial_fraction else "Copying"
  add_model(job, RESISTANT, key, _train_resistant, [VULNERABLE, EXAMPLES], verb=verb)


def add_start(job: Job) -> str:
  """Plans and names what repairs start from: the resistant twin, else the subject."""
  _check_training(job)
  if job.inputs.trains_twins or job.settings.vulnerable or job.has(RESISTANT):
    add_twins(job)
  return RESISTANT if job.has(RESISTANT) else job.subject
