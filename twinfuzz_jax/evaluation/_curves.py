"""Accuracy as a change grows stronger."""

import jax
import numpy as np

from twinfuzz_jax import attacks, data, kernels, models, threats
from twinfuzz_jax._runtime import _chunks, _devices
from twinfuzz_jax.evaluation import _accuracy


def breaking_eps(
  classifier: models.Classifier,
  test: data.Split,
  norm: str = "linf",
  *,
  chunk_size: int | None = None,
) -> np.ndarray:
  """`[N]`: for each image, the smallest eps at which `attacks.nearest` found an error.

  It is 0 where the clean image is misclassified, and infinite where none was found.
  Accuracy at any eps is then the share of images that need a greater one.

  Example:
    >>> needed = evaluation.breaking_eps(model, split)
    >>> bool((needed > 0.1).mean() <= (needed > 0.01).mean())
    True
  """
  labels, needed = test.require_labels(), np.zeros(len(test), np.float32)
  right = _accuracy.predict(classifier, test, chunk_size=chunk_size) == labels
  if len(rows := np.flatnonzero(right)):
    inputs = (classifier, test.take(rows), labels[rows], kernels.Budget(1.0, norm))
    found = attacks.run(
      attacks.nearest(), *inputs, project=False, chunk_size=chunk_size
    )
    needed[rows] = np.where(found.success, found.distances, np.inf)
  return needed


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
