"""Finds each weight of a Keras model in its HDF5 file, to read it or to replace it."""

import collections
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from twinfuzz_jax.models._formats.keras import _keras_2_graph


def text(attribute: str | bytes) -> str:
  return attribute.decode() if isinstance(attribute, bytes) else attribute


def _names(group: Any, attribute: str) -> list[str]:
  # A long list is stored in numbered parts.
  numbered = [f"{attribute}{i}" for i in range(len(group.attrs))]
  parts = [attribute] if attribute in group.attrs else numbered
  return [text(name) for part in parts for name in group.attrs.get(part, ())]


def _in_file_order(layer: Any) -> list[Any]:
  return layer.trainable_weights + layer.non_trainable_weights


def _leaves(model: Any) -> Iterator[Any]:
  for layer in model.layers:
    yield from _leaves(layer) if hasattr(layer, "layers") else [layer]


def _pairs(file: Any, model: Any) -> list[tuple[Any, Any]]:
  """Each variable, with its data set.

  Keras goes by order alone, which in Keras 2 depended on what was frozen, and the file
  does not always say that. So the names decide, if they account for every weight.
  """
  root = file["model_weights"]
  groups = [root[name] for name in _names(root, "layer_names")]
  stored = [(name, g[name]) for g in groups for name in _names(g, "weight_names")]
  by_layer = collections.defaultdict(list)
  for name, dataset in stored:
    by_layer[_keras_2_graph.plain_name(name.rpartition("/")[0])].append(dataset)
  layers = [layer for layer in _leaves(model) if layer.weights]
  if sorted((x.name, len(x.weights)) for x in layers) == sorted(
    (name, len(datasets)) for name, datasets in by_layer.items()
  ):
    datasets = [dataset for layer in layers for dataset in by_layer[layer.name]]
  else:
    layers, datasets = model.layers, [dataset for _, dataset in stored]
  variables = [variable for layer in layers for variable in _in_file_order(layer)]
  return list(zip(variables, datasets, strict=True))


def _places(file: Any, model: Any) -> Iterator[tuple[Any, Any, tuple[int, ...]]]:
  """Each variable, its data set, and the axes along which that is mirrored."""
  mirrored = set()
  if text(file.attrs.get("backend", "")) == "theano":  # It convolves; others correlate.
    kinds = re.compile(r"Conv[123]D(Transpose)?")
    convolutions = (x for x in _leaves(model) if kinds.fullmatch(type(x).__name__))
    mirrored = {id(layer.kernel) for layer in convolutions}
  for variable, dataset in _pairs(file, model):
    spatial = range(dataset.ndim - 2 if id(variable) in mirrored else 0)
    yield variable, dataset, tuple(spatial)


def read_weights(file: Any, model: Any) -> None:
  for variable, dataset, axes in _places(file, model):
    variable.assign(np.flip(dataset[()], axes))


def write_weights(file: Any, model: Any, value: Callable[[Any], Any]) -> None:
  for variable, dataset, axes in _places(file, model):
    dataset[...] = np.flip(np.asarray(value(variable)), axes)
