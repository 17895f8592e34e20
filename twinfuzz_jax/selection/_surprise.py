"""Surprise adequacy (Kim et al., 2019): how unlike the training data an input is."""

import functools
import math
from collections.abc import Callable, Iterator

import jax
import numpy as np
from scipy import special

from twinfuzz_jax import _errors, kernels, models
from twinfuzz_jax.selection._pool import Pool, Ranking, map_inputs

_BLOCK_PAIRS = 2**22
_MAX_VALUES = 2**28  # Of all training images' activations together: 1 GiB.

Traces = tuple[np.ndarray, np.ndarray]  # Activations [N, D], and predicted classes.


@functools.cache
def _reader(
  layer: str,
) -> Callable[[models.Classifier, jax.Array], tuple[jax.Array, jax.Array]]:
  def read(
    classifier: models.Classifier, image: jax.Array
  ) -> tuple[jax.Array, jax.Array]:
    outputs = classifier.apply(image[None])
    return outputs.activations[layer].ravel(), kernels.top_class(outputs.logits[0])

  return read


def _traces(pool: Pool, layer: str | None) -> tuple[Traces, Traces]:
  """Those of the inputs, and of the training images."""
  found, train = models.find_layer(pool.classifier, layer), pool.require_train()
  count = math.prod(found.shape) * max(len(train), len(pool.inputs))
  if count > _MAX_VALUES:
    raise _errors.InputError(
      f"The layer {found.name} has {count:,} activations over these images, and the "
      f"limit is {_MAX_VALUES:,}. Name a narrower layer, or lower `train_size=`."
    )
  read = _reader(found.name)
  if not pool.inputs:  # Only the settings are being checked.
    train = train[:0]
  return map_inputs(read, pool, pool.inputs), map_inputs(read, pool, train)


def _squared_distances(a: np.ndarray, b: np.ndarray) -> Iterator[np.ndarray]:
  """From each row of `a` to each of `b`, a block of rows at a time."""
  centre = b.mean(0)  # Smaller numbers cancel less.
  a, b = a - centre, b - centre
  lengths = np.square(b).sum(1)
  for block in np.array_split(a, len(a) * len(b) // _BLOCK_PAIRS + 1):
    table = (-2 * block) @ b.T
    table += lengths
    table += np.square(block).sum(1, keepdims=True)
    yield table


def _nearest(a: np.ndarray, b: np.ndarray) -> np.ndarray:
  return b[np.concatenate([table.argmin(1) for table in _squared_distances(a, b)])]


def distance_surprise(inputs: Traces, train: Traces) -> np.ndarray:
  """Infinite for a class that no training image was given."""
  (values, classes), (known, known_classes) = inputs, train
  scores = np.full(len(values), np.inf)
  for predicted in np.intersect1d(classes, known_classes):
    rows, same = classes == predicted, known_classes == predicted
    if same.all():
      raise _errors.InputError(
        "The model gives every training image the same class, so dsa has no other "
        "class to measure against. Check the data and the model's preprocessing."
      )
    own = _nearest(values[rows], known[same])
    other = _nearest(own, known[~same])
    near, far = (np.linalg.norm(own - x, axis=1) for x in (values[rows], other))
    scores[rows] = near / np.maximum(far, 1e-30)
  return scores


def dsa(pool: Pool, *, layer: str | None = None) -> Ranking:
  """The distance to the predicted class, over that from there to another class.

  Kim et al., "Guiding Deep Learning System Testing Using Surprise Adequacy", 2019.

  Args:
    pool: With `train`.
    layer: The one to read; by default the last before the logits.

  Example:
    >>> ranking = selection.dsa(selection.Pool(split[:8], model, train=split))
  """
  return Ranking(distance_surprise(*_traces(pool, layer)))


def minus_log_density(points: np.ndarray, sample: np.ndarray) -> np.ndarray:
  """Under a Gaussian kernel estimate with Scott's bandwidth."""
  spread, axes = np.linalg.eigh(np.atleast_2d(np.cov(sample.T)))
  # Dead units make the covariance singular, so their directions are left out.
  live = spread > 1e-8 * spread.max()
  widths = np.sqrt(spread[live]) * len(sample) ** (-1 / (live.sum() + 4))
  whiten = axes[:, live] / widths
  tables = _squared_distances(points @ whiten, sample @ whiten)
  total = np.concatenate([special.logsumexp(-t / 2, axis=1) for t in tables])
  return math.log(len(sample)) + np.log(widths * math.sqrt(2 * math.pi)).sum() - total


def lsa(
  pool: Pool, *, layer: str | None = None, features: int = 300, by_class: bool = True
) -> Ranking:
  """Minus the log of the training activations' density at the input.

  Kim et al., "Guiding Deep Learning System Testing Using Surprise Adequacy", 2019.

  Args:
    pool: With `train`.
    layer: The one to read; by default the last before the logits.
    features: How many activations are used, those that vary most.
    by_class: A density for each predicted class. One with under two training images
      makes the surprise infinite.

  Example:
    >>> pool = selection.Pool(split[:8], model, train=split)
    >>> ranking = selection.lsa(pool, features=4, by_class=False)
  """
  _errors.check_number("features of lsa", features, 1, 4096, whole=True)
  (values, classes), (known, known_classes) = _traces(pool, layer)
  if not pool.inputs:
    return Ranking(np.zeros(0))
  kept = np.argsort(-known.var(0), kind="stable")[:features]
  if not by_class:
    classes, known_classes = np.zeros_like(classes), np.zeros_like(known_classes)
  scores = np.full(len(values), np.inf)
  for predicted in np.unique(classes):
    rows, sample = classes == predicted, known[known_classes == predicted][:, kept]
    if len(sample) > 1:
      scores[rows] = minus_log_density(values[rows][:, kept], sample.astype(float))
  return Ranking(scores)
