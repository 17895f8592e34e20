"""Which images each training step takes, and at what rate."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from twinfuzz_jax import _errors, models
from twinfuzz_jax._runtime import _devices
from twinfuzz_jax.training import _augment


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
  """How to train with Adam.

  The rate warms up over the first twentieth of the steps, and decays along a cosine.

  Attributes:
    learning_rate: By default 2e-3, and 2e-4 for an imported model; in `harden`, the
      hardener's.
    batch_size: By default 64; in `harden`, 128.
    augment: Any of "crop" and "flip".
    chunk_size: Ignored with BatchNorm, whose batch is never split.
  """

  epochs: int = 10
  learning_rate: float | None = None
  batch_size: int | None = None
  augment: Sequence[str] = ()
  seed: int = 0
  chunk_size: int | None = None

  def __post_init__(self) -> None:
    _errors.check_number("epochs", self.epochs, 0, whole=True)
    for name, least in (("learning_rate", 0), ("batch_size", 1), ("chunk_size", 1)):
      if (value := getattr(self, name)) is not None:
        _errors.check_number(name, value, least, whole=bool(least))
    _augment.check(self.augment)


def rate_of(recipe: Recipe, classifier: models.Classifier) -> float:
  default = 2e-3 if classifier.source_format == "builtin" else 2e-4
  return default if recipe.learning_rate is None else recipe.learning_rate


def batch_size_of(recipe: Recipe) -> int:
  return recipe.batch_size or 64


class Call(NamedTuple):
  """The S steps of one call to the device, of which the first `taken` count."""

  rows: np.ndarray  # [S, B]
  weights: np.ndarray  # [S, B]: each row's share of the loss, zero for padding.
  rates: np.ndarray  # [S]
  numbers: np.ndarray  # [S], counted from the start of training.
  taken: int
  seed: np.uint32


class Schedule:
  """Each step's rows and rate. They follow from its number, so training can resume."""

  def __init__(self, classifier: models.Classifier, count: int, recipe: Recipe) -> None:
    if not count:
      raise _errors.InputError("There are no images to train on.")
    self.recipe, self._count = recipe, count
    self.chunk_size = recipe.chunk_size or classifier.chunk_size
    self.batch_size = min(batch_size_of(recipe), count)
    self.rate = rate_of(recipe, classifier)
    self.per_epoch = math.ceil(count / self.batch_size)
    self.total = recipe.epochs * self.per_epoch
    self._per_call = _devices.policy().steps_per_call(
      self.batch_size * classifier.multiply_adds,
      self.batch_size * math.prod(classifier.input_shape),
    )

  def _rates(self, numbers: np.ndarray) -> np.ndarray:
    warm_up = np.minimum((numbers + 1) / max(self.total / 20, 1), 1)
    decay = (1 + np.cos(np.pi * numbers / self.total)) / 2
    return (self.rate * warm_up * decay).astype(np.float32)

  def calls(self, done: int) -> Iterator[Call]:
    """The calls after the first `done` steps."""
    per_epoch, size, seed = self.per_epoch, self.batch_size, self.recipe.seed
    # The last batch is filled up with images of no weight.
    real = np.arange(per_epoch * size).reshape(-1, size) < self._count
    for epoch in range(done // per_epoch, self.recipe.epochs):
      order = np.random.default_rng([seed, epoch]).permutation(self._count)
      order = np.resize(order, real.shape)
      for first in range(max(done - epoch * per_epoch, 0), per_epoch, self._per_call):
        batches = np.minimum(first + np.arange(self._per_call), per_epoch - 1)
        numbers = epoch * per_epoch + batches
        weights = real[batches] / np.float32(size)
        taken = min(self._per_call, per_epoch - first)
        rates = self._rates(numbers)
        yield Call(order[batches], weights, rates, numbers, taken, np.uint32(seed))
