"""Finds the order of a model's classes, where its file does not name them.

People put 2 before 10 and ignore capitals. Keras and torchvision number class folders
by Python's `sorted()`, which does neither.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from twinfuzz_jax import data, evaluation, models

_MULTIPLY_ADDS = 10**11  # For one look at a model: some seconds on a CPU.
_SIGNIFICANCE = 0.05


def quick_sample(model: models.Classifier, split: data.Split) -> data.Split:
  """As many images as the model classifies in a few seconds."""
  return split.first(min(max(_MULTIPLY_ADDS // max(model.multiply_adds, 1), 16), 256))


class Comparison(NamedTuple):
  """A model's right answers under two orders, on images whose label they dispute."""

  present: tuple[str, ...]
  other: tuple[str, ...]
  present_right: int
  other_right: int
  images: int

  @property
  def best(self) -> tuple[str, ...]:
    return self.other if self.other_right > self.present_right else self.present

  @property
  def is_clear(self) -> bool:
    """Whether a sign test puts the difference beyond chance."""
    fewer, more = sorted((self.present_right, self.other_right))
    return bool(more and special.bdtr(fewer, fewer + more, 0.5) < _SIGNIFICANCE)

  def __str__(self) -> str:
    pairs = [(a, b) for a, b in zip(self.present, self.other, strict=True) if a != b]
    present, other = map(data.listed, zip(*pairs, strict=True))
    return (
      f"Of {self.images} images that tell two orders of the classes apart, the model "
      f"gets {self.present_right} right as ({present}) and {self.other_right} as "
      f"({other})."
    )


def other_order(names: Sequence[str]) -> tuple[str, ...] | None:
  """The `sorted()` order or else the natural one, whichever is not the present one."""
  orders = (tuple(sorted(names)), tuple(sorted(names, key=data.natural_order)))
  return next((order for order in orders if order != tuple(names)), None)


def compare(
  model: models.Classifier, dataset: data.Dataset, chunk_size: int | None
) -> Comparison | None:
  """Tries both orders on training images; None if there is only one to try."""
  names, train = dataset.class_names, dataset.train or dataset.test
  fits = model.input_shape == train.image_shape and len(names) <= model.num_classes
  if train.labels is None or not fits or not (other := other_order(names)):
    return None
  place = {name: label for label, name in enumerate(other)}
  moved = np.array([place[name] for name in names])
  disputed = train[moved[train.labels] != train.labels]
  if not disputed:
    return None
  part = quick_sample(model, disputed)
  predictions, labels = (
    evaluation.predict(model, part, chunk_size=chunk_size),
    part.labels,
  )
  right = (int(np.sum(predictions == each)) for each in (labels, moved[labels]))
  return Comparison(names, other, next(right), next(right), len(part))
