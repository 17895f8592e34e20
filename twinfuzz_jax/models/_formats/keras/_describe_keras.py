"""Describes a Keras model's network in terms that an upgrade of Keras leaves alone."""

import contextlib
import json
import re
from typing import Any

from twinfuzz_jax.models._jaxpr import _describe_code

# Names are numbered anew each time a model is built. The rest only say how the first
# weights were drawn, or how Keras itself would train them.
_IGNORED = re.compile(r"name|seed|.*_(initializer|regularizer|constraint)")
_GRAPH = ("layers", "input_layers", "output_layers", "build_input_shape")


def describe(model: Any, keras: Any) -> Any:
  """Each layer's class, settings and inputs, as plain data."""

  def layer(item: Any) -> Any:
    kind = type(item)
    if isinstance(item, keras.layers.Lambda):  # Its configuration holds bytecode.
      return ["Lambda", _describe_code.describe([item.function, item.arguments])]
    config: dict[str, Any] = {}
    with contextlib.suppress(Exception):  # A custom layer need not have one.
      config = item.get_config()
    found = [_describe_code.describe(kind), settings(kind, config)]
    if isinstance(item, keras.Sequential):
      return [*found, list(map(layer, item.layers))]
    if isinstance(item, keras.Function):
      steps = item.operations
      return [*found, list(map(layer, steps)), _wiring(config)]
    if _describe_code.is_users(kind) and isinstance(item, keras.Layer):
      parts = item._flatten_layers(include_self=False, recursive=False)
      return [*found, list(map(layer, parts))]
    return found

  def settings(kind: type, config: dict[str, Any]) -> Any:
    # Settings at their default are left out, so that a release may add new ones.
    usual = _describe_code.defaults(kind) | {"dtype": "float32"}
    found = {key: _plain(value) for key, value in config.items() if key not in _GRAPH}
    return {
      key: value
      for key, value in found.items()
      if not _IGNORED.fullmatch(key) and value not in (None, _plain(usual.get(key)))
    }

  return layer(model)


def _plain(value: Any, places: dict[str, int] | None = None) -> Any:
  """A setting as JSON. A tensor becomes the place of the layer that gives it."""
  if isinstance(value, list | tuple):
    return [_plain(item, places) for item in value]
  if not isinstance(value, dict):
    if callable(value):
      return getattr(value, "__name__", type(value).__name__)
    return json.loads(json.dumps(_describe_code.describe(value)))
  kind, config = value.get("class_name"), value.get("config")
  if kind == "__keras_tensor__" and places:
    name, *call = config["keras_history"]  # type: ignore[index]
    return [places[name], *call]
  if kind == "__lambda__":
    return kind
  if isinstance(kind, str) and kind.endswith("DTypePolicy"):
    return config["name"]  # type: ignore[index]
  if kind is not None:
    return [kind, _plain(config if "config" in value else value.get("value"), places)]
  return {
    str(key): _plain(item, places)
    for key, item in value.items()
    if item is not None and not _IGNORED.fullmatch(str(key))
  }


def _wiring(config: dict[str, Any]) -> Any:
  """Which layers feed which, in a functional model."""
  layers = config.get("layers", [])
  places = {layer["name"]: i for i, layer in enumerate(layers)}

  def call(node: dict[str, Any]) -> Any:
    keywords = {k: v for k, v in node["kwargs"].items() if v is not False}
    return _plain([node["args"], keywords], places)

  def ends(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict):
      items = value.values() if isinstance(value, dict) else value
      return [leaf for item in items for leaf in ends(item)]
    return [places.get(value, value)]

  calls = [list(map(call, layer["inbound_nodes"])) for layer in layers]
  return [calls, ends(config.get("output_layers", []))]
