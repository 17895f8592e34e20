"""Trains a classifier: feeds its steps, and keeps the last good weights."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from twinfuzz_jax import _errors, attacks, data, models
from twinfuzz_jax._runtime import _chunks, _resume
from twinfuzz_jax.training import _loop, _schedule, _steps
from twinfuzz_jax.training._schedule import Recipe


class DivergedError(_errors.InputError):
  """The loss became NaN or infinite. `classifier` has the last good weights."""

  def __init__(self, message: str, classifier: models.Classifier) -> None:
    super().__init__(message)
    self.classifier = classifier


def check_trainable(classifier: models.Classifier, *splits: data.Split) -> None:
  if not classifier.params:
    raise _errors.InputError(
      "This model has no trainable weights, so it can be neither retrained nor given "
      "a twin. Provide a module that holds its weights. To fuzz it as it is, choose "
      "a `fuzzer=` that needs no twin, such as none, or give a second model as "
      "`vulnerable=`."
    )
  for split in splits:
    attacks.check_inputs(classifier, split.image_shape, split.require_labels())


def _gather(
  splits: Sequence[data.Split], rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
  """The images and labels at `rows` of the splits laid end to end."""
  if len(splits) == 1:
    return splits[0].take(rows), splits[0].require_labels()[rows]
  images = np.empty((*rows.shape, *splits[0].image_shape), np.float32)
  labels = np.empty(rows.shape, np.int32)
  for split in splits:
    here = (rows >= 0) & (rows < len(split))
    images[here] = split.take(rows[here])
    labels[here] = split.require_labels()[rows[here]]
    rows = rows - len(split)
  return images, labels


class Batches(NamedTuple):
  """The data of one call of S steps. Each device has only its own rows."""

  call: _schedule.Call  # On the host.
  images: jax.Array  # [S, B, H, W, C]
  labels: jax.Array  # [S, B]


def run_schedule(
  step: Callable[[_steps.State, Batches], tuple[_steps.State, _loop.Report]],
  state: _steps.State,
  splits: Sequence[data.Split],
  schedule: _schedule.Schedule,
  description: str = "training",
  rate_name: str = "`learning_rate=`",
) -> Iterator[_steps.State]:
  """Yields the state, on the devices, after each of the schedule's remaining calls."""
  devices = _steps.mesh(state.classifier, schedule.batch_size, schedule.chunk_size)
  good = latest = state.classifier

  def diverged(done: int) -> DivergedError:
    cause = f"value of {rate_name} ({schedule.rate:g})"
    return DivergedError(
      f"The loss or the weights stopped being finite in epoch "
      f"{done // schedule.per_epoch + 1}. The likely cause is too high a "
      f"{cause if _schedule.has_peak_rate(schedule.recipe) else 'learning rate'}.",
      on_default_device(good),
    )

  batches = (
    Batches(call, *_chunks.put(_gather(splits, call.rows), devices, axis=1))
    for call in schedule.calls(state.done)
  )
  for new in _loop.run(
    step,
    state,
    batches,
    devices,
    description=description,
    loss_name="loss",
    done=state.done,
    total=schedule.total,
    diverged=diverged,
  ):
    # Weights count as good only once they have given a finite loss.
    good, latest = latest, new.classifier
    yield new


def ends_epoch(state: _steps.State, count: int, recipe: Recipe) -> bool:
  return state.done % math.ceil(count / _schedule.batch_size_of(recipe)) == 0


def on_default_device(classifier: models.Classifier) -> models.Classifier:
  """A copy that is not tied to training's devices, so that any program can take it."""
  return jax.device_put(jax.device_get(classifier))


def training_states(
  state: _steps.State, splits: Sequence[data.Split], recipe: Recipe
) -> Iterator[_steps.State]:
  """Trains on from `state`, yielding the whole state every few steps."""
  check_trainable(state.classifier, *splits)
  schedule = _schedule.Schedule(state.classifier, sum(map(len, splits)), recipe)
  devices = _steps.mesh(state.classifier, schedule.batch_size, schedule.chunk_size)

  def step(state: _steps.State, batches: Batches) -> tuple[_steps.State, _loop.Report]:
    return _steps.steps(
      state,
      _chunks.put(batches.call, devices),
      batches.images,
      batches.labels,
      augment=tuple(recipe.augment),
      chunk_size=schedule.chunk_size,
      optimizer=recipe.optimizer,
    )

  return run_schedule(step, state, splits, schedule)


def checkpoint_inputs(splits: Sequence[data.Split], recipe: Recipe) -> list[str]:
  """Tells apart two trainings from one start. The chunk size may change on resuming."""
  settings = dataclasses.replace(recipe, augment=tuple(recipe.augment), chunk_size=None)
  # A function's address differs from one process to the next.
  functions = [
    re.sub(r" at 0x\w+", "", repr(each))
    for each in (recipe.optimizer, recipe.schedule)
    if each is not None
  ]
  return [repr(settings), *(split.fingerprint() for split in splits), *functions]


def train(
  classifier: models.Classifier,
  splits: data.Split | Sequence[data.Split],
  recipe: Recipe | None = None,
) -> models.Classifier:
  """Trains a fresh or trained model on labelled splits, shuffled together.

  Raises:
    DivergedError: The loss or the weights stopped being finite.

  Example:
    >>> trained = training.train(model, split, training.Recipe(epochs=0))
    >>> trained.input_shape
    (28, 28, 1)
  """
  splits = [splits] if isinstance(splits, data.Split) else splits
  recipe, count = recipe or Recipe(), sum(map(len, splits))
  identity = ("training", classifier, count, recipe.epochs, recipe.seed)
  inputs = functools.partial(checkpoint_inputs, splits, recipe)
  with _resume.loop(*identity, inputs=inputs) as slot:
    state = slot.restore(_steps.initial_state(classifier, recipe.optimizer))
    for state in training_states(state, splits, recipe):  # noqa: B020
      slot.offer(state, milestone=ends_epoch(state, count, recipe))
  return on_default_device(state.classifier)
