"""Collects the nodes that an ONNX graph is translated into."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax.models._formats._program import _ops
from twinfuzz_jax.models._formats._program._graph import Node, Ref

Value = Ref | np.ndarray  # Computed in every pass, or known beforehand.


def known(value: Any) -> np.ndarray:
  """An input that sets a shape or an option, and so cannot wait for the image."""
  if isinstance(value, Ref):
    raise ValueError(f"its input {value.name} is not a constant")
  return np.asarray(value)


def ints(value: Any) -> list[int]:
  return [] if value is None else [int(n) for n in known(value).ravel()]


class Builder:
  """Runs each node as it is added, under a trace, so that every shape is known.

  Attributes:
    outputs: The names of the ONNX node that is being translated.
    from_image: The names of the values that depend on the image.
  """

  def __init__(
    self, opset: int, batch: int, image: str, values: dict[str, Any]
  ) -> None:
    self.opset, self.batch, self.values = opset, batch, values
    self.outputs: tuple[str, ...] = (image,)
    self.from_image = {image}
    self.nodes: list[Node] = []
    self.constants: dict[str, np.ndarray] = {}

  def shape(self, value: Value) -> tuple[int, ...]:
    return (self.values[value.name] if isinstance(value, Ref) else value).shape

  def dtype(self, value: Value) -> np.dtype:
    array = self.values[value.name] if isinstance(value, Ref) else value
    return (array.array if isinstance(array, _ops.Image) else array).dtype

  def __call__(self, op: str, first: Any, /, **inputs: Any) -> Ref:
    """Adds a call of one of PyTorch's operators, with its arguments by name."""
    given = jax.tree.map(self._stored, [first, *inputs.values()])
    node = Node(op, dict(zip(("input", *inputs), given, strict=True)), (self._name(),))
    node.run(self.values)
    self.nodes.append(node)
    if self.from_image.intersection(node.reads):
      self.from_image.update(node.outputs)
    return Ref(node.outputs[0])

  def _stored(self, value: Any) -> Any:
    if not isinstance(value, np.ndarray):
      return value
    name = f"constant:{len(self.constants)}"
    self.constants[name] = value.astype(_ops.working_dtype(value.dtype))
    self.values[name] = jnp.asarray(self.constants[name])
    return Ref(name)

  def _name(self) -> str:
    """Layers without weights are known by this, so it follows the file's own name."""
    name = self.outputs[0]
    return f"{name}:{len(self.nodes)}" if name in self.values else name
