"""Restates the configuration in a Keras 2 file as Keras 3 can read it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

Config = dict[str, Any]

_KERNEL = ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint")
# Settings that Keras 2 wrote without needing, and that Keras 3 rejects.
_UNUSED = {
  "DepthwiseConv2D": _KERNEL,
  "SeparableConv2D": _KERNEL,
  "Conv2DTranspose": ("groups",),
  "SpatialDropout2D": ("trainable", "noise_shape"),
  "MultiHeadAttention": ("query_shape", "key_shape", "value_shape"),
}
_GRAPHS = ("Functional", "Model")
# Arithmetic on tensors, which Keras 2 stored as calls of TensorFlow.
_MERGES = {
  "__operators__.add": "Add",
  "math.add": "Add",
  "math.subtract": "Subtract",
  "math.multiply": "Multiply",
}


def upgrade(objects: list[Config]) -> None:
  """Changes each layer and model in place."""
  for item in objects:
    for named in (item, item.get("config")):
      if isinstance(named, dict) and isinstance(named.get("name"), str):
        named["name"] = _name(named["name"])
  for item in objects:
    for key in _UNUSED.get(item["class_name"], ()):
      item["config"].pop(key, None)
    if item["class_name"] == "LeakyReLU" and "alpha" in item["config"]:
      item["config"]["negative_slope"] = item["config"].pop("alpha")
    if item["class_name"] in _GRAPHS:
      for layer in item["config"]["layers"]:
        layer.pop("module", None)  # With it, Keras 3 takes the layer for its own.
        if layer["class_name"] == "TFOpLambda":
          _arithmetic(layer)
      _rewire(item["config"])


def _name(name: str) -> str:
  return name.replace("/", "_")


def _is_link(value: Any) -> bool:
  """Whether this is `[layer name, call, output]`, perhaps followed by keywords."""
  return isinstance(value, list) and list(map(type, value[:3])) == [str, int, int]


def _arithmetic(layer: Config) -> None:
  """Makes `x + y` a merge, and `x * 2` a rescaling. Keras refuses what is left."""
  function, name = layer["config"]["function"], layer["config"]["name"]
  kind = "Divide" if function == "math.truediv" else _MERGES.get(function)
  if kind is None or len(layer["inbound_nodes"]) != 1:
    return
  *x, keywords = layer["inbound_nodes"][0]
  y = keywords.get("y")
  constant_first = x[0] == "_CONSTANT_VALUE"
  if constant_first and kind in ("Add", "Multiply"):
    x, y = y, x[2]
  elif constant_first or y is None or (kind == "Divide" and _is_link(y)):
    return
  if _is_link(y):
    layer.update(class_name=kind, config={"name": name}, inbound_nodes=[[x, y]])
    return
  y = np.asarray(y, float)
  y = {"Subtract": np.negative, "Divide": np.reciprocal}.get(kind, np.positive)(y)
  setting = "offset" if kind in ("Add", "Subtract") else "scale"
  config = {"name": name, "scale": 1.0, "offset": 0.0, setting: y.tolist()}
  layer.update(class_name="Rescaling", config=config, inbound_nodes=[[x]])


def _links(value: Any) -> Iterable[list[Any]]:
  if _is_link(value):
    yield value
  if isinstance(value, list | dict):
    for item in value.values() if isinstance(value, dict) else value:
      yield from _links(item)


def _rewire(graph: Config) -> None:
  """Renumbers the calls of nested models, and marks tensors passed by keyword."""
  layers = {layer["name"]: layer for layer in graph["layers"]}
  calls = [layer["inbound_nodes"] for layer in layers.values()]
  for link in _links([calls, graph["input_layers"], graph["output_layers"]]):
    link[0] = _name(link[0])
  first: dict[str, int] = {}  # Keras 2 counts from 1 for most nested models.
  for name, call, *_ in _links([calls, graph["output_layers"]]):
    first[name] = min(call, first.get(name, call))

  def tensors(value: Any) -> Any:
    if _is_link(value):
      history = [value[0], value[1] - first[value[0]], value[2]]
      config = {"shape": [], "dtype": "float32", "keras_history": history}
      return {"class_name": "__keras_tensor__", "config": config}
    return list(map(tensors, value)) if isinstance(value, list) else value

  def node(links: list[Any]) -> Config:
    keywords = links[0][3] if len(links[0]) > 3 else {}
    return {
      "args": [tensors(links[0] if len(links) == 1 else links)],
      "kwargs": {key: tensors(value) for key, value in keywords.items()},
    }

  for layer in layers.values():
    nodes = layer["inbound_nodes"]
    if all(isinstance(n, list) and n and all(map(_is_link, n)) for n in nodes):
      layer["inbound_nodes"] = list(map(node, nodes))
  for link in _links(graph["output_layers"]):  # Here Keras 3 counts from 1 too.
    link[1] += (layers[link[0]]["class_name"] in _GRAPHS) - first[link[0]]
  for end in ("input_layers", "output_layers"):
    if isinstance(graph[end], list) and len(graph[end]) == 1:
      graph[end] = graph[end][0]
