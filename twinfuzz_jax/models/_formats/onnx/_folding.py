"""Computes, once, what depends on neither the pixels nor the weights.

A few bytes of a file can ask for gigabytes, or for hours. So the only operators that
are computed here are those whose result has a size that can be told beforehand, and
whose work is in proportion to it.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from twinfuzz_jax.models._formats.onnx import _file
from twinfuzz_jax.models._formats.onnx._builder import Builder, ints
from twinfuzz_jax.models._formats.onnx._file import Call

_BROADCASTING = """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater
  GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor"""
_NOT_GROWING = """Abs Acos Acosh ArgMax ArgMin Asin Asinh Atan Atanh BitwiseNot Cast
  CastLike Ceil Clip Compress Concat ConcatFromSequence Cos Cosh CumSum DepthToSpace Erf
  Exp EyeLike Flatten Floor GatherElements Identity IsInf IsNaN Log Neg Not Reciprocal
  ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
  ReduceProd ReduceSum ReduceSumSquare Relu Reshape Round ScatterElements ScatterND
  SequenceAt SequenceConstruct SequenceLength Sigmoid Sign Sin Sinh Slice Softmax Split
  SplitToSequence Sqrt Squeeze Tan Tanh TopK Transpose Trilu Unsqueeze"""


def _broadcast(*shapes: Any) -> int:
  return math.prod(np.broadcast_shapes(*shapes))


def _as_many_as_given(*xs: np.ndarray | None, **_: Any) -> int:
  """Twice, for TopK's indices. An empty axis counts as one, which a sum makes of it."""
  return 2 * sum(math.prod(n or 1 for n in x.shape) for x in xs if x is not None)


def _padded(
  x: np.ndarray, pads: Any, value: Any = None, axes: Any = None, **_: Any
) -> int:
  sizes, sides = list(x.shape), ints(pads)
  for axis, side in zip(2 * (ints(axes) or list(range(x.ndim))), sides, strict=True):
    sizes[axis] += max(side, 0)
  return math.prod(sizes)


def _constant(sparse_value: Any = None, **given: Any) -> int:
  if sparse_value is not None:
    raise ValueError("sparse tensors are not supported")
  return sum(np.size(value) for value in given.values())


# The most numbers that each operator returns, given its inputs and attributes.
COUNTS: dict[str, Callable[..., float]] = {
  **dict.fromkeys(
    _BROADCASTING.split(), lambda *xs, **_: _broadcast(*(x.shape for x in xs))
  ),
  **dict.fromkeys(_NOT_GROWING.split(), _as_many_as_given),
  "Constant": _constant,
  "ConstantOfShape": lambda shape, **_: math.prod(ints(shape)),
  "Expand": lambda x, shape: _broadcast(x.shape, ints(shape)),
  "Gather": lambda x, index, axis=0: index.size * x.size / max(x.shape[axis], 1),
  "GatherND": lambda x, index, batch_dims=0: (
    math.prod(index.shape[:-1]) * math.prod(x.shape[batch_dims + index.shape[-1] :])
  ),
  "NonZero": lambda x: x.size * max(x.ndim, 1),
  "OneHot": lambda index, depth, values, **_: max(index.size, 1) * depth.item(),
  "Pad": _padded,
  "Range": lambda start, end, step, **_: 1 + (end.item() - start.item()) / step.item(),
  "Tile": lambda x, repeats: x.size * math.prod(ints(repeats)),
  "Unique": lambda x, **_: 4 * x.size,
}


def fold(b: Builder, call: Call, values: Mapping[str, Any]) -> list[np.ndarray]:
  """The call's results, by ONNX's reference implementation."""
  onnx = _file.package()
  inputs = [values[name] if name else None for name in call.inputs]
  given = {name: values[name] for name in call.reads}
  b.afford(8 * COUNTS[call.op](*inputs, **call.attributes))
  takes, returns = (
    [onnx.helper.make_empty_tensor_value_info(name) for name in names]
    for names in (given, call.outputs)
  )
  graph = onnx.helper.make_graph([call.proto], call.op, takes, returns)
  evaluator = _file.package("onnx.reference").ReferenceEvaluator(graph, {"": b.opset})
  results = list(map(np.asarray, evaluator.run(None, given)))
  if not any(np.may_share_memory(results[0], array) for array in given.values()):
    b.spend(sum(array.nbytes for array in (*given.values(), *results)))  # No mere view.
  return results
