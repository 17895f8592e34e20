"""A linear model, whose nearest errors have a closed form."""

import numpy as np

from twinfuzz_jax import data, kernels, models

SHAPE = (6, 6, 1)
DUAL = {"linf": 1, "l2": 2}


def linear(classes, count=64):
  """A model, its weights, and mid-grey images under their predicted labels."""
  rng = np.random.default_rng(classes)
  weights = rng.normal(size=(36, classes)).astype(np.float32)
  images = rng.uniform(0.4, 0.6, (count, *SHAPE)).astype(np.float32)
  model = models.wrap(lambda x: (x.reshape(len(x), -1) - 0.5) @ weights, SHAPE)
  return model, weights, data.from_arrays(images, np.asarray(model(images)).argmax(1))


def boundary_distances(weights, split, dual):
  logits = (split.images.reshape(len(split), -1) - 0.5) @ weights
  gaps = logits.max(1, keepdims=True) - logits
  normals = np.linalg.norm(weights.T[split.labels, None] - weights.T, dual, axis=-1)
  return np.where(normals > 0, gaps / np.maximum(normals, 1e-9), np.inf).min(1)


def dividing_budget(distances, norm):
  """A ball that reaches about half of these, and is near none of them."""
  ordered = np.sort(distances)[len(distances) // 4 : -len(distances) // 4]
  widest = np.diff(ordered).argmax()
  return kernels.Budget(float(ordered[widest : widest + 2].mean()), norm)
