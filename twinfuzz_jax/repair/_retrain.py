"""Fine-tuning on cases."""

from collections.abc import Sequence

from twinfuzz_jax import data, fuzzing, models, training


def retrain(
  classifier: models.Classifier,
  splits: data.Split | Sequence[data.Split],
  cases: fuzzing.Cases | data.Split | None,
  recipe: training.Recipe | None = None,
) -> models.Classifier:
  """Fine-tunes a model on its training data plus cases, under their origins' labels.

  Args:
    classifier: The model to start from.
    splits: What it was trained on; for a resistant twin, with its adversarial
      examples, which it would otherwise forget.
    cases: None gives the control: the same fine-tuning with nothing added.
    recipe: How to train; by default five epochs.

  Example:
    >>> dry_run = training.Recipe(epochs=0)
    >>> repair.retrain(model, split[:24], split[24:], dry_run).input_shape
    (28, 28, 1)
  """
  splits = [splits] if isinstance(splits, data.Split) else list(splits)
  if isinstance(cases, fuzzing.Cases):
    cases = data.from_arrays(cases.images, cases.labels)
  if cases is not None:
    splits.append(cases)
  return training.train(classifier, splits, recipe or training.Recipe(epochs=5))
