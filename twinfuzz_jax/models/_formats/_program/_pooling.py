"""PyTorch's pooling layers in JAX, called as the operators of `_ops` are."""

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import kernels
from twinfuzz_jax.models._formats._program import _resampling
from twinfuzz_jax.models._formats._program._ops import (
  Image,
  Operator,
  Tensor,
  channels_last,
)
from twinfuzz_jax.models._formats._program._windows import (
  Pads,
  Sizes,
  on_rows,
  pair,
  sides_of,
)


def _pool_padding(
  size: Sizes, window: Sizes, strides: Sizes, padding: Pads, ceil_mode: bool
) -> list[kernels.Pair]:
  pads, sides = [], sides_of(padding)
  for n, k, stride, (low, high) in zip(size, window, strides, sides, strict=True):
    extra = -(n + low + high - k) % stride if ceil_mode else 0
    starts_inside = high + extra < k  # Else PyTorch drops the last window.
    pads.append((low, high + extra * starts_inside))
  return pads


def _max_pool(
  x: Tensor,
  kernel_size: Sizes,
  stride: Sizes = (),
  padding: Pads = (0,),
  dilation: Sizes = (1,),
  ceil_mode: bool = False,
) -> Image:
  if set(dilation) != {1}:
    raise ValueError("dilated pooling is not supported")
  window, strides = pair(kernel_size), pair(stride or kernel_size)
  pads = _pool_padding(x.shape[2:], window, strides, padding, ceil_mode)
  return Image(kernels.max_pool(channels_last(x), window, strides, pads))


def _avg_pool(
  x: Tensor,
  kernel_size: Sizes,
  stride: Sizes = (),
  padding: Pads = (0,),
  ceil_mode: bool = False,
  count_include_pad: bool = True,
  divisor_override: int | None = None,
) -> Image:
  window, strides = pair(kernel_size), pair(stride or kernel_size)
  if window == x.shape[2:] and not (np.any(sides_of(padding)) or divisor_override):
    return Image(channels_last(x).mean((1, 2), keepdims=True))
  pads = _pool_padding(x.shape[2:], window, strides, padding, ceil_mode)
  sums = kernels.sum_pool(channels_last(x), window, strides, pads)
  counts = []
  for axis, (low, high) in enumerate(sides_of(padding)):
    n = x.shape[2 + axis]
    starts = np.arange(sums.shape[axis + 1]) * strides[axis] - low
    bounds = (-low, n + high) if count_include_pad else (0, n)
    counts.append(np.clip(starts + window[axis], *bounds) - np.clip(starts, *bounds))
  return Image(sums / (divisor_override or np.outer(*counts)[..., None]))


def _bins(size: int, count: int) -> list[range]:
  return [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]


def _adaptive_avg_pool(x: Tensor, output_size: Sizes) -> Image:
  (height, width), (rows, columns) = x.shape[2:], pair(output_size)
  if not (height % rows or width % columns):
    return _avg_pool(x, (height // rows, width // columns))

  def means(size: int, count: int) -> np.ndarray:
    return np.array([np.isin(range(size), b) / len(b) for b in _bins(size, count)])

  return _resampling.mix(x, means(height, rows), means(width, columns))


def _adaptive_max_pool(x: Tensor, output_size: Sizes) -> Image:
  y = channels_last(x)
  for axis, count in zip((2, 1), pair(output_size)[::-1], strict=True):
    bins = _bins(y.shape[axis], count)
    parts = [jax.lax.slice_in_dim(y, b.start, b.stop, axis=axis) for b in bins]
    first = [jnp.take_along_axis(p, p.argmax(axis, keepdims=True), axis) for p in parts]
    y = jnp.concatenate(first, axis)
  return Image(y)


LAYERS: dict[str, Operator] = {
  **dict.fromkeys(("max_pool2d", "max_pool2d_with_indices"), _max_pool),
  **dict.fromkeys(("adaptive_avg_pool2d", "_adaptive_avg_pool2d"), _adaptive_avg_pool),
  "adaptive_max_pool2d": _adaptive_max_pool,
  "avg_pool2d": _avg_pool,
}
ON_ROWS: dict[str, Operator] = {
  "adaptive_avg_pool1d": on_rows(_adaptive_avg_pool),
  "avg_pool1d": on_rows(_avg_pool),
  "max_pool1d": on_rows(_max_pool),
}
