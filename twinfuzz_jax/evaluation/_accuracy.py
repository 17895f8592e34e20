"""Predictions, and accuracies with their uncertainty."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from scipy import special

from twinfuzz_jax import data, kernels, models
from twinfuzz_jax._runtime import _chunks, _devices

_Z = 1.959964  # The normal quantile of a 95% interval.


class Accuracy(NamedTuple):
  """The number of images that are classified correctly, out of `size`.

  Example:
    >>> [round(end, 3) for end in evaluation.Accuracy(90, 100).interval]
    [0.826, 0.945]
  """

  correct: int
  size: int

  @classmethod
  def of(cls, right: np.ndarray) -> "Accuracy":
    return cls(int(np.count_nonzero(right)), len(right))

  @property
  def value(self) -> float:
    return self.correct / self.size if self.size else math.nan

  @property
  def interval(self) -> tuple[float, float]:
    """Wilson's 95% interval, for the sampling of images alone."""
    k, n = self.correct, self.size
    if not n:
      return 0.0, 1.0
    centre, reach = k + _Z**2 / 2, _Z * math.sqrt(k * (n - k) / n + _Z**2 / 4)
    low, high = ((centre + side * reach) / (n + _Z**2) for side in (-1, 1))
    return (low if k else 0.0), (high if k < n else 1.0)


class Change(NamedTuple):
  """One score before and after, on the same images.

  Attributes:
    before: The images that were right before.
    lost: Those of them that are wrong now.
    gained: The images that are right only now.
  """

  images: int
  before: int
  lost: int
  gained: int

  @classmethod
  def of(cls, before: np.ndarray, after: np.ndarray) -> "Change":
    flags = (before, before & ~after, after & ~before)
    return cls(len(before), *(int(np.count_nonzero(each)) for each in flags))

  @property
  def after(self) -> int:
    return self.before - self.lost + self.gained

  @property
  def difference(self) -> float:
    return (self.gained - self.lost) / max(self.images, 1)

  def interval(self, tests: int = 1) -> tuple[float, float]:
    """Agresti and Min's 95% interval of the difference.

    Bonferroni's correction widens it, so that so many such intervals hold together.
    """
    z = _Z if tests == 1 else -special.ndtri(0.025 / tests)
    n, net = self.images + 2, self.gained - self.lost
    reach = z * math.sqrt(self.gained + self.lost + 1 - net**2 / n) / n
    return float(net / n - reach), float(net / n + reach)


def paired_difference(a: np.ndarray, b: np.ndarray) -> tuple[float, float, float]:
  """`mean(a) - mean(b)` over the same images, and the ends of its interval."""
  change = Change.of(b, a)
  return change.difference, *change.interval()


# Labelled images -> each one's class, and its margin: above 0 if that class is wrong.
Judge = Callable[[data.Split], tuple[np.ndarray, np.ndarray]]


def _judge_one(
  classifier: models.Classifier, row: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
  with jax.default_matmul_precision(_devices.policy().judging_precision):
    logits = classifier(row[0])
    return kernels.top_class(logits), kernels.margin(logits, row[1])


def judge_by(classifier: models.Classifier, chunk_size: int | None) -> Judge:
  size = classifier.chunk_size if chunk_size is None else chunk_size
  placed = _chunks.on_every_device(classifier, jax.device_count())

  def judge(split: data.Split) -> tuple[np.ndarray, np.ndarray]:
    classifier.check_shape(split.image_shape)
    labels = np.zeros(len(split), np.int32) if split.labels is None else split.labels
    return _chunks.map_blocks(
      _judge_one,
      placed,
      lambda part: (split.take(part), labels[part]),
      len(split),
      size,
      "classifying",
    )

  return judge


def predict(
  classifier: models.Classifier,
  images: data.Split | np.ndarray,
  *,
  chunk_size: int | None = None,
) -> np.ndarray:
  """Each image's class, at the highest precision; -1 where a logit is not finite."""
  split = images if isinstance(images, data.Split) else data.from_arrays(images)
  return judge_by(classifier, chunk_size)(split)[0]
