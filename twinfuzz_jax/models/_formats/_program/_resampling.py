"""Resizing, as a matrix along each axis, which keeps every derivative cheap."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax.models._formats._program import _ops
from twinfuzz_jax.models._formats._program._ops import Image, Operator, Tensor


def matrix(
  size: int,
  places: np.ndarray,
  *,
  cubic: float | None = None,
  stretch: float = 1.0,
  repeat_edges: bool = True,
) -> np.ndarray:
  """`[len(places), size]`: the weights that interpolate `size` pixels at `places`.

  Args:
    size: The number of pixels, whose centres are at 0, 1, ...
    places: Where to interpolate.
    cubic: The coefficient `a` of Keys' cubic kernel; None for a linear kernel.
    stretch: Widens the kernel, which prevents aliasing when an image shrinks.
    repeat_edges: Whether the edge stands in for pixels outside, or they are left out.
  """
  reach = math.ceil(2 * stretch) + 1
  taps = np.floor(places).astype(int)[:, None] + np.arange(-reach, reach + 1)
  d = np.abs(taps - places[:, None]) / stretch
  if cubic is None:
    weights = np.maximum(1 - d, 0)
  else:
    near = ((cubic + 2) * d - cubic - 3) * d * d + 1
    weights = np.where(d < 1, near, cubic * (d - 1) * (d - 2) ** 2 * (d < 2))
  if not repeat_edges:
    weights = weights * (taps >= 0) * (taps < size)
  result = np.zeros((len(places), size))
  rows = np.arange(len(places))[:, None]
  np.add.at(result, (rows, taps.clip(0, size - 1)), weights)
  return (result / result.sum(1, keepdims=True)).astype(np.float32)


def mix(x: Tensor, rows: np.ndarray, columns: np.ndarray) -> Image:
  """Applies an `[out, in]` matrix along each spatial axis."""
  matrices = (m.astype(np.float32) for m in (rows, columns))
  mixed = jnp.einsum(
    "nhwc,ih,jw->nijc", _ops.channels_last(x), *matrices, precision="highest"
  )
  return Image(mixed)


def _resample(x: jax.Array, dim: int, weights: jax.Array) -> jax.Array:
  mixed = jnp.tensordot(x, weights, (dim, 1), precision="highest")
  return jnp.moveaxis(mixed, -1, dim)


def _resize(
  x: Tensor,
  output_size: Sequence[int] | None,
  scale_factors: Sequence[float] | None = None,
  align_corners: bool | None = None,  # Nearest-neighbour resizing has none.
  *,
  cubic: float | None = None,
  antialias: bool = False,
) -> Image:
  def weights(axis: int) -> np.ndarray:
    size = x.shape[2 + axis]
    factor = scale_factors[axis] if scale_factors else None
    count = output_size[axis] if output_size else int(size * (factor or 1))
    step, index = np.float32(1 / factor if factor else size / count), np.arange(count)
    if align_corners is None:
      places = np.floor(index.astype(np.float32) * step)
    elif align_corners:
      if antialias:
        raise ValueError("antialiasing is not supported with align_corners")
      places = np.linspace(0, size - 1, count)
    else:
      places = (index + 0.5) * step - 0.5
    stretch = max(float(step), 1) if antialias else 1
    return matrix(
      size, places, cubic=cubic, stretch=stretch, repeat_edges=not antialias
    )

  return mix(x, weights(0), weights(1))


TABLE: dict[str, Operator] = {
  **dict.fromkeys(("upsample_bilinear2d", "upsample_nearest2d"), _resize),
  "upsample_bicubic2d": functools.partial(_resize, cubic=-0.75),
  "_upsample_bilinear2d_aa": functools.partial(_resize, antialias=True),
  "_upsample_bicubic2d_aa": functools.partial(_resize, cubic=-0.5, antialias=True),
  "resample": _ops.along(_resample),  # Not PyTorch's: ONNX resizes along any axis.
}
