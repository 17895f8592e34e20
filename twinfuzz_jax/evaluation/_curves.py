"""Accuracy as a change grows stronger."""

from collections.abc import Sequence

import jax
import numpy as np

from twinfuzz_jax import attacks, data, kernels, models, threats
from twinfuzz_jax._runtime import _chunks, _devices
from twinfuzz_jax.evaluation import _accuracy


def accuracy_by_eps(
  classifier: models.Classifier,
  test: data.Split,
  budgets: Sequence[kernels.Budget],
  *,
  seed: int = 0,
  chunk_size: int | None = None,
) -> np.ndarray:
  """`[len(budgets), N]`: which images withstand PGD-20 at each growing budget."""
  labels = test.require_labels()
  unbroken = _accuracy.predict(classifier, test, chunk_size=chunk_size) == labels
  curve = []
  for budget in budgets:
    if budget.eps and len(rows := np.flatnonzero(unbroken)):
      inputs = (attacks.pgd(), classifier, test.take(rows), labels[rows], budget)
      result = attacks.run(*inputs, seed=seed, ids=rows, chunk_size=chunk_size)
      unbroken[rows] = ~result.success
    curve.append(unbroken.copy())
  return np.array(curve)


def _class_at_edge(
  shared: tuple[models.Classifier, threats.Threat, jax.Array],
  row: tuple[jax.Array, jax.Array],
) -> jax.Array:
  (classifier, threat, seed), (image, image_id) = shared, row
  key = jax.random.fold_in(jax.random.key(seed), image_id)
  with jax.default_matmul_precision(_devices.policy().judging_precision):
    changed = threats.image_of(threat, image, threats.at_edge(threat, key, image))
    return kernels.top_class(classifier(changed))


def accuracy_by_level(
  classifier: models.Classifier,
  split: data.Split,
  threat: threats.Threat,
  *,
  seed: int = 0,
  chunk_size: int | None = None,
) -> np.ndarray:
  """`[6, N]`: which images are right after one random change at each level.

  Level 0 is the clean image. At the others the change is as strong as that level
  allows, and an image keeps its direction and noise pattern from level to level.
  """
  labels, ids = split.require_labels(), np.arange(len(split), dtype=np.int32)
  attacks.check_inputs(classifier, split.image_shape, labels)
  threats.check(threat, split.image_shape)
  levels = threats.at_levels(threat)
  classes = [_accuracy.predict(classifier, split, chunk_size=chunk_size)]
  for level, limited in enumerate(levels[1:], 1):
    classes.append(
      _chunks.map_blocks(
        _class_at_edge,
        (classifier, limited, np.uint32(seed)),
        lambda part: (split.take(part), ids[part]),
        len(split),
        classifier.chunk_size if chunk_size is None else chunk_size,
        f"{threats.name_of(threat)}, level {level}",
      )
    )
  return np.array(classes) == labels
