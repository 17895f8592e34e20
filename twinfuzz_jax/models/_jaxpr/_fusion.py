"""Finds convolution, ReLU and 2x2 max pooling in an import, for the fused kernel.

Only the block's result is replaced. Its separate steps stay in the trace, and XLA drops
them unless their activations are read.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from twinfuzz_jax import kernels
from twinfuzz_jax._runtime import _jax_internals as internals

_MAX_WEIGHTS = 2**15  # With more, they leave the cache and the fused kernel is slower.
_CHANNELS_LAST = jax.lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))
_PLAIN_CONV = {
  **dict.fromkeys(("window_strides", "lhs_dilation", "rhs_dilation"), (1, 1)),
  **dict.fromkeys(("feature_group_count", "batch_group_count"), 1),
  "dimension_numbers": _CHANNELS_LAST,
}
_HALVING = {
  **dict.fromkeys(("window_dimensions", "window_strides"), (1, 2, 2, 1)),
  **dict.fromkeys(("base_dilation", "window_dilation"), (1, 1, 1, 1)),
  "padding": ((0, 0),) * 4,
}


def block(
  x: jax.Array, kernel: jax.Array, bias: jax.Array | None, padding: kernels.Padding
) -> jax.Array | None:
  """`kernels.conv_relu_pool`, if it can take these and is the faster."""
  pads = kernels.explicit_padding(padding, x.shape[1:3], kernel.shape[:2])
  fits = all(
    0 <= min(p) <= max(p) < k < n + sum(p)
    for n, p, k in zip(x.shape[1:3], pads, kernel.shape, strict=False)
  )
  if not (
    fits and kernel.size <= _MAX_WEIGHTS and x.dtype == kernel.dtype == "float32"
  ):
    return None
  bias = jnp.zeros(kernel.shape[3]) if bias is None else jnp.ravel(bias)
  return kernels.conv_relu_pool(x, kernel, bias, padding=pads)


def _is(
  equation: internals.Equation | None, name: str, params: Mapping[str, object]
) -> bool:
  return (
    equation is not None
    and equation.primitive.name == name
    and all(equation.params[key] == value for key, value in params.items())
  )


def of_equation(
  last: internals.Equation,
  makers: Mapping[internals.Var, internals.Equation],
  read: Callable[[Any], Any],
) -> jax.Array | None:
  """The result of `last`, if it ends such a block. ReLU may come after the pooling."""

  def before(equation: internals.Equation | None) -> Any:
    atom = equation.invars[0] if equation and equation.invars else None
    return makers.get(atom) if isinstance(atom, internals.Var) else None

  pair = (last, before(last))
  pools = any(_is(step, "reduce_window_max", _HALVING) for step in pair)
  if not (pools and any(map(internals.is_relu, pair))):
    return None
  conv, bias = before(pair[1]), None
  if _is(conv, "add", {}):
    conv, bias = before(conv), read(conv.invars[1])
  if not _is(conv, "conv_general_dilated", _PLAIN_CONV):
    return None
  x, kernel = map(read, conv.invars)
  if bias is not None and jnp.shape(bias) != (1, 1, 1, kernel.shape[3]):
    return None
  return block(x, kernel, bias, conv.params["padding"])
