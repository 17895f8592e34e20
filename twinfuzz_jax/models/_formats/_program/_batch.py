"""Rewrites a graph for a batch of one image, which `vmap` then widens.

A static export has its batch size written into every reshape. Tracing the graph
at that size and at one, side by side, shows which axis of each tensor holds it.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors
from twinfuzz_jax.models._formats._program import _ops
from twinfuzz_jax.models._formats._program._graph import FAILURES, Graph, Node

Shape = tuple[int, ...]
_FILLS = ("full", "ones", "zeros")
_MIXES = "it mixes a batch's images"


def for_one_image(
  graph: Graph, weights: Mapping[str, Any], input_shape: Shape, name: object
) -> tuple[Graph, dict[str, Any]]:
  """The new graph, and all its values, of which only the shapes remain usable.

  Args:
    graph: As exported.
    weights: Shapes and types in PyTorch's layout, by name in the graph.
    input_shape: Height, width and channels.
    name: Stands for the model in messages.
  """

  def trace(batch: int, step: Callable[[Node, dict[str, Any]], None]) -> dict[str, Any]:
    values: dict[str, Any] = {}

    def run(weights: Mapping[str, jax.Array]) -> None:
      images = _ops.Image(jnp.zeros((batch, *input_shape)))
      values.update(weights, **{graph.image: images})
      values.update(jax.tree.map(jnp.asarray, graph.constants))
      for node in graph.nodes:
        try:
          step(node, values)
        except FAILURES as error:
          remedy = "Check `input_shape=`, or replace that layer."
          if str(error) == _MIXES and graph.sizes[0] > 1:
            remedy = "Export the model with one image as its example."
          raise _errors.InputError(
            f"Cannot run {node.op} (node {node.outputs[0]}) of {name} on images of "
            f"shape {input_shape}: {error}. {remedy}"
          ) from error

    jax.eval_shape(run, weights)
    return values

  from_image = graph.from_image()

  def run_checked(node: Node, values: dict[str, Any]) -> None:
    untracked = "batch_norm" in node.op and not node.inputs.get("running_mean")
    if untracked and node.outputs[0] in from_image:
      raise ValueError("without running statistics, it mixes a batch's images")
    node.run(values)

  exported = trace(graph.sizes[0], run_checked)
  if graph.sizes[0] == 1:
    return graph, exported
  shrink = _Shrink(graph, exported, from_image)
  values = trace(1, shrink.step)
  return dataclasses.replace(graph, nodes=tuple(shrink.nodes)), values


class _Shrink:
  """Runs each node on one image, changing the sizes that it names to fit."""

  def __init__(
    self, graph: Graph, exported: Mapping[str, Any], from_image: set[str]
  ) -> None:
    self.batch, self.dynamic = graph.sizes[0], graph.dynamic[0]
    self.exported, self.from_image = exported, from_image
    self.nodes: list[Node] = []
    # An axis may merge the batch with others, as [batch * heads] does. This is the
    # step along that axis from one image to the next.
    self.steps: dict[str, int] = {}

  def step(self, node: Node, values: dict[str, Any]) -> None:
    node = self._rewrite(node, values)
    node.run(values)
    self.nodes.append(node)
    for name in (name for name in node.outputs if name in values):
      axis = self._axis(name, values)
      if axis is None and name in self.from_image:
        raise ValueError(_MIXES)
      if axis is not None and name not in self.steps and values[name].shape[axis] > 1:
        inherited = (self.steps[read] for read in node.reads if read in self.steps)
        self.steps[name] = next(inherited, 1)

  def _axis(self, name: str, values: Mapping[str, Any]) -> int | None:
    """The axis of a value that has shrunk with the batch."""
    shapes = (getattr(trace[name], "shape", ()) for trace in (self.exported, values))
    for axis, (before, now) in enumerate(zip(*shapes, strict=True)):
      if before == now * self.batch:
        return axis
    return None

  def _rewrite(self, node: Node, values: Mapping[str, Any]) -> Node:
    def replace(op: str, **inputs: Any) -> Node:
      return Node(op, {"self": node.first, **inputs}, node.outputs)

    if node.op == "squeeze":  # It must spare the batch's axis, now of length one.
      before, dim = self.exported[node.first.name].shape, node.inputs.get("dim")
      dims = range(len(before)) if dim is None else jax.tree.leaves(dim)
      return replace("squeeze", dim=[d for d in dims if before[d] == 1])
    if self.dynamic or node.op not in (
      *_ops.RESHAPES,
      "expand",
      "repeat",
      *_FILLS,
    ):
      return node
    shape = list(self.exported[node.outputs[0]].shape)
    if node.op in _FILLS:
      if shape[:1] == [self.batch]:
        shape[0] = 1
      return Node(node.op, {**node.inputs, "size": shape}, node.outputs)
    source = node.first.name
    before, axis = self.exported[source].shape, self._axis(source, values)
    if node.op in _ops.RESHAPES:
      if axis is not None:
        stride = self.steps.get(source, 1) * math.prod(before[axis + 1 :])
        self._divide(shape, stride, node.outputs[0])
      return replace("reshape", shape=shape)
    # A weight repeated as often as there are images, like a class token, is shared.
    added = len(shape) - len(before)
    shared = axis is None and shape[0] == self.batch and (added or before[0] == 1)
    if node.op == "repeat":
      repeats = node.inputs["repeats"]
      return replace("repeat", repeats=[1, *repeats[1:]]) if shared else node
    if shared:
      shape[0] = 1
    elif axis is not None:
      shape[added + axis] //= self.batch
    return replace("expand", size=shape)

  def _divide(self, shape: list[int], stride: int, name: str) -> None:
    """Takes the batch out of a shape in which images lie `stride` elements apart."""
    for axis, size in enumerate(shape):
      step, rest = divmod(stride, math.prod(shape[axis + 1 :]))
      if step and not rest and size % (step * self.batch) == 0:
        shape[axis] //= self.batch
        if shape[axis] > 1:
          self.steps[name] = step
        return
    raise ValueError(_MIXES)
