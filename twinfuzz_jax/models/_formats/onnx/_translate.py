"""Translates an ONNX graph into PyTorch's operators, for one shape of input."""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors
from twinfuzz_jax.models._formats._program import _graph, _ops
from twinfuzz_jax.models._formats._program._graph import Graph, Ref
from twinfuzz_jax.models._formats.onnx import (
  _attributes,
  _file,
  _folding,
  _layer_ops,
  _ml_ops,
  _tensor_ops,
  _weights,
)
from twinfuzz_jax.models._formats.onnx._builder import (
  Builder,
  UnsupportedError,
  Value,
  known,
)
from twinfuzz_jax.models._formats.onnx._file import Call
from twinfuzz_jax.models._formats.onnx._input import Input

OPERATORS = _tensor_ops.TABLE | _layer_ops.TABLE | _ml_ops.TABLE
_QUANTISED = ("Quantize", "Dequantize", "QLinear", "Integer", "QGemm", "MatMulNBits")
_REPLACE = (
  "Export the model without that, or scan it through a function that runs it, as a "
  "black box."
)


def refuse_quantised(calls: Sequence[Call], path: object) -> None:
  if found := sorted({c.op for c in calls if any(q in c.op for q in _QUANTISED)}):
    raise _errors.InputError(
      f"{path} is quantised ({', '.join(found)}). Rounding has no gradient, so attacks "
      "would overstate its robustness. Give the float model that it was made from; or "
      "scan this one through a function that runs it, as a black box."
    )


def _refuse_missing(calls: Sequence[Call], varying: set[str], path: object) -> None:
  missing = set()
  for call in calls:
    if call.op in _weights.SIZES:
      continue
    if runs := bool(varying & call.reads):
      varying.update(call.outputs)
    folds = not runs and call.op in _folding.COUNTS
    if not folds and call.op not in (*OPERATORS, "If"):
      missing.add(call.op)
  if missing:
    fused = any(op.startswith("com.microsoft.") for op in missing)
    remedy = "Export it without a runtime's own optimisations." if fused else _REPLACE
    raise _errors.InputError(
      f"{path} uses operators that are not supported: {', '.join(sorted(missing))}. "
      f"{remedy}"
    )


def _results(b: Builder, call: Call, values: dict[str, Value]) -> Any:
  inputs = [values[name] if name else None for name in call.inputs]
  if call.op == "If":
    _attributes.check_standard(call, b.opset)
    branch = call.attributes["then_branch" if known(inputs[0]) else "else_branch"]
    inner = values | _file.arrays(branch)
    run(b, _file.calls(branch), inner)
    return [inner[output.name] for output in branch.output]
  if call.op in _folding.COUNTS and not any(isinstance(x, Ref) for x in inputs):
    _attributes.check_standard(call, b.opset)
    return _folding.fold(b, call, values)
  if call.op not in OPERATORS:
    raise UnsupportedError("this operator is not supported")
  _attributes.check_translated(call, OPERATORS[call.op])
  return OPERATORS[call.op](b, *inputs, **call.attributes)


def run(b: Builder, calls: Sequence[Call], values: dict[str, Value]) -> None:
  """Adds each call's results to `values`."""
  for call in (call for call in calls if call.outputs[0] not in values):
    try:
      b.outputs = call.outputs
      results = _results(b, call, values)
    except _errors.InputError:
      raise
    except (*_graph.FAILURES, MemoryError, RuntimeError) as error:
      cause = f"{error} is missing" if isinstance(error, KeyError) else error
      raise _errors.InputError(
        f"{call.op} (node {call.outputs[0]}): {cause}"
      ) from error
    results = results if isinstance(results, list) else [results]
    values.update(zip(call.outputs, results, strict=False))  # Some are never read.


def translate(
  calls: Sequence[Call],
  arrays: Mapping[str, np.ndarray],
  given: Input,
  output: str,
  *,
  opset: int,
  path: object,
) -> Graph:
  """The graph from an image to `output`."""
  trainable, statistics = _weights.find(calls, arrays)
  stored: Collection[str] = trainable | statistics
  _refuse_missing(calls, {given.name, *stored}, path)
  batch, (height, width, channels) = given.batch, given.image_shape
  b = Builder(opset, batch, given.name, sum(a.nbytes for a in arrays.values()))
  values: dict[str, Value] = {**arrays, **{name: Ref(name) for name in stored}}

  def trace(weights: Mapping[str, jax.Array], images: jax.Array) -> None:
    b.values |= {**weights, given.name: _ops.Image(images)}
    b.check_size(x := Ref(given.name))
    if not given.channels_first:
      x = b("permute", x, dims=[0, 2, 3, 1])
    if b.shape(x) != given.sizes:
      x = b("reshape", x, shape=list(given.sizes))
    values[given.name] = x
    run(b, calls, values)

  specs = {
    name: jax.ShapeDtypeStruct(arrays[name].shape, jnp.float32) for name in stored
  }
  images = jax.ShapeDtypeStruct((batch, *given.image_shape), jnp.float32)
  try:
    jax.eval_shape(trace, specs, images)
  except ValueError as error:
    if isinstance(error.__cause__, UnsupportedError):
      raise _errors.InputError(
        f"Cannot run {path}, because of {error}. {_REPLACE}"
      ) from error
    raise _errors.InputError(
      f"Cannot run {path} on images of shape {given.image_shape}, because of {error}. "
      "Check `input_shape=`, or replace that layer."
    ) from error
  result = values.get(output)
  if not isinstance(result, Ref):
    raise _errors.InputError(f"The output of {path} does not depend on its input.")
  nodes, needed = _graph.leading_to(result.name, b.nodes)
  readers = collections.Counter(name for node in nodes for name in node.reads)
  return Graph(
    nodes,
    given.name,
    result.name,
    weights={name: name for name in sorted(needed.intersection(stored))},
    trainable=frozenset(needed & trainable),
    sizes=(batch, channels, height, width),
    dynamic=(False,) * 4,
    constants={name: a for name, a in b.constants.items() if name in needed},
    # Exporters store equal tensors once, and one tensor cannot follow two layers.
    frozen=frozenset(name for name in statistics if readers[name] > 1),
  )
