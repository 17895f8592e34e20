"""PyTorch's tensor operators in JAX: arithmetic, reductions and changes of shape.

Each takes its first argument by position and the rest by their names in
PyTorch's schema. Several results come as a list.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Operator = Callable[..., Any]
Dims = int | Sequence[int] | None
_PLACE = (0, 3, 1, 2)  # Where each axis of NCHW lies in NHWC.


@dataclasses.dataclass(frozen=True)
class Image:
  """A tensor that PyTorch sees as NCHW, held as NHWC while operators allow it."""

  array: jax.Array

  @property
  def shape(self) -> tuple[int, ...]:
    return tuple(self.array.shape[i] for i in _PLACE)


Tensor = jax.Array | Image


def working_dtype(dtype: Any) -> Any:
  """The type that stands for `dtype` here: all floats are float32."""
  if jnp.issubdtype(dtype, jnp.floating):
    return np.float32
  return np.int32 if dtype == np.int64 else dtype


def plain(x: Tensor) -> jax.Array:
  """`x` with its axes in PyTorch's order."""
  return x.array.transpose(_PLACE) if isinstance(x, Image) else x


def channels_last(x: Tensor) -> jax.Array:
  return x.array if isinstance(x, Image) else jnp.moveaxis(x, 1, -1)


def channels_first(x: jax.Array) -> Tensor:
  return Image(x) if x.ndim == 4 else jnp.moveaxis(x, -1, 1)


def in_order(function: Operator) -> Operator:
  """An operator that needs PyTorch's order of axes."""

  def call(*args: Any, **keywords: Any) -> Any:
    args, keywords = jax.tree.map(plain, (args, keywords))
    return function(*args, **keywords)

  return call


def pointwise(function: Operator) -> Operator:
  """An operator that works in any order of axes, and broadcasts."""

  def align(x: Any) -> Any:
    if isinstance(x, jax.Array):
      return channels_last(x.reshape((1,) * (4 - x.ndim) + x.shape))
    return x.array if isinstance(x, Image) else x

  def call(*args: Any, **keywords: Any) -> Any:
    given = [*args, *keywords.values()]
    wide = any(isinstance(x, jax.Array) and x.ndim > 4 for x in given)
    if wide or not any(isinstance(x, Image) for x in given):
      return in_order(function)(*args, **keywords)
    args, keywords = jax.tree.map(align, (args, keywords))
    return Image(function(*args, **keywords))

  return call


def along(function: Operator) -> Operator:
  """An operator along `dim` that keeps the rank, so an `Image` stays one."""

  def call(x: Any, dim: int = 0, **keywords: Any) -> Any:
    if not any(isinstance(leaf, Image) for leaf in jax.tree.leaves(x)):
      return function(x, dim, **keywords)
    result = function(jax.tree.map(channels_last, x), _PLACE[dim], **keywords)
    return jax.tree.map(Image, result)

  return call


def _reduction(function: Operator) -> Operator:
  def call(
    x: Any,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: np.dtype | None = None,
    **keywords: Any,
  ) -> Any:
    dims = (dim,) if isinstance(dim, int) else tuple(dim or range(len(x.shape)))
    if isinstance(x, Image):
      axes = tuple(_PLACE[d] for d in dims)
      y = Image(function(x.array, axis=axes, keepdims=True, **keywords))
      return y if keepdim else plain(y).squeeze(dims)
    return function(x, axis=dims, keepdims=keepdim, **keywords)

  return call


def _variance(
  x: jax.Array, unbiased: bool = True, correction: float | None = None, **axes: Any
) -> jax.Array:
  return jnp.var(x, ddof=int(unbiased if correction is None else correction), **axes)


def _abs(x: jax.Array) -> jax.Array:
  return x * jnp.sign(x)  # PyTorch's gradient at zero is zero.


def _vector_norm(x: jax.Array, ord: float = 2, **axes: Any) -> jax.Array:
  if not 0 < ord < math.inf:
    raise ValueError(f"a norm of order {ord} is not supported")
  total = jnp.sum(x * x if ord == 2 else _abs(x) ** ord, **axes)
  return jnp.where(total > 0, jnp.where(total > 0, total, 1) ** (1 / ord), 0)


def _max(
  x: Any, dim: int | None = None, keepdim: bool = False, other: Any = None
) -> Any:
  if dim is None:
    return x.max() if other is None else jnp.maximum(x, other)
  index = jnp.argmax(x, dim, keepdims=True)
  results = [jnp.take_along_axis(x, index, dim), index]
  return results if keepdim else [result.squeeze(dim) for result in results]


def clamp(
  x: jax.Array,
  min: jax.typing.ArrayLike | None = None,
  max: jax.typing.ArrayLike | None = None,
) -> jax.Array:
  # Unlike `jnp.clip`, this passes the whole gradient at a bound.
  x = x if min is None else jnp.where(x < min, min, x)
  return x if max is None else jnp.where(x > max, max, x)


def _divide(x: Any, other: Any, rounding_mode: str | None = None) -> jax.Array:
  if rounding_mode is None:
    return x / other
  rounded = {"floor": jnp.floor, "trunc": jnp.trunc}[rounding_mode](x / other)
  return rounded.astype(jnp.result_type(x, other))


def _scaled(x: Any, factor: float) -> Any:
  return x if factor == 1 else x * factor


def _cast(x: jax.Array, dtype: np.dtype | None = None, **_: object) -> jax.Array:
  return x if dtype is None else x.astype(dtype)


def _reshape(x: jax.Array, size: Any = None, shape: Any = None) -> jax.Array:
  return x.reshape(size if shape is None else shape)


def _flatten(x: jax.Array, start_dim: int = 0, end_dim: int = -1) -> jax.Array:
  return jax.lax.collapse(x, start_dim % x.ndim, end_dim % x.ndim + 1)


def _unflatten(x: jax.Array, dim: int, sizes: Sequence[int]) -> jax.Array:
  return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim % x.ndim + 1 :])


def _squeeze(x: jax.Array, dim: Dims = None) -> jax.Array:
  dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
  return x.squeeze(tuple(d for d in dims if x.shape[d] == 1))


def _permute(x: Tensor, dims: Sequence[int]) -> Tensor:
  order = tuple(d % len(dims) for d in dims)
  if isinstance(x, Image):
    return x.array.transpose([_PLACE[d] for d in order])
  return Image(x) if order == _PLACE else x.transpose(order)


def _expand(x: jax.Array, size: Sequence[int], implicit: bool = False) -> jax.Array:
  own = (1,) * (len(size) - x.ndim) + x.shape
  return jnp.broadcast_to(
    x, [a if b < 0 else b for a, b in zip(own, size, strict=True)]
  )


def _as_strided(x: Tensor, size: Sequence[int], stride: Sequence[int]) -> Tensor:
  """Only as global pooling uses it, to name another memory format."""
  if not x.shape[1:] == tuple(size[1:]) == (stride[0], 1, 1) or stride[1] != 1:
    raise ValueError("as_strided is supported only after global pooling")
  return x


def _span(dim: int, rank: int, index: object) -> tuple[object, ...]:
  return (slice(None),) * (dim % rank) + (index,)


def _slice(
  x: jax.Array,
  dim: int,
  start: int | None = None,
  end: int | None = None,
  step: int = 1,
) -> jax.Array:
  start, end, step = slice(start, end, step).indices(x.shape[dim])
  return jax.lax.slice_in_dim(x, start, max(start, end), step, dim % x.ndim)


def _slice_scatter(
  x: jax.Array,
  src: jax.Array,
  dim: int = 0,
  start: int | None = None,
  end: int | None = None,
  step: int = 1,
) -> jax.Array:
  span = slice(*slice(start, end, step).indices(x.shape[dim]))
  return x.at[_span(dim, x.ndim, span)].set(src)


def _split(
  x: jax.Array, dim: int, split_size: Any = None, split_sizes: Any = None
) -> list[jax.Array]:
  if split_sizes is not None:
    return jnp.split(x, np.cumsum(split_sizes)[:-1], dim)
  return jnp.split(x, list(range(split_size, x.shape[dim], split_size)), dim)


def _pad(x: Any, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
  pairs = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
  pairs = [(0, 0)] * (len(x.shape) - len(pairs)) + pairs
  array = x
  if isinstance(x, Image):
    array, pairs = x.array, [pairs[i] for i in (0, 2, 3, 1)]
  if mode == "constant":
    fill = jnp.asarray(value or 0, array.dtype)
    array = jax.lax.pad(array, fill, [(*pair, 0) for pair in pairs])
  else:
    modes = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
    array = jnp.pad(array, pairs, modes[mode])
  return Image(array) if isinstance(x, Image) else array


def _index(x: jax.Array, indices: Sequence[Any]) -> jax.Array:
  return x[tuple(slice(None) if i is None else i for i in indices)]


def _full(
  size: Sequence[int], fill_value: float, dtype: np.dtype | None = None, **_: object
) -> jax.Array:
  return jnp.full(size, fill_value, dtype)


def _full_like(
  x: jax.Array, fill_value: float, dtype: np.dtype | None = None, **_: object
) -> jax.Array:
  return jnp.full_like(x, fill_value, dtype)


def _arange(
  first: float,
  end: Any = None,
  step: Any = None,
  dtype: np.dtype | None = None,
  **_: object,
) -> jax.Array:
  return jnp.arange(first, end, step, dtype)


def _binary(function: Operator) -> Operator:
  return lambda x, other: function(x, other)


def _on_sizes(function: Operator) -> Operator:
  return lambda a, **others: function(a, *others.values())


COPIES = ("alias", "clone", "contiguous", "lift_fresh_copy", "to", "_to_copy")
RESHAPES = ("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze")
TRANSPOSES = ("permute", "transpose", "t", "numpy_T")
# Their results may share memory with their first argument.
VIEWS = frozenset(
  {*RESHAPES, *TRANSPOSES, "alias", "contiguous", "to", "type_as", "detach", "expand"}
  | {"unsqueeze", "select", "slice", "unbind", "chunk", "split", "split_with_sizes"}
  | {"as_strided", "view_as", "expand_as"}
)

_POINTWISE: dict[str, Operator] = {
  **dict.fromkeys(COPIES, _cast),
  **{n: getattr(jnp, n) for n in ("exp", "log", "sqrt", "square", "reciprocal")},
  **{n: getattr(jnp, n) for n in ("ceil", "floor", "round", "sign", "logical_not")},
  **{n: getattr(jnp, n) for n in ("cos", "sin")},
  **{n: _binary(getattr(jnp, n)) for n in ("logical_and", "logical_or", "remainder")},
  **{n: _binary(getattr(operator, n)) for n in ("mul", "eq", "ne", "lt", "le")},
  **{n: _binary(getattr(operator, n)) for n in ("gt", "ge")},
  **dict.fromkeys(("clamp", "clip", "clamp_min", "clamp_max"), clamp),
  "abs": _abs,
  "add": lambda x, other, alpha=1: x + _scaled(other, alpha),
  "addcmul": lambda x, tensor1, tensor2, value=1: x + _scaled(tensor1 * tensor2, value),
  "copy": lambda x, src, **_: jnp.broadcast_to(src, x.shape).astype(x.dtype),
  "detach": jax.lax.stop_gradient,
  "div": _divide,
  "erf": jax.lax.erf,
  "expand_as": lambda x, other: jnp.broadcast_to(x, other.shape),
  "fill": lambda x, value: jnp.full_like(x, value),
  "floor_divide": _binary(jnp.floor_divide),
  "full_like": _full_like,
  "masked_fill": lambda x, mask, value: jnp.where(mask, value, x),
  "maximum": _binary(jnp.maximum),
  "minimum": _binary(jnp.minimum),
  "neg": jnp.negative,
  "ones_like": functools.partial(_full_like, fill_value=1),
  "pow": lambda x, exponent: x**exponent,
  "rsqrt": jax.lax.rsqrt,
  "rsub": lambda x, other, alpha=1: other - _scaled(x, alpha),
  "sub": lambda x, other, alpha=1: x - _scaled(other, alpha),
  "where": lambda condition, self, other: jnp.where(condition, self, other),
  "zeros_like": functools.partial(_full_like, fill_value=0),
}
_IN_ORDER: dict[str, Operator] = {
  **dict.fromkeys(("view", "reshape", "_unsafe_view"), _reshape),
  **dict.fromkeys(("t", "numpy_T"), jnp.transpose),
  "arange": _arange,
  "einsum": lambda equation, tensors, path=None: jnp.einsum(equation, *tensors),
  "expand": _expand,
  "flatten": _flatten,
  "flip": lambda x, dims: jnp.flip(x, dims),
  "full": _full,
  "index": _index,
  "index_select": lambda x, dim, index: jnp.take(x, index, dim),
  "max": _max,
  "new_ones": lambda x, size, dtype=None, **_: jnp.ones(size, dtype or x.dtype),
  "new_zeros": lambda x, size, dtype=None, **_: jnp.zeros(size, dtype or x.dtype),
  "ones": functools.partial(_full, fill_value=1.0),
  "repeat": lambda x, repeats: jnp.tile(x, repeats),
  "roll": lambda x, shifts, dims=(): jnp.roll(x, shifts, dims or None),
  "scalar_tensor": lambda s, **keywords: _full((), s, **keywords),
  "select": lambda x, dim, index: x[_span(dim, x.ndim, index)],
  "select_scatter": lambda x, src, dim, index: x.at[_span(dim, x.ndim, index)].set(src),
  "slice_scatter": _slice_scatter,
  "squeeze": _squeeze,
  "stack": lambda tensors, dim=0: jnp.stack(tensors, dim),
  "transpose": lambda x, dim0, dim1: x.swapaxes(dim0, dim1),
  "type_as": lambda x, other: x.astype(other.dtype),
  "unbind": lambda x, dim=0: list(jnp.unstack(x, axis=dim)),
  "unflatten": _unflatten,
  "unsqueeze": lambda x, dim: jnp.expand_dims(x, dim),
  "view_as": lambda x, other: x.reshape(other.shape),
  "zeros": functools.partial(_full, fill_value=0.0),
}
_ALONG: dict[str, Operator] = {
  **dict.fromkeys(("cat", "concat"), jnp.concatenate),
  **dict.fromkeys(("split", "split_with_sizes"), _split),
  **dict.fromkeys(("softmax", "_softmax"), lambda x, dim, **_: jax.nn.softmax(x, dim)),
  **dict.fromkeys(
    ("log_softmax", "_log_softmax"), lambda x, dim, **_: jax.nn.log_softmax(x, dim)
  ),
  "chunk": lambda x, dim, chunks: _split(x, dim, -(-x.shape[dim] // chunks)),
  "slice": _slice,
}
_REDUCTIONS: dict[str, Operator] = {
  **{name: getattr(jnp, name) for name in ("amax", "amin", "any", "mean", "sum")},
  "linalg_vector_norm": _vector_norm,
  "logsumexp": jax.nn.logsumexp,
  "std": lambda x, **keywords: jnp.sqrt(_variance(x, **keywords)),
  "var": _variance,
}
# Dynamic sizes are computed by nodes of the graph, on plain numbers.
_SIZES: dict[str, Operator] = {
  **{f"_operator.{n}": getattr(operator, n) for n in ("add", "sub", "mul", "neg")},
  **{f"_operator.{n}": getattr(operator, n) for n in ("floordiv", "truediv", "mod")},
  "math.trunc": math.trunc,
  "torch.sym_float": float,
  "torch.sym_max": max,
  "torch.sym_min": min,
}
TABLE: dict[str, Operator] = {
  **{name: pointwise(f) for name, f in _POINTWISE.items()},
  **{name: in_order(f) for name, f in _IN_ORDER.items()},
  **{name: along(f) for name, f in _ALONG.items()},
  **{name: _reduction(f) for name, f in _REDUCTIONS.items()},
  **{name: _on_sizes(f) for name, f in _SIZES.items()},
  **dict.fromkeys(("pad", "constant_pad_nd"), _pad),
  "as_strided": _as_strided,
  "permute": _permute,
  "sym_size": lambda x, dim: x.shape[dim],
}
