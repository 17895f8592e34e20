"""Learns a copy of a model from its answers alone (Papernot et al., 2017)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import data, evaluation, models, training
from twinfuzz_jax._runtime import _chunks, _progress
from twinfuzz_jax.selection._pool import Pool

_SEED_SHARE = 0.8  # Of the queries, spent on training images as they are.
_HELD_OUT_SHARE = 0.125  # Of those images.
_ROUNDS = 6
_STEP, _FLIP_EVERY = 0.1, 3  # An augmentation's step changes sign every so many rounds.
_TARGET_AGREEMENT = 0.99
_STEPS_PER_ROUND, _BATCH_SIZE = 400, 64


class Surrogate(NamedTuple):
  classifier: models.Classifier
  held_out: data.Split  # Never trained on; labelled by the target.
  agreement: list[float]  # With the target on `held_out`, after each round.
  queries: int


def _augment_one(
  shared: tuple[models.Classifier, jax.Array], row: tuple[jax.Array, jax.Array]
) -> jax.Array:
  (classifier, step), (image, label) = shared, row
  gradient = jax.grad(lambda x: classifier(x)[label])(image)
  return jnp.clip(image + step * jnp.sign(jnp.nan_to_num(gradient)), 0, 1)


def augment(
  classifier: models.Classifier, split: data.Split, step: float
) -> data.Split:
  """Each image, moved along the sign of the gradient of its label's logit."""
  labels = split.require_labels()
  moved = _chunks.map_blocks(
    _augment_one,
    (classifier, step),
    lambda part: (split.take(part), labels[part]),
    len(split),
    classifier.chunk_size,
    "augmenting",
  )
  return data.from_arrays(moved)


def learn(pool: Pool, architecture: str, queries: int) -> Surrogate:
  """Stops at 99% agreement, on a plateau, or when there is nothing more to ask."""
  train, size = pool.require_train(), pool.chunk_size
  rows = np.random.default_rng(pool.seed).permutation(len(train))
  seeds = train[rows[: round(_SEED_SHARE * queries)]]
  model = models.create(
    architecture, train.image_shape, pool.model.num_classes, seed=pool.seed
  )
  seeds = seeds.with_labels(pool.predict(seeds))
  held_out = seeds[: max(round(_HELD_OUT_SHARE * len(seeds)), 1)]
  known, used, agreement = [seeds[len(held_out) :]], len(seeds), []
  for number in range(_ROUNDS):
    epochs = max(round(_STEPS_PER_ROUND * _BATCH_SIZE / sum(map(len, known))), 1)
    recipe = training.Recipe(
      epochs=min(epochs, 30),
      learning_rate=3e-3,
      batch_size=_BATCH_SIZE,
      seed=pool.seed + number,
      chunk_size=size,
    )
    model = training.train(model, known, recipe)
    right = evaluation.predict(model, held_out, chunk_size=size) == held_out.labels
    agreement.append(float(right.mean()))
    _progress.log.info("  the surrogate agrees on %.1f%%", 100 * right.mean())
    stalled = number > 0 and agreement[-1] <= agreement[-2]
    if stalled or agreement[-1] >= _TARGET_AGREEMENT or number == _ROUNDS - 1:
      break
    before = used
    for split in list(known):
      wrong = split[evaluation.predict(model, split, chunk_size=size) != split.labels]
      if wrong := wrong[: queries - used]:
        new = augment(model, wrong, _STEP * (-1) ** (number // _FLIP_EVERY))
        known.append(new.with_labels(pool.predict(new)))
        used += len(new)
    if used == before:
      break
  return Surrogate(model, held_out, agreement, used)
