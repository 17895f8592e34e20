"""Finds the layers of an exported graph, and the layouts their kernels are kept in."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from twinfuzz_jax.models._classifier import Layer
from twinfuzz_jax.models._formats._program import _layers, _ops
from twinfuzz_jax.models._formats._program._graph import Graph, Node, Ref

_PASSING = {*_ops.COPIES, *_ops.RESHAPES, *_layers.DROPOUTS}


class Table(NamedTuple):
  layers: Mapping[str, Layer]  # By the name of their output in the graph.
  # How kernels are transposed to HWIO or [inputs, units], once and not every pass.
  orders: Mapping[str, tuple[int, ...]]


def activations(value: Any) -> Any:
  """A value with its units last."""
  return value.array if isinstance(value, _ops.Image) else value


def build(graph: Graph, values: Mapping[str, Any], trainable: Collection[str]) -> Table:
  """The table of a graph for one image, given its traced values."""
  from_image = graph.from_image()
  makers = {name: node for node in graph.nodes for name in node.outputs}
  layers: dict[str, Layer] = {}
  orders: dict[str, tuple[int, ...]] = {}

  def parameter(argument: Any, rank: int | None = None) -> tuple[str | None, bool]:
    """The parameter that an argument is a view of, and whether it is transposed."""
    name, transposed = getattr(argument, "name", ""), False
    while name in makers and makers[name].op in {*_ops.VIEWS, *_PASSING}:
      transposed ^= makers[name].op in _ops.TRANSPOSES
      name = makers[name].first.name
    key = graph.weights.get(name)
    fits = key in trainable and rank in (None, len(values[name].shape))
    return key if fits else None, transposed

  for node in graph.nodes:
    output, kind = node.outputs[0], _kind(node, from_image, values)
    if kind is None or output not in from_image:
      continue
    get = node.inputs.get
    rank = {"conv": 4, "dense": 2}.get(kind)
    kernel, transposed = parameter(get("weight") or get("mat2") or get("other"), rank)
    bias, _ = parameter(node.first if node.op == "addmm" else get("bias"))
    if kernel and kind == "conv":
      orders.setdefault(kernel, (2, 3, 1, 0))
    elif kernel and kind == "dense" and transposed != (node.op == "linear"):
      orders.setdefault(kernel, (1, 0))
    elif not kernel and kind == "dense" and node.op != "linear":
      kind = "other"  # Such as attention's products.
    weights = tuple(key for key in (kernel, bias) if kernel and key)
    name = (kernel or "").removesuffix(".weight")
    name = name or output
    if any(name == layer.name for layer in layers.values()):
      name = f"{name}:{output}"
    shape = list(activations(values[output]).shape)
    if 1 in shape[:-1]:
      shape.remove(1)  # The batch, which attention may put second.
    layers[output] = Layer(name, kind, tuple(shape), weights)

  count = math.prod(values[graph.logits].shape)
  last = graph.logits
  while last in makers and makers[last].op in _PASSING:
    last = makers[last].first.name
  if list(layers)[-1:] != [last] or layers[last].shape != (count,) or count == 1:
    layers[""] = Layer("(logits)", "other", (max(count, 2),))
  return Table(layers, orders)


def _kind(node: Node, from_image: set[str], values: Mapping[str, Any]) -> str | None:
  if node.op in ("add", "cat", "concat"):
    return "merge" if sum(name in from_image for name in node.reads) > 1 else None
  if node.op == "convolution" and len(values[node.outputs[0]].shape) != 4:
    return None  # One-dimensional: its units are not on the last axis.
  if node.op == "mean" and isinstance(node.first, Ref):
    dims = {dim % 4 for dim in node.inputs.get("dim") or ()}
    spatial = isinstance(values[node.first.name], _ops.Image) and dims == {2, 3}
    return "pool" if spatial else None
  return _layers.KINDS.get(node.op)
