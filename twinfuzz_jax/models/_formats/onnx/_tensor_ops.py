"""ONNX's arithmetic, reductions and changes of shape, as PyTorch's operators.

Each takes the builder, then the node's inputs in order and its attributes by name.
Many attributes became inputs in a later opset, and one argument serves for both.
An attribute without an argument is refused, so none of these takes `**keywords`.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from twinfuzz_jax.models._formats._program import _ops
from twinfuzz_jax.models._formats._program._graph import Ref
from twinfuzz_jax.models._formats.onnx import _file
from twinfuzz_jax.models._formats.onnx._builder import (
  Builder,
  UnsupportedError,
  Value,
  ints,
  known,
)

Translation = Callable[..., Any]


def unary(op: str) -> Translation:
  return lambda b, x: b(op, x)


def _folded(op: str) -> Translation:
  """An operator of two or more inputs."""
  return lambda b, *xs: functools.reduce(lambda x, y: b(op, x, other=y), xs)


def _divide(b: Builder, x: Value, y: Value) -> Ref:
  whole = np.issubdtype(b.dtype(x), np.integer)
  return b("div", x, other=y, rounding_mode="trunc" if whole else None)


def _power(b: Builder, x: Value, y: Value) -> Ref:
  # A whole exponent is a product, with derivatives at zero and below.
  if isinstance(y, np.ndarray) and y.size == 1 and float(y.item()).is_integer():
    return b("pow", x, exponent=int(y.item()))
  return b("pow", x, exponent=y)


def _to(b: Builder, x: Value, dtype: np.dtype) -> Ref:
  if not re.fullmatch(r"bool|u?int(8|16|32|64)|b?float(16|32|64)", dtype.name):
    raise UnsupportedError(f"a cast to {dtype} is not supported")
  return b("to", x, dtype=_ops.working_dtype(dtype))


# `saturate` and `round_mode` apply only to floats of eight bits, which are refused.
def _cast(
  b: Builder, x: Value, to: int, saturate: int = 1, round_mode: str = "up"
) -> Ref:
  return _to(b, x, _file.package().helper.tensor_dtype_to_np_dtype(to))


def _cast_like(
  b: Builder, x: Value, like: Value, saturate: int = 1, round_mode: str = "up"
) -> Value:
  if isinstance(x, np.ndarray):
    b.spend(x.size * b.dtype(like).itemsize)
    return x.astype(b.dtype(like))
  return _to(b, x, b.dtype(like))


def _reduction(op: str, squared: bool = False, **settings: Any) -> Translation:
  def translate(
    b: Builder,
    x: Value,
    axes: Any = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
  ) -> Value:
    x = b("square", x) if squared else x
    if noop_with_empty_axes and not ints(axes):
      if settings:
        raise UnsupportedError("a norm over no axes is not supported")
      return x
    return b(op, x, dim=ints(axes), keepdim=bool(keepdims), **settings)

  return translate


def _reshape(b: Builder, x: Value, shape: Value, allowzero: int = 0) -> Ref:
  old = b.shape(x)
  sizes = [n if n or allowzero else old[i] for i, n in enumerate(ints(shape))]
  return b("reshape", x, shape=sizes)


def _flatten(b: Builder, x: Value, axis: int = 1) -> Ref:
  shape = b.shape(x)
  return b("reshape", x, shape=[math.prod(shape[:axis]), math.prod(shape[axis:])])


def _squeeze(b: Builder, x: Value, axes: Any = None) -> Ref:
  return b("squeeze", x, dim=ints(axes) or None)


def _unsqueeze(b: Builder, x: Value, axes: Any) -> Ref:
  return b("unsqueeze", x, dim=ints(axes))


def _transpose(b: Builder, x: Value, perm: Sequence[int] = ()) -> Ref:
  return b("permute", x, dims=list(perm or reversed(range(len(b.shape(x))))))


def _concat(b: Builder, *parts: Value, axis: int) -> Ref:
  def shared(part: Value) -> Value:
    """An export for a fixed batch may hold a copy of a class token for each image."""
    shape = b.shape(part)
    varies = isinstance(part, Ref) and part.name in b.from_image
    if varies or b.batch == 1 or shape[0] != b.batch or axis % len(shape) == 0:
      return part
    return b("expand", b("mean", part, dim=[0], keepdim=True), size=list(shape))

  return b("cat", list(map(shared, parts)), dim=axis)


def _split(
  b: Builder, x: Value, split: Any = None, axis: int = 0, num_outputs: int = 0
) -> list[Ref]:
  count = len(b.outputs)
  sizes = ints(split) or [-(-b.shape(x)[axis] // count)] * count
  ends = np.cumsum(sizes).tolist()
  return [
    b("slice", x, dim=axis, start=end - size, end=end)
    for size, end in zip(sizes, ends, strict=True)
  ]


def _slice(
  b: Builder, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Value:
  for i, (start, end) in enumerate(zip(ints(starts), ints(ends), strict=True)):
    axis = i if axes is None else ints(axes)[i]
    step = 1 if steps is None else ints(steps)[i]
    if step > 0:
      x = b("slice", x, dim=axis, start=start, end=end, step=step)
    else:
      index = np.arange(b.shape(x)[axis])[start:end:step]
      x = b("index_select", x, dim=axis, index=index)
  return x


def _gather(b: Builder, x: Value, indices: Value, axis: int = 0) -> Ref:
  if isinstance(indices, np.ndarray) and indices.ndim == 0:
    return b("select", x, dim=axis, index=int(indices))
  return b("index_select", x, dim=axis, index=indices)


def _expand(b: Builder, x: Value, shape: Value) -> Ref:
  return b("expand", x, size=list(np.broadcast_shapes(b.shape(x), ints(shape))))


def _pad(
  b: Builder,
  x: Value,
  pads: Any,
  value: Any = None,
  axes: Any = None,
  mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Ref:
  rank = len(b.shape(x))
  sides = np.zeros((rank, 2), int)
  sides[ints(axes) or slice(None)] = np.reshape(ints(pads), (2, -1)).T
  how = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
  fill = None if value is None else float(known(value).item())
  return b("pad", x, pad=sides[::-1].ravel().tolist(), mode=how, value=fill)


def _space_to_depth(
  b: Builder, x: Value, blocksize: int, mode: Literal["DCR"] = "DCR"
) -> Ref:
  (n, c, h, w), k = b.shape(x), blocksize
  blocks = b("reshape", x, shape=[n, c, h // k, k, w // k, k])
  moved = b("permute", blocks, dims=[0, 3, 5, 1, 2, 4])
  return b("reshape", moved, shape=[n, c * k * k, h // k, w // k])


def _shape(b: Builder, x: Value, start: int = 0, end: int | None = None) -> np.ndarray:
  return np.array(b.shape(x)[start:end], np.int64)


_SAME_NAMES = ("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Neg", "Reciprocal")
_FOLDED = {
  **{"Add": "add", "Sub": "sub", "Mul": "mul", "Sum": "add"},
  **{"Max": "maximum", "Min": "minimum", "And": "logical_and", "Or": "logical_or"},
  **{"Equal": "eq", "Less": "lt", "LessOrEqual": "le"},
  **{"Greater": "gt", "GreaterOrEqual": "ge"},
}
TABLE: dict[str, Translation] = {
  **{
    name: unary(name.lower()) for name in (*_SAME_NAMES, "Round", "Sign", "Sin", "Sqrt")
  },
  **{name: _folded(op) for name, op in _FOLDED.items()},
  "Cast": _cast,
  "CastLike": _cast_like,
  "Concat": _concat,
  "Div": _divide,
  "Einsum": lambda b, *xs, equation: b("einsum", equation, tensors=list(xs)),
  "Expand": _expand,
  "Flatten": _flatten,
  "Gather": _gather,
  "Identity": lambda b, x: x,
  "Mean": lambda b, *xs: b("div", _folded("add")(b, *xs), other=len(xs)),
  "Not": unary("logical_not"),
  "Pad": _pad,
  "Pow": _power,
  "ReduceL1": _reduction("linalg_vector_norm", ord=1),
  "ReduceL2": _reduction("linalg_vector_norm", ord=2),
  "ReduceLogSumExp": _reduction("logsumexp"),
  "ReduceMax": _reduction("amax"),
  "ReduceMean": _reduction("mean"),
  "ReduceMin": _reduction("amin"),
  "ReduceSum": _reduction("sum"),
  "ReduceSumSquare": _reduction("sum", squared=True),
  "Reshape": _reshape,
  "Shape": _shape,
  "Size": lambda b, x: np.array(math.prod(b.shape(x)), np.int64),
  "Slice": _slice,
  "SpaceToDepth": _space_to_depth,
  "Split": _split,
  "Squeeze": _squeeze,
  "Tile": lambda b, x, repeats: b("repeat", x, repeats=ints(repeats)),
  "Transpose": _transpose,
  "Unsqueeze": _unsqueeze,
  "Where": lambda b, condition, x, y: b("where", condition, self=x, other=y),
}
