"""The smallest eps that breaks each image."""

from typing import NamedTuple

import numpy as np

from twinfuzz_jax import attacks, data, kernels, models
from twinfuzz_jax.evaluation import _accuracy


class Nearest(NamedTuple):
  """Each image's nearest fault; where it has none, the image itself."""

  needed: np.ndarray  # As `breaking_eps` gives it.
  images: np.ndarray


def nearest_faults(
  classifier: models.Classifier,
  test: data.Split,
  right: np.ndarray,
  norm: str,
  chunk_size: int | None,
) -> Nearest:
  nearest = Nearest(np.zeros(len(test), np.float32), test.take(slice(None)))
  if len(rows := np.flatnonzero(right)):
    labels, unbounded = test.require_labels()[rows], kernels.Budget(1.0, norm)
    inputs = (classifier, nearest.images[rows], labels, unbounded)
    found = attacks.run(
      attacks.nearest(), *inputs, project=False, chunk_size=chunk_size
    )
    nearest.needed[rows] = np.where(found.success, found.distances, np.inf)
    nearest.images[rows] = found.images
  return nearest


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
  classes = _accuracy.predict(classifier, test, chunk_size=chunk_size)
  right = classes == test.require_labels()
  return nearest_faults(classifier, test, right, norm, chunk_size).needed
