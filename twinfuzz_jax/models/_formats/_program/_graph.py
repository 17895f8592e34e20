"""A classifier as a list of operators' calls."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from twinfuzz_jax.models._formats._program import _layers, _ops, _resampling

OPERATORS: dict[str, Callable[..., Any]] = (
  _ops.TABLE | _layers.TABLE | _resampling.TABLE
)
# What an operator raises for arguments or shapes that it cannot take.
FAILURES = (ArithmeticError, AssertionError, LookupError, TypeError, ValueError)
SQUASHING = {"softmax", "_softmax", "log_softmax", "_log_softmax", "sigmoid"}


@dataclasses.dataclass(frozen=True)
class Ref:
  """Stands for a value of the graph."""

  name: str


@dataclasses.dataclass(frozen=True)
class Node:
  """One operator's call."""

  op: str  # Without "aten.", the overload and any mark of working in place.
  inputs: dict[str, Any]  # By their names in PyTorch's schema, in order.
  outputs: tuple[str, ...]
  in_place: bool = False

  @property
  def first(self) -> Any:
    return next(iter(self.inputs.values()), None)

  @property
  def reads(self) -> list[str]:
    return [x.name for x in jax.tree.leaves(self.inputs) if isinstance(x, Ref)]

  def arguments(self, values: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The first argument, and the others by name."""
    first, *rest = substitute(list(self.inputs.values()), values.__getitem__)
    return first, dict(zip(list(self.inputs)[1:], rest, strict=True))

  def run(self, values: dict[str, Any]) -> None:
    """Adds the node's results to `values`."""
    first, rest = self.arguments(values)
    result = OPERATORS[self.op](first, **rest)
    results = result if isinstance(result, list) else [result]
    values.update(zip(self.outputs, results, strict=False))  # Some are never read.


@dataclasses.dataclass(frozen=True)
class Graph:
  """The nodes that the logits depend on, in order."""

  nodes: tuple[Node, ...]
  image: str
  logits: str
  weights: Mapping[str, str]  # From names in the graph to names in the module.
  trainable: frozenset[str]  # Names in the module.
  sizes: tuple[int, ...]  # Of the example input, NCHW.
  dynamic: tuple[bool, ...]  # Which of them may change.
  # Arrays that are part of the structure: neither trained nor saved.
  constants: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
  # Running statistics that training uses as they are, and does not update.
  frozen: frozenset[str] = frozenset()

  def from_image(self) -> set[str]:
    """The names of the tensors that depend on the image's pixels."""
    names = {self.image}
    for node in self.nodes:
      if node.op != "sym_size" and names.intersection(node.reads):
        names.update(node.outputs)
    return names


def substitute(tree: Any, lookup: Callable[[str], Any]) -> Any:
  return jax.tree.map(lambda x: lookup(x.name) if isinstance(x, Ref) else x, tree)


def leading_to(output: str, nodes: Sequence[Node]) -> tuple[tuple[Node, ...], set[str]]:
  """The nodes that a value depends on, and the names that they read."""
  needed, kept = {output}, []
  for node in reversed(nodes):
    if needed.intersection(node.outputs):
      needed.update(node.reads)
      kept.append(node)
  return tuple(reversed(kept)), needed


def with_padding_merged(graph: Graph) -> Graph:
  """Lets a convolution add the zeros that were padded on before it, saving a copy."""
  makers = {Ref(node.outputs[0]): node for node in graph.nodes}

  def merged(node: Node) -> Node:
    pad = makers.get(node.first) if node.op == "conv2d" else None
    if not pad or pad.op not in ("pad", "constant_pad_nd") or len(pad.reads) != 1:
      return node
    sides, own = pad.inputs["pad"], node.inputs.get("padding", [0])
    zeros = pad.inputs.get("mode", "constant") == "constant" and not pad.inputs.get(
      "value"
    )
    if not zeros or len(sides) < 4 or min(sides) < 0 or any(sides[4:]):
      return node
    if own != "valid" and (own == "same" or np.any(own)):
      return node
    first = next(iter(node.inputs))
    changes = {first: pad.first, "padding": [tuple(sides[2:4]), tuple(sides[:2])]}
    return dataclasses.replace(node, inputs=node.inputs | changes)

  nodes, _ = leading_to(graph.logits, list(map(merged, graph.nodes)))
  return dataclasses.replace(graph, nodes=nodes)


def before_activation(nodes: Sequence[Node], output: str) -> str:
  """The logits behind a final softmax, log-softmax or sigmoid."""
  makers = {name: node for node in nodes for name in node.outputs}
  logits = output
  while node := makers.pop(output, None):
    if node.op in SQUASHING:
      logits = node.first.name
    elif node.op not in ("log", "exp", *_ops.COPIES, *_ops.RESHAPES):
      break
    output = node.first.name
  return logits
