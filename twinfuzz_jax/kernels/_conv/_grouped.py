"""Convolution and pooling of `[B, H, W, C]` images, for any architecture.

Inside a loop, XLA's CPU backend is slow at grouped convolutions and at the
gradients of `reduce_window`, so these are built from slices. All have
derivatives of any order.
"""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp

from twinfuzz_jax.kernels._conv import _dense, _trilinear

Pair = _dense.Pair
Padding = _dense.Padding


def conv(
  x: jax.Array,
  kernel: jax.Array,
  *,
  strides: Pair = (1, 1),
  padding: Padding = "SAME",
  dilation: Pair = (1, 1),
  groups: int = 1,
) -> jax.Array:
  """Convolves images with a `[h, w, C / groups, filters]` kernel."""
  if groups == 1:
    return _dense.conv(x, kernel, strides=strides, padding=padding, dilation=dilation)
  chex.assert_rank([x, kernel], 4)
  chex.assert_axis_dimension(x, 3, kernel.shape[2] * groups)
  chex.assert_is_divisible(kernel.shape[3], groups)
  dtype = jnp.result_type(x, kernel, float)
  reach = _dense.reach_of(kernel.shape[:2], dilation)
  padding = _dense.explicit_padding(padding, x.shape[1:3], reach, strides)
  size = map(_count, x.shape[1:3], reach, strides, padding)
  if kernel.shape[2] == 1:  # Depthwise: give each filter a channel of its own.
    x, groups = jnp.repeat(x, kernel.shape[3] // groups, axis=3), kernel.shape[3]
  return _grouped_p.bind(
    jnp.asarray(x, dtype),
    jnp.asarray(kernel, dtype),
    wanted=_trilinear.OUTPUT,
    shape=(len(x), *size, kernel.shape[3]),
    strides=tuple(strides),
    padding=padding,
    dilation=tuple(dilation),
    groups=groups,
    precision=_trilinear.precision(),
  )


def max_pool(x: jax.Array, window: Pair, strides: Pair, padding: Padding) -> jax.Array:
  """Each window's maximum. Of tied pixels, the first gets the whole gradient."""
  return _pool(x, window, strides, padding, -jnp.inf, _first_maximum)


def sum_pool(x: jax.Array, window: Pair, strides: Pair, padding: Padding) -> jax.Array:
  """Each window's sum. Padding counts as zero."""
  return _pool(x, window, strides, padding, 0.0, jnp.add)


def _first_maximum(best: jax.Array, other: jax.Array) -> jax.Array:
  return jnp.where((other > best) | jnp.isnan(other), other, best)


def _count(size: int, reach: int, stride: int, padding: Pair) -> int:
  return max((size + sum(padding) - reach) // stride + 1, 0)


def _pool(
  x: jax.Array,
  window: Pair,
  strides: Pair,
  padding: Padding,
  fill: float,
  combine: Callable[[jax.Array, jax.Array], jax.Array],
) -> jax.Array:
  chex.assert_rank(x, 4)
  pads = _dense.explicit_padding(padding, x.shape[1:3], window, strides)
  for axis in (2, 1):  # Along the rows first, so that ties go in reading order.
    size, taps, stride = x.shape[axis], window[axis - 1], strides[axis - 1]
    low = pads[axis - 1][0]
    count = _count(size, taps, stride, pads[axis - 1])
    blocks = count + (taps - 1) // stride
    edges = [(0, 0, 0)] * 4
    edges[axis] = (low, blocks * stride - low - size, 0)
    # The stride gets an axis, since the gradient of a strided slice is slow.
    split = jax.lax.pad(x, jnp.asarray(fill, x.dtype), edges).reshape(
      *x.shape[:axis], blocks, stride, *x.shape[axis + 1 :]
    )
    phases = jnp.unstack(split, axis=axis + 1)
    pixels = (
      jax.lax.slice_in_dim(phases[phase], start, start + count, axis=axis)
      for start, phase in (divmod(tap, stride) for tap in range(taps))
    )
    x = functools.reduce(combine, pixels)
  return x


def _by_taps(
  a: jax.Array,
  b: jax.Array,
  *,
  wanted: int,
  shape: tuple[int, ...],
  strides: Pair,
  padding: tuple[Pair, ...],
  dilation: Pair,
  groups: int,
  precision: Any,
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


_grouped_p = _trilinear.primitive("twinfuzz_grouped_conv", _by_taps, cpu=None)
