"""The host's side of training: feeding the steps, and watching the loss."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors, attacks, data, models
from twinfuzz_jax._runtime import _progress, _resume
from twinfuzz_jax.training import _schedule, _steps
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
      "a twin. Provide a module that holds its weights. To fuzz it as it is, run "
      "`twinfuzz fuzz` with a --fuzzer that needs no twin, such as none, or with a "
      "second model as --vulnerable."
    )
  for split in splits:
    attacks.check_inputs(classifier, split.image_shape, split.require_labels())


def gather(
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


def follow(
  schedule: _schedule.Schedule,
  state: _steps.State,
  advance: Callable[[_steps.State, _schedule.Call], tuple[_steps.State, jax.Array]],
  description: str,
  flag: str = "learning_rate",
) -> Iterator[_steps.State]:
  """Yields the state after each of the schedule's remaining calls."""
  # From the host each time: a changed placement would compile again.
  state = jax.device_get(state)
  good = state.classifier
  with _progress.bar(description, schedule.total, "steps") as bar:
    bar.update(state.done)
    for call in schedule.calls(state.done):
      new, loss = jax.device_get(advance(state, call))
      if not all(np.isfinite(a).all() for a in (loss, *new.classifier.params.values())):
        raise DivergedError(
          f"The loss or the weights stopped being finite in epoch "
          f"{state.done // schedule.per_epoch + 1}. The likely cause is too high a "
          f"--{flag} ({schedule.rate:g}).",
          on_device(good),
        )
      good, state = state.classifier, new  # Those weights have given a finite loss.
      bar.set_postfix_str(f"loss {loss / call.taken:.3f}", refresh=False)
      bar.update(call.taken)
      _progress.record(state.done, loss=loss / call.taken)
      yield state


def ends_epoch(state: _steps.State, count: int, recipe: Recipe) -> bool:
  return state.done % math.ceil(count / _schedule.batch_size_of(recipe)) == 0


def on_device(classifier: models.Classifier) -> models.Classifier:
  return jax.tree.map(jnp.asarray, jax.device_get(classifier))


def states(
  state: _steps.State, splits: Sequence[data.Split], recipe: Recipe
) -> Iterator[_steps.State]:
  """Trains on from `state`, yielding the whole state every few steps."""
  classifier = state.classifier
  check_trainable(classifier, *splits)

  def advance(
    state: _steps.State, call: _schedule.Call
  ) -> tuple[_steps.State, jax.Array]:
    return _steps.steps(
      state,
      call,
      *gather(splits, call.rows),
      augment=tuple(recipe.augment),
      chunk_size=recipe.chunk_size or classifier.chunk_size,
    )

  schedule = _schedule.Schedule(classifier, sum(map(len, splits)), recipe)
  return follow(schedule, state, advance, "training")


def inputs_of(splits: Sequence[data.Split], recipe: Recipe) -> list[str]:
  """Tells apart two trainings from one start. The chunk size may change on resuming."""
  steering = dataclasses.replace(recipe, augment=tuple(recipe.augment), chunk_size=None)
  return [repr(steering), *(split.fingerprint() for split in splits)]


def train(
  classifier: models.Classifier,
  splits: data.Split | Sequence[data.Split],
  recipe: Recipe | None = None,
) -> models.Classifier:
  """Trains a fresh or trained model on labelled splits, shuffled together."""
  splits = [splits] if isinstance(splits, data.Split) else splits
  recipe, count = recipe or Recipe(), sum(map(len, splits))
  identity = ("training", classifier, count, recipe.epochs, recipe.seed)
  with _resume.loop(*identity, inputs=lambda: inputs_of(splits, recipe)) as slot:
    state = slot.restore(_steps.start(classifier))
    for state in states(state, splits, recipe):  # noqa: B020
      slot.offer(state, milestone=ends_epoch(state, count, recipe))
  return on_device(state.classifier)
