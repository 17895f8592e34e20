"""Blur from a lens that is out of focus, and from a camera that moves."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from scipy import fft, ndimage

from twinfuzz_jax.threats import _graded
from twinfuzz_jax.threats._graded import Change, Kind, Shape, by_size, length_scale

_MAX_TILT = math.radians(45)


def _filter(image: jax.Array, kernel: jax.Array) -> jax.Array:
  """Correlates each channel with a centred kernel of odd sides."""
  down, across = (side // 2 for side in kernel.shape)
  pads = ((0, 0), (down, down), (across, across))
  padded = jnp.pad(jnp.moveaxis(image, -1, 0), pads, "reflect")
  size = [fft.next_fast_len(side, real=True) for side in padded.shape[1:]]
  spectrum = jnp.fft.rfft2(padded, size) * jnp.fft.rfft2(kernel, size).conj()
  whole = jnp.fft.irfft2(spectrum, size)
  return jnp.moveaxis(whole[:, : image.shape[0], : image.shape[1]], 0, -1)


def _radii(shape: Shape) -> np.ndarray:
  radii = by_size(shape, (0, 0.3, 0.4, 0.5, 1, 1.5), (0, 3, 4, 6, 8, 10))
  return radii * length_scale(shape)


@functools.cache
def _discs(shape: Shape) -> np.ndarray:
  """Each level's kernel: a disc, whose edge a Gaussian of three taps softens."""
  sigmas = by_size(shape, (0, 0.4, 0.5, 0.6, 0.2, 0.1), (0, 0.1, 0.5, 0.5, 0.5, 0.5))
  radii = _radii(shape)
  reach = int(radii[-1]) + 1
  distance = np.hypot(*np.mgrid[-reach : reach + 1, -reach : reach + 1])
  kernels = [
    ndimage.gaussian_filter(
      1.0 * (distance <= radius), sigma, mode="constant", radius=1
    )
    for radius, sigma in zip(radii, sigmas * length_scale(shape), strict=True)
  ]
  discs = np.array([kernel / kernel.sum() for kernel in kernels])
  # A small disc may hold the same pixels as a neighbouring level's. A blend of both
  # neighbours then stands in, whose variance grows with the square of the radius.
  for level in range(1, len(discs) - 1):
    near = [level - 1, level + 1]
    if abs(discs[near] - discs[level]).sum((1, 2)).min() < 0.01:
      share = np.interp(radii[level] ** 2, radii[near] ** 2, (0, 1))
      discs[level] = np.average(discs[near], 0, (1 - share, share))
  return discs


def _defocus(image: jax.Array, _: jax.Array, change: Change) -> jax.Array:
  return _filter(image, _graded.between(change["level"], _discs(image.shape)))


def _sigmas(shape: Shape) -> np.ndarray:
  sigmas = by_size(shape, (0, 1, 1.5, 2, 2, 2.5), (0, 3, 5, 8, 12, 15))
  return sigmas * length_scale(shape)


@functools.cache
def _streaks(shape: Shape) -> np.ndarray:
  """Each level's weights along the streak, which ends at twice its reach."""
  reach = by_size(shape, (0, 6, 6, 6, 8, 9), (0, 10, 15, 15, 15, 20))[:, None]
  ends = np.round(2 * reach * length_scale(shape))
  steps = np.arange(ends[-1, 0] + 1)
  sigmas = np.maximum(_sigmas(shape), 1e-3)[:, None]
  weights = np.exp(-0.5 * (steps / sigmas) ** 2) * (steps <= ends)
  weights /= weights.sum(1, keepdims=True)
  return weights[:, weights.max(0) > 1e-5]  # A shorter kernel is faster.


def _motion(image: jax.Array, _: jax.Array, change: Change) -> jax.Array:
  weights = _graded.between(change["level"], _streaks(image.shape))
  steps, angle = jnp.arange(len(weights)), _MAX_TILT * change["tilt"]
  last = len(weights) - 1
  rise = math.ceil(last * math.sin(_MAX_TILT))
  height, width, channels = image.shape
  rows = rise + jnp.round(steps * jnp.sin(angle)).astype(int)
  columns = channels * jnp.round(steps * jnp.cos(angle)).astype(int)
  padded = jax.lax.collapse(
    jnp.pad(image, ((rise, rise), (0, last), (0, 0)), "edge"), 1
  )

  def add_copy(step: jax.Array, total: jax.Array) -> jax.Array:
    corner = (rows[step], columns[step])
    copy = jax.lax.dynamic_slice(
      padded, corner, total.shape, allow_negative_indices=False
    )
    return total + weights[step] * copy

  zeros = jnp.zeros((height, width * channels))
  return jax.lax.fori_loop(0, len(weights), add_copy, zeros, unroll=16).reshape(
    image.shape
  )


BLUR = Kind(
  "blur",
  "pixels of radius",
  _radii,
  _defocus,
  lambda radius, _: f"out of focus by {radius:.2g} pixels",
)
MOTION_BLUR = Kind(
  "motion_blur",
  "pixels of streak",
  _sigmas,
  _motion,
  lambda sigma, _: f"streaked over {sigma:.2g} pixels",
  free=("tilt",),
  draws=8,
)
