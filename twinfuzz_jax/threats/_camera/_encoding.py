"""Losses in storing an image: fewer pixels, and JPEG."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from scipy import fft

from twinfuzz_jax.threats._camera._light import LUMA
from twinfuzz_jax.threats._graded import Change, Kind, Shape, by_rows, by_size

# The quantisation tables of Annex K of the JPEG standard, ITU-T T.81.
_LUMINANCE = np.array(
  [
    [16, 11, 10, 16, 24, 40, 51, 61],
    [12, 12, 14, 19, 26, 58, 60, 55],
    [14, 13, 16, 24, 40, 57, 69, 56],
    [14, 17, 22, 29, 51, 87, 80, 62],
    [18, 22, 37, 56, 68, 109, 103, 77],
    [24, 35, 55, 64, 81, 104, 113, 92],
    [49, 64, 78, 87, 103, 121, 120, 101],
    [72, 92, 95, 98, 112, 100, 103, 99],
  ]
)
_CHROMINANCE = np.pad(
  [[17, 18, 24, 47], [18, 21, 26, 66], [24, 26, 56, 99], [47, 66, 99, 99]],
  (0, 4),
  constant_values=99,
)
_DCT_8 = fft.dct(np.eye(8), norm="ortho", axis=0)
_DCT = np.kron(_DCT_8, _DCT_8).astype(np.float32)  # Of a block, as a row of 64.
_BLUE, _RED = 1.772, 1.402  # What JFIF divides the two colour differences by.


def _scales(shape: Shape) -> np.ndarray:
  """Each level keeps fewer pixels than the one before, while more than one is left."""
  small, large = (1, 0.95, 0.9, 0.85, 0.75, 0.65), (1, 0.6, 0.5, 0.4, 0.3, 0.25)
  scales, sides = by_size(shape, small, large), np.array(shape[:2])
  for level in range(1, len(scales)):
    before, now = np.floor(np.outer(scales[level - 1 : level + 1], sides) + 1e-4)
    if (now >= before).all():
      scales[level] = min(scales[level], max(before.max() - 1, 1) / sides.max())
  return scales


def _box_weights(side: int, scale: jax.Array, least: float) -> jax.Array:
  """`[neighbours, side]`: the share that each pixel takes of each of its neighbours.

  That shrinks a line by a box filter and enlarges it again, as Pillow does.
  """
  reach = math.ceil(side / max(int(side * least), 1))  # The widest box.
  boxes = jnp.maximum(jnp.floor(side * scale + 1e-4), 1).astype(int)
  centres = (
    2 * (jnp.arange(side) + jnp.arange(-reach, reach + 1)[:, None]) + 1
  ) * boxes
  same = centres[reach] // (2 * side) == (centres - 1) // (2 * side)
  return same / same.sum(0)


def _box_filter(values: jax.Array, weights: jax.Array, step: int) -> jax.Array:
  """Weighs neighbours along the first axis, where pixels lie `step` values apart."""
  margin = len(weights) // 2 * step
  padded = jnp.pad(values, [(margin, margin)] + [(0, 0)] * (values.ndim - 1))
  first, *rest = (
    w * padded[i * step : i * step + len(values)] for i, w in enumerate(weights)
  )
  return sum(rest, first)


def _pixelate(image: jax.Array, scale: jax.Array, _: Change) -> jax.Array:
  least, channels = _scales(image.shape)[-1], image.shape[2]
  down, across = (_box_weights(side, scale, least) for side in image.shape[:2])
  across = jnp.repeat(across, channels, axis=1)
  image = _box_filter(image, down[..., None, None], 1)
  return by_rows(lambda row: _box_filter(row, across, channels), image)


def _whole(values: jax.Array, rounded: jax.Array | None = None) -> jax.Array:
  """Rounds, with the gradient of not rounding."""
  rounded = jnp.round(values) if rounded is None else rounded
  return jax.lax.stop_gradient(rounded) + (values - jax.lax.stop_gradient(values))


def _pad(planes: jax.Array, multiple: int) -> jax.Array:
  return jnp.pad(
    planes, [(0, 0), *((0, -n % multiple) for n in planes.shape[1:])], "edge"
  )


def _quantise(planes: jax.Array, table: np.ndarray, quality: jax.Array) -> jax.Array:
  """Encodes and decodes `[C, H, W]` planes of grey levels, at libjpeg's quality."""
  percent = jnp.where(quality < 50, 5000 / quality, 200 - 2 * quality)
  exact = (table.ravel() * _whole(percent, jnp.floor(percent + 1e-3)) + 50) / 100
  steps = jnp.clip(_whole(exact, jnp.floor(exact + 1e-3)), 1, 255)
  count, height, width = (padded := _pad(planes, 8)).shape
  blocks = padded.reshape(count, height // 8, 8, width // 8, 8).swapaxes(2, 3) - 128
  kept = _whole(blocks.reshape(-1, 64) @ _DCT.T / steps) * steps
  decoded = (kept @ _DCT).reshape(blocks.shape).swapaxes(2, 3).reshape(padded.shape)
  return jnp.clip(_whole(decoded + 128), 0, 255)[
    :, : planes.shape[1], : planes.shape[2]
  ]


def _doubled(planes: jax.Array, axis: int) -> jax.Array:
  """Twice the samples along an axis, by libjpeg's triangle filter."""
  lines = jnp.moveaxis(planes, axis, 0)
  before = jnp.concatenate([lines[:1], lines[:-1]])
  after = jnp.concatenate([lines[1:], lines[-1:]])
  pairs = jnp.stack([3 * lines + before, 3 * lines + after], 1) / 4
  return jnp.moveaxis(jax.lax.collapse(pairs, 0, 2), 0, axis)


def _in_colour(planes: jax.Array, quality: jax.Array) -> jax.Array:
  """With the colour differences at half the resolution: 4:2:0."""
  (red, green, blue), (_, height, width) = planes, planes.shape
  luma = LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue
  chroma = _pad(_whole(jnp.stack([(blue - luma) / _BLUE, (red - luma) / _RED])), 2)
  chroma = chroma[:, ::2] + chroma[:, 1::2]
  chroma = (chroma[..., ::2] + chroma[..., 1::2]) / 4
  # libjpeg rounds a half down and up in turn.
  chroma = _whole(chroma + np.resize([-0.1, 0.1], chroma.shape[2]))
  chroma = _quantise(chroma + 128, _CHROMINANCE, quality) - 128
  chroma = _doubled(_doubled(chroma, 1), 2)[:, :height, :width]
  luma = _quantise(_whole(luma)[None], _LUMINANCE, quality)[0]
  blue, red = luma + _BLUE * chroma[0], luma + _RED * chroma[1]
  return jnp.stack([red, (luma - LUMA[0] * red - LUMA[2] * blue) / LUMA[1], blue])


def _jpeg(image: jax.Array, quality: jax.Array, change: Change) -> jax.Array:
  planes, quality = _whole(255 * jnp.moveaxis(image, -1, 0)), _whole(quality)
  if len(planes) == 3:
    planes = _whole(_in_colour(planes, quality))
  else:
    planes = _quantise(planes, _LUMINANCE, quality)
  # Even at quality 100, JPEG is not the image itself.
  return jnp.where(change["level"] > 0, jnp.moveaxis(planes, 0, -1) / 255, image)


PIXELATE = Kind(
  "pixelate",
  "of its resolution",
  _scales,
  _pixelate,
  lambda scale, _: f"at {scale:.0%} of its resolution",
  differentiable=False,
)
JPEG = Kind(
  "jpeg",
  "quality",
  lambda shape: by_size(shape, (100, 80, 65, 58, 50, 40), (100, 25, 18, 15, 10, 7)),
  _jpeg,
  lambda quality, _: f"saved as JPEG at quality {quality:.0f}",
)
