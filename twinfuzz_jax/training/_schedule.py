"""Which images each training step takes, and at what rate."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from twinfuzz_jax import _errors, models
from twinfuzz_jax._runtime import _devices
from twinfuzz_jax.training import _augment, _optimizers

_SGD_RATE = 25  # As a multiple of Adam's, whose steps do not shrink with the gradient.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
  """How to train.

  By default the optimiser is Adam. Its rate warms up over the first twentieth of the
  steps, and decays along a cosine.

  Attributes:
    learning_rate: The peak. By default 2e-3, and 2e-4 for an imported model; in
      `harden`, the hardener's.
    batch_size: By default 64; in `harden`, 128.
    augment: Any of "crop" and "small_crop", which shift by up to an eighth and a
      sixteenth of each side, and "flip".
    chunk_size: Ignored with BatchNorm, whose batch is never split.
    optimizer: A function from the learning rate to an optax transformation, such as
      `optax.adamw`. Or a whole transformation, which brings its own rate and schedule.
    schedule: Any optax schedule: the rate at each step, in place of `learning_rate`.

  Example:
    >>> import functools, optax
    >>> sgd = functools.partial(optax.sgd, momentum=0.9)
    >>> steps = optax.piecewise_constant_schedule(0.1, {3000: 0.1, 4500: 0.1})
    >>> training.Recipe(optimizer=sgd, schedule=steps).epochs
    10
  """

  epochs: int = 10
  learning_rate: float | None = None
  batch_size: int | None = None
  augment: Sequence[str] = ()
  seed: int = 0
  chunk_size: int | None = None
  # The repr names checkpoints, so it must stay as it was without these two.
  optimizer: _optimizers.Optimizer | None = dataclasses.field(default=None, repr=False)
  schedule: Callable[[jax.Array], jax.typing.ArrayLike] | None = dataclasses.field(
    default=None, repr=False
  )

  def __post_init__(self) -> None:
    _errors.check_number("epochs", self.epochs, 0, whole=True)
    for name, least in (("learning_rate", 0), ("batch_size", 1), ("chunk_size", 1)):
      if (value := getattr(self, name)) is not None:
        _errors.check_number(name, value, least, whole=bool(least))
    _augment.check(self.augment)
    if self.schedule is not None and not callable(self.schedule):
      raise _errors.InputError(
        "`schedule=` must be a function from a step to its rate."
      )
    ways = (self.learning_rate, self.schedule, self._whole_optimizer or None)
    if sum(way is not None for way in ways) > 1:
      raise _errors.InputError(
        "Give the rate in one way: `learning_rate=`, `schedule=`, or inside a whole "
        "optax transformation. With the first two, pass a function of the rate as the "
        "optimiser, such as optax.adamw."
      )

  @property
  def _whole_optimizer(self) -> bool:
    return self.optimizer is not None and not callable(self.optimizer)


def has_peak_rate(recipe: Recipe) -> bool:
  """Whether `learning_rate` sets the rate, rather than a schedule or the optimiser."""
  return recipe.schedule is None and not recipe._whole_optimizer


def rate_of(recipe: Recipe, classifier: models.Classifier) -> float:
  default = 2e-3 if classifier.source_format == "builtin" else 2e-4
  default *= _SGD_RATE if _optimizers.is_sgd(recipe.optimizer) else 1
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
    if self.recipe.schedule:
      return np.array([self.recipe.schedule(n) for n in numbers], np.float32)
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
