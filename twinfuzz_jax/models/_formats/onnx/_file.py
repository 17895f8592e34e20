"""Reads and writes ONNX files, through the `onnx` package."""

import dataclasses
import functools
import hashlib
import math
import pathlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from twinfuzz_jax import _errors, _plugins

NAME = "model.onnx"
_OLDEST_OPSET = 7
_MAX_ONE_FILE = 2**31 - 2**24  # Bytes. A protocol buffer ends at 2 GiB.
_DATA = ("raw_data", "float_data", "double_data", "int32_data", "data_location")
_MAX_NODES = 2**17  # Once the model's own functions are put in line.
_MARK = "twinfuzz_jax"  # The metadata that marks a file which was written back.
_REMEDY = "Copy it again, or export the model again."


def package(module: str = "onnx") -> Any:
  return _plugins.optional(module, "An ONNX model", "onnx")


@dataclasses.dataclass(frozen=True)
class Call:
  """One node of an ONNX graph. An input that is left out is named ""."""

  op: str  # With its domain in front, unless that is ONNX's own.
  inputs: tuple[str, ...]
  outputs: tuple[str, ...]
  attributes: dict[str, Any]
  proto: Any

  @functools.cached_property
  def reads(self) -> set[str]:
    """Its inputs, and what its branches take from around them."""
    graphs = (a.g for a in self.proto.attribute if a.HasField("g"))
    inner = (call.reads for graph in graphs for call in calls(graph))
    return set(self.inputs).union(*inner) - {""}


def calls(graph: Any) -> list[Call]:
  value_of = package().helper.get_attribute_value

  def call(node: Any) -> Call:
    op = node.op_type
    if node.domain not in ("", "ai.onnx"):
      op = f"{node.domain}.{op}"
    values = {attribute.name: value_of(attribute) for attribute in node.attribute}
    values |= {k: v.decode() for k, v in values.items() if isinstance(v, bytes)}
    return Call(op, tuple(node.input), tuple(node.output), values, node)

  return list(map(call, graph.node))


def leading_to(output: str, calls: Sequence[Call]) -> list[Call]:
  needed, kept = {output}, []
  for call in reversed(calls):
    if needed.intersection(call.outputs):
      needed |= call.reads
      kept.append(call)
  return kept[::-1]


def _tensors(graph: Any) -> Iterator[tuple[str, Any]]:
  """Some exporters write weights as initialisers, and others as Constant nodes."""
  yield from ((tensor.name, tensor) for tensor in graph.initializer)
  for node in graph.node:
    if node.op_type == "Constant" and node.attribute[0].name == "value":
      yield node.output[0], node.attribute[0].t


def arrays(graph: Any) -> dict[str, np.ndarray]:
  to_array = package().numpy_helper.to_array
  return {name: to_array(tensor) for name, tensor in _tensors(graph)}


def opset(model: Any) -> int:
  own = (
    entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")
  )
  return max(own, default=0)


def metadata(model: Any) -> dict[str, str]:
  """Its keys are in lower case, since the standard ignores their case."""
  return {entry.key.lower(): entry.value for entry in model.metadata_props}


def _count_nodes(model: Any) -> float:
  """Thirty functions that each call the next one twice make a billion nodes."""
  bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}

  def count(nodes: Any) -> int:
    total = 0
    for node in nodes:
      total += size_of((node.domain, node.op_type, node.overload))
      total += sum(count(a.g.node) for a in node.attribute if a.HasField("g"))
    return total

  size_of = functools.cache(lambda key: count(bodies[key]) if key in bodies else 1)
  try:
    return count(model.graph.node)
  except RecursionError:  # A function that calls itself.
    return math.inf


def read(path: pathlib.Path) -> Any:
  """The model, with its external data, and its own functions put in line."""
  onnx = package()
  with _errors.reading(path, _REMEDY):
    try:
      model = onnx.load(path, format="protobuf", load_external_data=False)
    except package("google.protobuf.message").DecodeError as error:
      raise ValueError(error) from error
    if not model.graph.node:
      raise ValueError("it holds no graph")
  newest = onnx.defs.onnx_opset_version()
  if not _OLDEST_OPSET <= opset(model) <= newest:
    raise _errors.InputError(
      f"{path} uses opset {opset(model)}, and opsets {_OLDEST_OPSET} to {newest} can "
      "be read. Convert an older one with onnx.version_converter; for a newer one, "
      "upgrade the onnx package."
    )
  if model.functions:
    if _count_nodes(model) > _MAX_NODES:
      raise _errors.InputError(
        f"The functions in {path} unfold into over {_MAX_NODES:,} nodes, which is the "
        "limit. Export the model again, without functions."
      )
    model = package("onnx.inliner").inline_local_functions(model)
  for entry in [entry for entry in model.metadata_props if entry.key == _MARK]:
    model.metadata_props.remove(entry)  # It is no part of the model's fingerprint.
  try:  # This refuses a path or a link that leads out of the folder.
    onnx.load_external_data_for_model(model, str(path.parent.absolute()))
  except (onnx.checker.ValidationError, OSError, ValueError) as error:
    raise _errors.InputError(
      f"{path} keeps its weights in another file, which must be whole, inside the "
      f"model's folder, and no link: {error}"
    ) from error
  return model


@dataclasses.dataclass(frozen=True)
class Skeleton:
  """A serialised model, without the values that a classifier holds.

  Attributes:
    reading: What else the digest covers, where a file can be read in several ways.
  """

  content: bytes
  reading: str

  @classmethod
  def of(cls, model: Any, names: Collection[str], reading: str) -> "Skeleton":
    """Empties the named tensors of `model`."""
    for name, tensor in _tensors(model.graph):
      for field in _DATA if name in names else ():
        tensor.ClearField(field)
    return cls(model.SerializeToString(deterministic=True), reading)

  def digest(self) -> str:
    return hashlib.sha256(self.content + self.reading.encode()).hexdigest()

  def write(self, folder: pathlib.Path, given: Mapping[str, np.ndarray]) -> None:
    """Writes `model.onnx`. Each tensor keeps its type, such as float16."""
    onnx = package()
    model, size = onnx.load_from_string(self.content), len(self.content)
    for name, tensor in _tensors(model.graph):
      if name in given:
        array = given[name].astype(
          onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        )
        tensor.raw_data = onnx.numpy_helper.from_array(array).raw_data
        size += array.nbytes
    onnx.save(
      model,
      folder / NAME,
      save_as_external_data=size > _MAX_ONE_FILE,
      location=f"{NAME}.data",
    )
