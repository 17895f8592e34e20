"""Collects the nodes that an ONNX graph is translated into."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax.models._formats._program import _ops
from twinfuzz_jax.models._formats._program._graph import Node, Ref

Value = Ref | np.ndarray  # Computed in every pass, or known beforehand.

# The bytes of constants that a file may read and write, beyond a multiple of its own.
_ALLOWANCE, _PER_STORED_BYTE = 2**28, 8
_MAX_NUMBERS = 2**28  # In one tensor, for one image.


class UnsupportedError(ValueError):
  """A node that cannot run here on images of any size."""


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

  def __init__(self, opset: int, batch: int, image: str, stored_bytes: int) -> None:
    self.opset, self.batch = opset, batch
    self.values: dict[str, Any] = {}
    self._limit = _ALLOWANCE + _PER_STORED_BYTE * stored_bytes
    self._spent = 0
    self.outputs: tuple[str, ...] = (image,)
    self.from_image = {image}
    self.nodes: list[Node] = []
    self.constants: dict[str, np.ndarray] = {}

  def shape(self, value: Value) -> tuple[int, ...]:
    return (self.values[value.name] if isinstance(value, Ref) else value).shape

  def dtype(self, value: Value) -> np.dtype:
    array = self.values[value.name] if isinstance(value, Ref) else value
    return (array.array if isinstance(array, _ops.Image) else array).dtype

  def afford(self, size: float) -> None:
    """Raises unless there is room for another `size` bytes of constants."""
    if not self._spent + size <= self._limit:
      raise UnsupportedError(
        f"computing the file's constants would take over {self._limit >> 20} MiB, the "
        "limit for a file of its size (initialisers need no computing)"
      )

  def spend(self, size: int) -> None:
    self.afford(size)
    self._spent += size

  def check_size(self, value: Ref) -> None:
    count = math.prod(self.shape(value))
    if value.name not in self.from_image:
      self.afford(4 * count)  # It is computed in each pass, and not kept.
    elif count > _MAX_NUMBERS * self.batch:
      raise ValueError(
        f"a tensor of {count // self.batch:,} numbers for each image, where the "
        f"limit is {_MAX_NUMBERS:,}"
      )

  def __call__(self, op: str, first: Any, /, **inputs: Any) -> Ref:
    """Adds a call of one of PyTorch's operators, with its arguments by name."""
    given = jax.tree.map(self._stored, [first, *inputs.values()])
    node = Node(op, dict(zip(("input", *inputs), given, strict=True)), (self._name(),))
    node.run(self.values)
    self.nodes.append(node)
    if self.from_image.intersection(node.reads):
      self.from_image.update(node.outputs)
    self.check_size(result := Ref(node.outputs[0]))
    return result

  def _stored(self, value: Any) -> Any:
    if not isinstance(value, np.ndarray):
      return value
    self.spend(value.nbytes)
    name = f"constant:{len(self.constants)}"
    self.constants[name] = value.astype(_ops.working_dtype(value.dtype))
    self.values[name] = jnp.asarray(self.constants[name])
    return Ref(name)

  def _name(self) -> str:
    """Layers without weights are known by this, so it follows the file's own name."""
    name = self.outputs[0]
    return f"{name}:{len(self.nodes)}" if name in self.values else name
