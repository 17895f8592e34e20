"""Checks a trained model, or stored cases, against the data."""

import numpy as np

from twinfuzz_jax import _errors, data, models, store


def is_numbered(class_names: tuple[str, ...]) -> bool:
  return class_names == tuple(map(str, range(len(class_names))))


def is_near_chance(accuracy: float, model: models.Classifier) -> bool:
  chance = 1 / model.num_classes
  return accuracy <= chance + 0.15 * (1 - chance)


def _counts_from_one(model: models.Classifier, dataset: data.Dataset) -> bool:
  labels = np.concatenate([s.require_labels() for s in (dataset.train, dataset.test)])
  return (labels.min(), labels.max()) == (1, model.num_classes)


def _about_other_classes(model: models.Classifier, count: int) -> str:
  """What to do about data with `count` classes, which is not the model's number."""
  advice = (
    "List all the model's classes in order with --class_names"
    if count < model.num_classes
    else "Remove the classes that the model does not know from the data"
  )
  if model.source_format in ("builtin", "hub"):
    return f"{advice}, or train it on the data's with `twinfuzz train --fine_tune`."
  return f"{advice}, or give it a new last layer in its own framework."


def fitted(
  model: models.Classifier, dataset: data.Dataset, is_ordered: bool, warnings: list[str]
) -> models.Classifier:
  """The model with the data's class names. `is_ordered`: the user gave their order."""
  shape, names = dataset.train.image_shape, dataset.class_names
  if model.input_shape != shape:
    raise _errors.InputError(
      f"The model takes images of shape {model.input_shape}, but the data's are "
      f"{shape}. Pass --image_size={'x'.join(map(str, model.input_shape))} to "
      "convert them, or --layout if their channels come first."
    )
  counts = f"The model has {model.num_classes} classes and the data {len(names)}"
  if names and len(names) != model.num_classes:
    if is_numbered(names) and _counts_from_one(model, dataset):
      raise _errors.InputError(
        f"The labels run from 1 to {model.num_classes}, and the model's classes from "
        f"0 to {model.num_classes - 1}. Subtract 1 from every label."
      )
    if len(names) > model.num_classes or not is_numbered(names):
      raise _errors.InputError(
        f"{counts}, so labels would be out of range or mismatched. "
        + _about_other_classes(model, len(names))
      )
    warnings.append(f"{counts}; label k is taken to mean its output k.")
  own = model.class_names
  if own != names and set(own) == set(names) and not is_ordered:
    raise _errors.InputError(
      f"A model orders its classes as {', '.join(own[:5])}, ... and the labels here "
      f"are {', '.join(names[:5])}, ... Score it alone, as the --model of a new "
      "--workdir. Only if it really has the second order, give that as --class_names."
    )
  return model if is_numbered(names) else model.replace(class_names=names)


def check_class_order(cases: store.StoredCases, dataset: data.Dataset) -> None:
  """A file of cases holds no class names, but its origins show their order."""
  for split in (dataset.train, dataset.test):
    rows = cases.rows_in(split)
    ours, theirs = split.require_labels()[rows], cases.split.require_labels()
    if np.count_nonzero((ours != theirs)[rows >= 0]) > len(rows) / 2:
      raise _errors.InputError(
        f"Most labels of {cases.path} are not those of their origins here, so its "
        "classes are in another order. Fuzz again with this model and --class_names."
      )
