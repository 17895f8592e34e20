"""Grouped and depthwise convolution, with derivatives of any order.

Accelerators run `lax`'s own. Inside a loop, XLA's CPU backend is slow at that, so a CPU
runs a depthwise one in C++, and sums any other over the kernel's taps.
"""

import functools
from typing import Any

import chex
import jax
import jax.numpy as jnp

from twinfuzz_jax._runtime import _chunks, _devices, _jax_internals
from twinfuzz_jax.kernels._conv import _dense, _native, _trilinear
from twinfuzz_jax.kernels._conv._dense import Padding, Pair

_MIN_CHANNELS = 16  # The C++ kernel needs a whole vector of them.


def grouped_conv(
  x: jax.Array,
  kernel: jax.Array,
  *,
  strides: Pair = (1, 1),
  padding: Padding = "SAME",
  dilation: Pair = (1, 1),
  groups: int = 1,
) -> jax.Array:
  """Convolves `[B, H, W, C]` images with a `[h, w, C / groups, filters]` kernel."""
  if groups == 1:
    return _dense.conv(x, kernel, strides=strides, padding=padding, dilation=dilation)
  chex.assert_rank([x, kernel], 4)
  chex.assert_axis_dimension(x, 3, kernel.shape[2] * groups)
  chex.assert_is_divisible(kernel.shape[3], groups)
  dtype = jnp.result_type(x, kernel, float)
  reach = _dense.reach_of(kernel.shape[:2], dilation)
  padding = _dense.explicit_padding(padding, x.shape[1:3], reach, strides)
  size = list(map(_dense.output_size, x.shape[1:3], reach, strides, padding))
  if kernel.shape[2] == 1:  # Depthwise: give each filter a channel of its own.
    x, groups = jnp.repeat(x, kernel.shape[3] // groups, axis=3), kernel.shape[3]

  def bind(x: jax.Array, w: jax.Array) -> jax.Array:
    return _grouped_p.bind(
      x,
      w,
      wanted=_trilinear.OUTPUT,
      shape=(len(x), *size, w.shape[3]),
      strides=tuple(strides),
      padding=padding,
      dilation=tuple(dilation),
      groups=groups,
      precision=_jax_internals.matmul_precision(),
    )

  return _chunks.by_device(bind, *(jnp.asarray(a, dtype) for a in (x, kernel)))


def by_lax(
  a: jax.Array,
  b: jax.Array,
  *,
  wanted: int,
  shape: tuple[int, ...],
  strides: Pair,
  padding: tuple[Pair, ...],
  dilation: Pair,
  groups: int,
  precision: str | None,
) -> jax.Array:
  """A grouped convolution, or either gradient, as JAX itself would compute it."""
  dtype = a.dtype
  if precision == _devices.BFLOAT16:  # XLA honours it in matrix products only.
    a, b, precision = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), "default"
  convolve = functools.partial(
    jax.lax.conv_general_dilated,
    window_strides=strides,
    padding=padding,
    rhs_dilation=dilation,
    dimension_numbers=("NHWC", "HWIO", "NHWC"),
    feature_group_count=groups,
    precision=precision,
  )
  if wanted == _trilinear.OUTPUT:
    return convolve(a, b).astype(dtype)

  def forward(unknown: jax.Array) -> jax.Array:
    return convolve(unknown, a) if wanted == _trilinear.IMAGE else convolve(a, unknown)

  backward = jax.linear_transpose(forward, jax.ShapeDtypeStruct(shape, a.dtype))
  return backward(b)[0].astype(dtype)


def by_taps(
  a: jax.Array,
  b: jax.Array,
  *,
  wanted: int,
  shape: tuple[int, ...],
  strides: Pair,
  padding: tuple[Pair, ...],
  dilation: Pair,
  groups: int,
  precision: str | None,
) -> jax.Array:
  """A grouped convolution, or either gradient, as a sum over the kernel's taps.

  A small depthwise kernel is fastest written out. For others, a loop over the
  kernel's rows compiles sooner and runs faster.
  """
  window, size = {  # The kernel's extent, and how many places it visits.
    _trilinear.IMAGE: (a.shape[:2], shape[1:3]),
    _trilinear.WEIGHTS: (shape[:2], b.shape[1:3]),
    _trilinear.OUTPUT: (b.shape[:2], shape[1:3]),
  }[wanted]
  reach = _dense.reach_of(window, dilation)
  edges = [(low, max(high, 0), 0) for low, high in padding]
  einsum = functools.partial(jnp.einsum, precision=precision)

  def split(array: jax.Array) -> jax.Array:
    return array.reshape(*array.shape[:-1], groups, -1)

  if wanted == _trilinear.IMAGE:  # The same sum, with the kernel turned around.
    spread = _dense.reach_of(b.shape[1:3], strides)
    edges = [
      (r - 1 - low, n + low - s, stride - 1)
      for n, r, s, (low, _), stride in zip(
        size, reach, spread, padding, strides, strict=True
      )
    ]
    turned = split(jnp.flip(a, (0, 1))).swapaxes(2, 4)
    a, b, strides = b, jax.lax.collapse(turned, 3), (1, 1)
  x = jax.lax.pad(a, jnp.zeros((), a.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
  depthwise = a.shape[3] == b.shape[3] == groups
  height, width = _dense.reach_of(size, strides)

  def taps(row: jax.Array) -> list[jax.Array]:
    band = jax.lax.dynamic_slice_in_dim(
      x, row * dilation[0], height, axis=1, allow_negative_indices=False
    )
    starts = range(0, reach[1], dilation[1])
    return [band[:, :: strides[0], j : j + width : strides[1]] for j in starts]

  def correlate(tap: jax.Array) -> jax.Array:
    if depthwise:
      return (tap * b).sum((0, 1, 2))[None]
    return jax.lax.collapse(einsum("nhwgi,nhwgo->igo", split(tap), split(b)), 1)

  def weigh(tap: jax.Array, weights: jax.Array) -> jax.Array:
    if depthwise:
      return tap * weights[0]
    return jax.lax.collapse(einsum("nhwgi,igo->nhwgo", split(tap), split(weights)), 3)

  def add_row(row: jax.Array, total: jax.Array) -> jax.Array:
    return sum(map(weigh, taps(row), jnp.unstack(b[row])), total)

  if wanted == _trilinear.WEIGHTS:
    rows = jnp.arange(window[0])
    return jax.lax.map(lambda row: jnp.stack([correlate(t) for t in taps(row)]), rows)
  small = depthwise and window[0] * window[1] <= 9
  zeros = jnp.zeros(shape, a.dtype)
  return jax.lax.fori_loop(0, window[0], add_row, zeros, unroll=small)


def _cpu(
  a: jax.Array, b: jax.Array, *, wanted: int, shape: tuple[int, ...], **rest: Any
) -> jax.Array:
  depthwise = a.shape[3] == b.shape[3] == shape[3] == rest["groups"] >= _MIN_CHANNELS
  ordinary = rest["dilation"] == (1, 1) and 0 not in (*a.shape, *b.shape, *shape)
  if depthwise and ordinary and _native.takes(a):
    geometry = {"strides": rest["strides"], "padding": rest["padding"]}
    return _native.convolve(a, b, wanted=wanted, shape=shape, **geometry)
  return by_taps(a, b, wanted=wanted, shape=shape, **rest)


_grouped_p = _trilinear.primitive("twinfuzz_grouped_conv", by_lax, _cpu)
