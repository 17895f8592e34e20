"""Small parts that several published methods have in common."""

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors, data, evaluation, fuzzing, models, training

CLASS_CHANGE = fuzzing.Filter(
  "class_change",
  lambda observation: observation.logits.argmax() != observation.target,
  remedy="Raise `eps=`, or the fuzzer's setting step_size.",
)
_HELPER_IMAGES = 20_000


def within(limit: float) -> fuzzing.Filter:
  """Passes images nearer their origin than this share of its L2 length."""
  return fuzzing.Filter(
    "relative_distance", lambda child: child.relative_distance < limit
  )


def class_count(wanted: int | None, available: int) -> int:
  """How many leading classes to read: five by default, if the model has them."""
  if wanted is None:
    return min(5, available)
  what = f"The model has {available} classes, so the setting `classes`"
  _errors.check_number(what, wanted, 2, available, whole=True)
  return wanted


def leading_classes(logits: jax.Array, wanted: int | None) -> jax.Array:
  return jax.lax.top_k(logits, class_count(wanted, len(logits)))[1]


def neuron_count(model: models.Classifier) -> int:
  """Raises `InputError` for a model that has none, so it also serves as a check."""
  return sum(models.neuron_widths(model))


def top_mask(scores: jax.Array, count: int) -> jax.Array:
  """`[N]`: 1 for the `count` highest scores, leaving out minus infinity."""
  best, places = jax.lax.top_k(scores, min(count, len(scores)))
  return jnp.zeros(len(scores)).at[places].set(1.0 * (best > -jnp.inf))


def open_model(model: str | models.Classifier) -> models.Classifier:
  return model if isinstance(model, models.Classifier) else models.load(str(model))


def train_helper(
  architecture: str,
  subject: models.Classifier,
  split: data.Split,
  epochs: int,
  seed: int,
) -> models.Classifier:
  """Another model for the subject's task, from fresh weights."""
  split = split.first(_HELPER_IMAGES)
  if split.labels is None:
    split = split.with_labels(evaluation.predict(subject, split))
  fresh = models.create(architecture, split.image_shape, subject.class_names, seed=seed)
  recipe = training.Recipe(epochs=epochs, learning_rate=4e-3, seed=seed)
  return training.train(fresh, split, recipe)
