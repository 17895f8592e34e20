"""A convolution whose gradients stay fast inside compiled loops.

Inside a loop, XLA's CPU backend is fast only for NHWC/HWIO convolutions, and
the gradients that JAX derives use other layouts. Here both gradients are
written as NHWC/HWIO convolutions themselves, where the C++ kernel does not run.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax._runtime import _chunks, _devices, _jax_internals
from twinfuzz_jax.kernels._conv import _native, _trilinear

Pair = tuple[int, int]
Padding = str | Sequence[Pair]

_MAX_BANDED = 32  # Pixels across. The band's zeros grow with the width.
_MIN_NATIVE = 16  # Output pixels of one image, among which the C++ reuses weights.


def explicit_padding(
  padding: Padding, size: Sequence[int], window: Sequence[int], strides: Pair = (1, 1)
) -> tuple[Pair, ...]:
  if isinstance(padding, str):
    padding = jax.lax.padtype_to_pads(size, window, strides, padding)
  return tuple((int(low), int(high)) for low, high in padding)


def reach_of(kernel: Sequence[int], dilation: Sequence[int]) -> list[int]:
  """How many pixels a dilated kernel spans along each axis."""
  return [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]


def output_size(size: int, reach: int, stride: int, padding: Pair) -> int:
  return max((size + sum(padding) - reach) // stride + 1, 0)


def _convolve(
  x: jax.Array,
  w: jax.Array,
  strides: Pair,
  padding: Sequence[Pair],
  lhs_dilation: Pair = (1, 1),
  rhs_dilation: Pair = (1, 1),
  *,
  precision: str | None,
) -> jax.Array:
  if x.shape[1] * x.shape[2] < w.shape[0] * w.shape[1]:
    # XLA swaps a kernel with a smaller image, and leaves its fast path. So the
    # padding is made real, behind a barrier that keeps it from being undone.
    edges = [(*pair, d - 1) for pair, d in zip(padding, lhs_dilation, strict=True)]
    x = jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    x = jax.lax.optimization_barrier(x)
    padding, lhs_dilation = ((0, 0), (0, 0)), (1, 1)
  layouts = ("NHWC", "HWIO", "NHWC")
  geometry, dtype = (strides, padding, lhs_dilation, rhs_dilation, layouts), x.dtype
  if precision == _devices.BFLOAT16:  # XLA honours it in matrix products only.
    x, w, precision = x.astype(jnp.bfloat16), w.astype(jnp.bfloat16), "default"
  return jax.lax.conv_general_dilated(
    x, w, *geometry, precision=precision, preferred_element_type=dtype
  )


def plain(
  a: jax.Array,
  b: jax.Array,
  *,
  wanted: int,
  shape: tuple[int, ...],
  padding: tuple[Pair, ...],
  precision: str | None,
  strides: Pair = (1, 1),
  dilation: Pair = (1, 1),
) -> jax.Array:
  """The output, or either gradient, as an NHWC/HWIO convolution."""
  convolve = functools.partial(_convolve, precision=precision)
  if wanted == _trilinear.OUTPUT:
    return convolve(a, b, strides, padding, rhs_dilation=dilation)
  of_image = wanted == _trilinear.IMAGE
  image, kernel = (shape, a.shape) if of_image else (a.shape, shape)
  reach, spread = reach_of(kernel[:2], dilation), reach_of(b.shape[1:3], strides)
  sides = list(zip(image[1:3], reach, spread, (p[0] for p in padding), strict=True))
  if of_image:
    pads = [(r - 1 - low, n + low - s) for n, r, s, low in sides]
    flipped = jnp.flip(a, (0, 1)).swapaxes(2, 3)
    return convolve(b, flipped, (1, 1), pads, strides, dilation)
  # Channels act as the batch, and the batch as channels.
  pads = [(low, r + s - 1 - n - low) for n, r, s, low in sides]
  x, y = a.transpose(3, 1, 2, 0), b.transpose(1, 2, 0, 3)
  return convolve(x, y, dilation, pads, rhs_dilation=strides).transpose(1, 2, 0, 3)


def _banded(
  x: jax.Array, w: jax.Array, padding: Sequence[Pair], precision: str | None
) -> jax.Array:
  """A convolution at stride 1, as whole rows times one banded matrix."""
  x = jnp.pad(x, [(0, 0), *padding, (0, 0)])
  height, width = (n - k + 1 for n, k in zip(x.shape[1:3], w.shape[:2], strict=True))
  taps = np.arange(x.shape[2])[:, None] - np.arange(width)
  taps = np.where(taps < 0, w.shape[1], np.minimum(taps, w.shape[1]))
  band = jnp.pad(w, [(0, 0), (0, 1), (0, 0), (0, 0)])[:, taps].swapaxes(2, 3)
  x = jax.lax.collapse(x, 2)
  rows = jnp.concatenate([x[:, i : i + height] for i in range(len(w))], -1)
  y = jnp.matmul(rows, band.reshape(rows.shape[-1], -1), precision=precision)
  return y.reshape(len(x), height, width, w.shape[3])


def _by_phases(
  w: jax.Array,
  y: jax.Array,
  *,
  shape: tuple[int, ...],
  strides: Pair,
  padding: tuple[Pair, ...],
  **rest: Any,
) -> jax.Array:
  """The image's gradient under a stride, as a convolution at stride 1.

  Pixels a whole stride apart meet the same taps of the kernel. Each such phase becomes
  a channel, and the channels are then spread over the image. Spacing out `y` with zeros
  instead would take the stride squared times the work: 256 times, for a ViT's patches.
  """
  window, (channels, filters) = w.shape[:2], w.shape[2:]
  phases = list(map(min, window, strides))
  taps = [-(-k // p) for k, p in zip(window, phases, strict=True)]
  spare = [(0, -k % p) for k, p in zip(window, phases, strict=True)]
  w = jnp.pad(w, [*spare, (0, 0), (0, 0)])
  w = w.reshape(taps[0], phases[0], taps[1], phases[1], channels, filters)
  w = jax.lax.collapse(jnp.flip(w, (0, 2)).transpose(0, 2, 5, 1, 3, 4), 3)
  size = [n + t - 1 for n, t in zip(y.shape[1:3], taps, strict=True)]
  x = _cpu(
    y,
    w,
    wanted=_trilinear.OUTPUT,
    shape=(len(y), *size, w.shape[3]),
    strides=(1, 1),
    padding=tuple((t - 1, t - 1) for t in taps),
    **rest,
  ).reshape(len(y), *size, *phases, channels)
  unvisited = [(0, s - p) for s, p in zip(strides, phases, strict=True)]
  x = jnp.pad(x, [(0, 0)] * 3 + [*unvisited, (0, 0)]).swapaxes(2, 3)
  x = x.reshape(len(y), size[0] * strides[0], size[1] * strides[1], channels)
  edges = [
    (-low, wanted + low - found, 0)
    for (low, _), wanted, found in zip(padding, shape[1:3], x.shape[1:3], strict=True)
  ]
  return jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])


def _cpu(
  a: jax.Array, b: jax.Array, *, wanted: int, shape: tuple[int, ...], **rest: Any
) -> jax.Array:
  """The fastest form that these shapes allow."""
  shapes = [a.shape, b.shape]
  shapes.insert(wanted, shape)
  image, kernel, output = shapes
  strides, padding = rest["strides"], rest["padding"]
  sides = list(zip(kernel[:2], padding, strict=True))
  dense = 0 not in (*image, *output) and rest["dilation"] == (1, 1)
  # The C++ kernel trusts these bounds.
  ordinary = dense and all(0 <= min(pads) <= max(pads) < k for k, pads in sides)
  grey = image[3] == 1 and image[2] <= _MAX_BANDED and strides == (1, 1)
  if ordinary and grey and wanted == _trilinear.OUTPUT:
    return _banded(a, b, padding, rest["precision"])
  if ordinary and grey and wanted == _trilinear.IMAGE:
    pads = [(k - 1 - low, k - 1 - high) for k, (low, high) in sides]
    return _banded(b, jnp.flip(a, (0, 1)).swapaxes(2, 3), pads, rest["precision"])
  native = ordinary and math.prod(output[1:3]) >= _MIN_NATIVE and _native.takes(a)
  strided = wanted == _trilinear.IMAGE and strides != (1, 1)
  # In the C++ kernel, a stem's few channels would leave most of each vector empty.
  if strided and dense and not (native and image[3] >= 8):
    return _by_phases(a, b, shape=shape, **rest)
  if native:
    geometry = {"shape": shape, "strides": strides, "padding": padding}
    return _native.convolve(a, b, wanted=wanted, **geometry)
  return plain(a, b, wanted=wanted, shape=shape, **rest)


_conv_p = _trilinear.primitive("twinfuzz_conv", plain, _cpu)


def conv(
  images: jax.Array,
  kernel: jax.Array,
  *,
  strides: Pair = (1, 1),
  padding: Padding = "SAME",
  dilation: Pair = (1, 1),
) -> jax.Array:
  """Convolves `[B, H, W, C]` images with a `[h, w, C, filters]` kernel.

  Example:
    >>> conv(jnp.ones((1, 8, 8, 3)), jnp.ones((3, 3, 3, 4)), strides=(2, 2)).shape
    (1, 4, 4, 4)
  """
  chex.assert_rank([images, kernel], 4)
  chex.assert_axis_dimension(kernel, 2, images.shape[3])
  dtype = jnp.result_type(images, kernel, float)
  reach = reach_of(kernel.shape[:2], dilation)
  padding = explicit_padding(padding, images.shape[1:3], reach, strides)
  size = list(map(output_size, images.shape[1:3], reach, strides, padding))

  def bind(x: jax.Array, w: jax.Array) -> jax.Array:
    return _conv_p.bind(
      x,
      w,
      wanted=_trilinear.OUTPUT,
      shape=(len(x), *size, w.shape[3]),
      strides=tuple(strides),
      padding=padding,
      dilation=tuple(dilation),
      precision=_jax_internals.matmul_precision(),
    )

  return _chunks.by_device(bind, *(jnp.asarray(a, dtype) for a in (images, kernel)))
