"""Restates how the layers of a Keras 2 functional model are joined."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from twinfuzz_jax.models._formats.keras import _keras_2_layers

Config = dict[str, Any]

GRAPHS = ("Functional", "Model")
# Arithmetic on tensors, which Keras 2 stored as calls of TensorFlow: by the name of
# the function, or until TensorFlow 2.3 of the operator.
_ARITHMETIC = {
  **dict.fromkeys(("__operators__.add", "math.add", "Add", "AddV2"), "Add"),
  **dict.fromkeys(("nn.bias_add", "BiasAdd"), "Add"),
  **dict.fromkeys(("math.subtract", "Sub"), "Subtract"),
  **dict.fromkeys(("math.multiply", "Mul"), "Multiply"),
  **dict.fromkeys(("math.truediv", "RealDiv"), "Divide"),
}
_CHANNELS_FIRST = ("NCHW", {"s": "TkNIVw=="})  # The second is that in base 64.
# `x[..., ::-1]`, with which ResNet's and VGG's `preprocess_input` turn RGB into BGR.
_REVERSAL = [{"class_name": "__ellipsis__"}, {"start": None, "stop": None, "step": -1}]
_REVERSAL_STEPS = {"1": [0, 0], "2": [0, 0], "3": [1, -1]}
_REVERSAL_MASKS = {"ellipsis_mask": "1", "begin_mask": "2", "end_mask": "2"}


def plain_name(name: str) -> str:
  return name.replace("/", "_")


def upgrade(graph: Config) -> None:
  """Changes a model's configuration in place. Keras refuses any calls that are left."""
  for layer in graph["layers"]:
    if len(layer["inbound_nodes"]) == 1 and layer["class_name"] in _CALLS:
      function, operands = _CALLS[layer["class_name"]](layer)
      if function == "reverse":
        _become(layer, _keras_2_layers.REVERSED_CHANNELS, operands)
      elif function in _ARITHMETIC:
        _arithmetic(layer, _ARITHMETIC[function], *operands)
  _rewire(graph)


def _is_link(value: Any) -> bool:
  """Whether this is `[layer name, call, output]`, perhaps followed by keywords."""
  return isinstance(value, list) and list(map(type, value[:3])) == [str, int, int]


def _function_call(layer: Config) -> tuple[str | None, list[Any]]:
  *x, keywords = layer["inbound_nodes"][0]
  if layer["class_name"] == "SlicingOpLambda":
    return "reverse" if keywords.get("slice_spec") == _REVERSAL else None, [x]
  y = keywords.get("y", keywords.get("bias")) if isinstance(keywords, dict) else None
  if y is None or keywords.get("data_format") in _CHANNELS_FIRST:
    return None, []
  return layer["config"]["function"], [x[2] if x[0] == "_CONSTANT_VALUE" else x, y]


def _operator_call(layer: Config) -> tuple[str | None, list[Any]]:
  node, constants = layer["config"]["node_def"], layer["config"]["constants"]
  attributes = node.get("attr", {})
  operands = [link[:3] for link in layer["inbound_nodes"][0]]
  if node["op"] == "StridedSlice":
    masks = {k: v["i"] for k, v in attributes.items() if v.get("i", "0") != "0"}
    reverses = (constants, masks) == (_REVERSAL_STEPS, _REVERSAL_MASKS)
    return "reverse" if reverses else None, operands
  for place in sorted(constants):
    operands.insert(int(place), constants[place])
  is_last = attributes.get("data_format") not in _CHANNELS_FIRST
  return node["op"] if is_last else None, operands


_CALLS = {
  "TFOpLambda": _function_call,
  "SlicingOpLambda": _function_call,
  "TensorFlowOpLayer": _operator_call,
}


def _become(layer: Config, kind: str, links: list[Any], **settings: Any) -> None:
  config = {"name": layer["name"], **settings}
  layer.update(class_name=kind, config=config, inbound_nodes=[links])


def _arithmetic(layer: Config, kind: str, x: Any, y: Any) -> None:
  """Makes `x + y` a merge, and `x * 2` a rescaling."""
  if not _is_link(x) and kind in ("Add", "Multiply"):
    x, y = y, x
  if not _is_link(x) or (kind == "Divide" and _is_link(y)):
    return
  if _is_link(y):
    _become(layer, kind, [x, y])
    return
  y = np.asarray(y, float)
  y = {"Subtract": np.negative, "Divide": np.reciprocal}.get(kind, np.positive)(y)
  setting = "offset" if kind in ("Add", "Subtract") else "scale"
  _become(layer, "Rescaling", [x], **{"scale": 1.0, "offset": 0.0, setting: y.tolist()})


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
    link[0] = plain_name(link[0])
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
    link[1] += (layers[link[0]]["class_name"] in GRAPHS) - first[link[0]]
  for end in ("input_layers", "output_layers"):
    if isinstance(graph[end], list) and len(graph[end]) == 1:
      graph[end] = graph[end][0]
