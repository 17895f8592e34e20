"""The host's side of training: shuffling, the schedule and progress."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors, _progress, data, models
from twinfuzz_jax.attacks import _driver
from twinfuzz_jax.training import _augment, _steps

_MULTIPLY_ADDS_PER_CALL = 2e9  # Small models take many steps in one call.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
  """How to train: Adam, its rate rising for a twentieth of the steps, then a cosine."""

  epochs: int = 10
  learning_rate: float = 2e-3
  batch_size: int = 64
  augment: Sequence[str] = ()  # Any of "crop" and "flip".
  seed: int = 0
  chunk_size: int | None = None  # Ignored with BatchNorm, whose batch is never split.

  def __post_init__(self) -> None:
    _errors.check_number("epochs", self.epochs, 0, whole=True)
    _errors.check_number("learning_rate", self.learning_rate, 0)
    _errors.check_number("batch_size", self.batch_size, 1, whole=True)
    if self.chunk_size is not None:
      _errors.check_number("chunk_size", self.chunk_size, 1, whole=True)
    _augment.check(self.augment)


def check_trainable(classifier: models.Classifier) -> None:
  if not classifier.params:
    raise _errors.InputError(
      "This model has no trainable weights, so it can be neither retrained nor given "
      "a twin. Provide a module that holds its weights, or a second model as "
      "--vulnerable."
    )


def _schedule(recipe: Recipe, total: int) -> np.ndarray:
  done = np.arange(total)
  warm_up = np.minimum((done + 1) / max(total / 20, 1), 1)
  rates = recipe.learning_rate * warm_up * (1 + np.cos(np.pi * done / total)) / 2
  return rates.astype(np.float32)


def _gather(
  splits: Sequence[data.Split], rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
  """The images and labels at `rows` of the splits laid end to end."""
  images = np.empty((*rows.shape, *splits[0].image_shape), np.float32)
  labels = np.empty(rows.shape, np.int32)
  for split in splits:
    here = (rows >= 0) & (rows < len(split))
    images[here] = split.take(rows[here])
    labels[here] = split.require_labels()[rows[here]]
    rows = rows - len(split)
  return images, labels


def epochs(
  classifier: models.Classifier, splits: Sequence[data.Split], recipe: Recipe
) -> Iterator[_steps.State]:
  """Trains, yielding the whole state after each epoch."""
  check_trainable(classifier)
  for split in splits:
    _driver.check_inputs(classifier, split.image_shape, split.require_labels())
  count = sum(map(len, splits))
  if not count:
    raise _errors.InputError("There are no images to train on.")
  size = min(recipe.batch_size, count)
  per_epoch = math.ceil(count / size)
  cost = max(classifier.multiply_adds, 100 * math.prod(classifier.input_shape))
  per_call = int(np.clip(_MULTIPLY_ADDS_PER_CALL / (cost * size), 1, 32))
  rates = _schedule(recipe, recipe.epochs * per_epoch)
  # The last batch is filled up with images of no weight.
  weights = (np.arange(per_epoch * size) < count).reshape(-1, size) / np.float32(size)

  state = _steps.start(classifier)
  with _progress.bar("training", len(rates), "steps") as bar:
    for epoch in range(recipe.epochs):
      order = np.random.default_rng([recipe.seed, epoch]).permutation(count)
      order = np.resize(order, (per_epoch, size))
      for first in range(0, per_epoch, per_call):
        taken = min(per_call, per_epoch - first)
        batches = np.minimum(first + np.arange(per_call), per_epoch - 1)
        numbers = epoch * per_epoch + batches
        state, loss = _steps.steps(
          # From the host each time: a changed placement would compile again.
          jax.device_get(state),
          _steps.Batch(*_gather(splits, order[batches]), weights[batches]),
          rates[numbers],
          numbers,
          taken,
          np.uint32(recipe.seed),
          augment=tuple(recipe.augment),
          chunk_size=recipe.chunk_size or classifier.chunk_size,
        )
        if not np.isfinite(loss):
          raise _errors.InputError(
            f"The training loss became {float(loss)} in epoch {epoch + 1}. The likely "
            f"cause is too high a --learning_rate ({recipe.learning_rate:g})."
          )
        bar.set_postfix_str(f"loss {loss / taken:.3f}", refresh=False)
        bar.update(taken)
      yield state


def train(
  classifier: models.Classifier,
  splits: data.Split | Sequence[data.Split],
  recipe: Recipe | None = None,
) -> models.Classifier:
  """Trains a fresh or trained model on labelled splits, shuffled together."""
  splits = [splits] if isinstance(splits, data.Split) else splits
  for state in epochs(classifier, splits, recipe or Recipe()):
    classifier = state.classifier
  return jax.tree.map(jnp.asarray, jax.device_get(classifier))
