"""Mutants of a model's weights (Wang et al., 2019), and the classes that they give."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from twinfuzz_jax import _errors, data, evaluation, kernels, models
from twinfuzz_jax._runtime import _chunks, _devices, _progress

Weights = dict[str, np.ndarray]

_MIN_UNITS = 10  # NS leaves narrower layers alone.
_MIN_ACCURACY = 0.9  # As a share of the unmutated model's.
_MAX_DRAWS = 5  # For each mutant wanted.
_GROUP, _GROUP_WEIGHTS = 12, 2**24


def _unit_layers(model: models.Classifier) -> list[models.Layer]:
  return [x for x in model.layers if x.weights and x.kind in ("conv", "dense")]


def _by_unit(weights: Weights, layer: models.Layer) -> np.ndarray:
  """A view of a layer's kernel with a row for each unit."""
  return np.moveaxis(weights[layer.weights[0]], layer.unit_axis, 0)


def _draw_positions(
  sizes: Sequence[int], rate: float, rng: np.random.Generator
) -> list[np.ndarray]:
  """Draws `rate` of all positions, and returns those of each part."""
  starts = np.cumsum([0, *sizes])
  drawn = np.sort(rng.choice(starts[-1], int(rate * starts[-1]), replace=False))
  parts = np.split(drawn, np.searchsorted(drawn, starts[1:-1]))
  return [part - start for part, start in zip(parts, starts, strict=False)]


def gf(
  weights: Weights,
  layers: Sequence[models.Layer],
  rate: float,
  rng: np.random.Generator,
) -> None:
  """Gaussian fuzzing: redraws weights from their tensor's mean and spread."""
  tensors = [weights[name] for layer in layers for name in layer.weights]
  for w, at in zip(
    tensors, _draw_positions([w.size for w in tensors], rate, rng), strict=True
  ):
    w.flat[at] = rng.normal(w.mean(), w.std(), len(at))


def nai(
  weights: Weights,
  layers: Sequence[models.Layer],
  rate: float,
  rng: np.random.Generator,
) -> None:
  """Neuron activation inversion: negates units' incoming weights and biases."""
  widths = [len(_by_unit(weights, layer)) for layer in layers]
  for layer, units in zip(layers, _draw_positions(widths, rate, rng), strict=True):
    _by_unit(weights, layer)[units] *= -1
    for bias in layer.weights[1:]:
      weights[bias][units] *= -1


def ns(
  weights: Weights,
  layers: Sequence[models.Layer],
  rate: float,
  rng: np.random.Generator,
) -> None:
  """Neuron switch: permutes incoming weights among some units of each layer."""
  for kernel in (_by_unit(weights, layer) for layer in layers):
    if len(kernel) >= _MIN_UNITS:
      count = rate * len(kernel)
      count = math.floor(count) if count > 2 else math.ceil(count)
      units = rng.choice(len(kernel), count, replace=False)
      kernel[units] = kernel[rng.permutation(units)]


OPERATORS = {operator.__name__: operator for operator in (gf, nai, ns)}


def mutate(
  model: models.Classifier, operator: str, rate: float, rng: np.random.Generator
) -> Weights:
  weights = {name: np.array(w) for name, w in model.params.items()}
  OPERATORS[operator](weights, _unit_layers(model), rate, rng)
  return weights


def _classes_of(
  shared: tuple[models.Classifier, Weights], image: jax.Array
) -> jax.Array:
  model, stacked = shared
  # At the precision of the reference classes, so that rounding changes no class.
  with jax.default_matmul_precision(_devices.policy().judging_precision):
    logits = jax.vmap(lambda params: model.replace(params=params)(image))(stacked)
  return kernels.top_class(logits)


def classes(
  model: models.Classifier, group: Sequence[Weights], split: data.Split, chunk_size: int
) -> np.ndarray:
  """`[mutants, N]`, for one group in one compiled call per block of images."""
  stacked = jax.device_put(jax.tree.map(lambda *arrays: np.stack(arrays), *group))
  size = max(chunk_size // 2, 1)
  found = _chunks.map_blocks(
    _classes_of, (model, stacked), split.take, len(split), size, "mutants"
  )
  return found.T


class Mutants:
  """Draws mutants by each operator in turn, rejecting copies and inaccurate ones."""

  def __init__(
    self,
    model: models.Classifier,
    held_out: data.Split,
    operators: Sequence[str],
    rate: float,
    seed: int,
    chunk_size: int | None,
  ) -> None:
    self._model, self._held_out, self._rate = jax.device_get(model), held_out, rate
    self._operators, self._rng = itertools.cycle(operators), np.random.default_rng(seed)
    self._chunk_size = chunk_size or model.chunk_size
    weights = sum(w.size for w in model.params.values())
    self._group = int(np.clip(_GROUP_WEIGHTS // weights, 1, _GROUP))
    self.counts: collections.Counter[str] = collections.Counter()

  def _distinct(self, draws: int) -> Iterator[tuple[str, Weights]]:
    for operator in itertools.islice(self._operators, draws):
      weights = mutate(self._model, operator, self._rate, self._rng)
      if all(np.array_equal(w, self._model.params[k]) for k, w in weights.items()):
        self.counts["copies"] += 1
      else:
        yield operator, weights

  def _in_groups(
    self, drawn: Iterator[Any], split: data.Split
  ) -> Iterator[tuple[tuple[Any, ...], np.ndarray]]:
    """Each of `drawn`, whose weights come second, with its classes for `split`."""
    while group := list(itertools.islice(drawn, self._group)):
      # A short group is padded, so that it compiles nothing new.
      full = itertools.islice(
        itertools.cycle(mutant[1] for mutant in group), self._group
      )
      found = classes(self._model, list(full), split, self._chunk_size)
      yield from zip(group, found, strict=False)

  def _accurate(self, draws: int) -> Iterator[tuple[str, Weights, np.ndarray]]:
    labels, size = self._held_out.labels, self._chunk_size
    own = np.mean(
      evaluation.predict(self._model, self._held_out, chunk_size=size) == labels
    )
    for (operator, weights), found in self._in_groups(
      self._distinct(draws), self._held_out
    ):
      accurate = np.mean(found == labels) >= _MIN_ACCURACY * own
      self.counts[operator if accurate else "ruined"] += 1
      if accurate:
        yield operator, weights, found

  def classify(
    self, count: int, inputs: data.Split
  ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For up to `count` mutants, the classes of the held-out images and of `inputs`."""
    accurate = itertools.islice(self._accurate(_MAX_DRAWS * count), count)
    with _progress.bar("mutants", count, "models") as bar:
      for (*_, on_held_out), found in self._in_groups(accurate, inputs):
        bar.update()
        yield on_held_out, found
    if not self.counts.keys() & OPERATORS.keys():
      raise _errors.InputError(
        f"At the rate {self._rate}, {self.counts['copies']} mutants were copies and "
        f"{self.counts['ruined']} lost too much accuracy, which left none. Change the "
        f"method's `rate={self._rate}`: up against copies, down to keep accuracy."
      )
