"""Structural similarity, with the three exponents of TwinFuzz's Eq. 7."""

from collections.abc import Callable

import dm_pix
import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax.kernels import _budget

_WINDOW, _SIGMA = 11, 1.5
_C1, _C2 = 0.01**2, 0.03**2


def _band(size: int, window: int) -> np.ndarray:
  """The `[size, size - window + 1]` matrix of a Gaussian blur without padding."""
  taps = np.exp(-0.5 * ((np.arange(window) - (window - 1) / 2) / _SIGMA) ** 2)
  starts = range(size - window + 1)
  columns = [np.pad(taps / taps.sum(), (i, size - window - i)) for i in starts]
  return np.stack(columns, axis=1)


def _blur(height: int, width: int) -> Callable[[jax.Array], jax.Array]:
  """Blurs by two matrix products, far faster than one-channel convolutions."""
  window = min(_WINDOW, height, width)

  def blur(images: jax.Array) -> jax.Array:
    # SSIM averages over all three axes, so their new order does not matter.
    for axis, size in ((-2, width), (-3, height)):
      band = _band(size, window).astype(images.dtype)
      images = jnp.matmul(jnp.moveaxis(images, axis, -1), band, precision="highest")
    return images

  return blur


def ssim(
  images: jax.Array,
  origins: jax.Array,
  *,
  exponents: tuple[float, float, float] = (1.0, 1.0, 1.0),
) -> jax.Array:
  """Each image's SSIM to its origin, `[B]` or `[]`, for pixels in [0, 1].

  Wang et al., "Image Quality Assessment: From Error Visibility to Structural
  Similarity", 2004.

  The Gaussian window (11 pixels, sigma 1.5) shrinks to fit smaller images.

  Args:
    images: `[B, H, W, C]` or `[H, W, C]`.
    origins: The same shape.
    exponents: The weights of luminance, contrast and structure. A negative
      structure term keeps its sign.

  Example:
    >>> round(float(ssim(split.images[0], split.images[0])), 3)
    1.0
  """
  _budget.check_images(images, origins)
  a, b = jnp.asarray(images), jnp.asarray(origins)
  blur = _blur(*a.shape[-3:-1])
  if tuple(exponents) == (1, 1, 1):
    return jnp.asarray(dm_pix.ssim(a, b, filter_fn=blur))
  mean_a, mean_b = blur(a), blur(b)
  var_a = jnp.maximum(blur(a * a) - mean_a**2, 1e-14)
  var_b = jnp.maximum(blur(b * b) - mean_b**2, 1e-14)
  spread = jnp.sqrt(var_a * var_b)
  covariance = jnp.clip(blur(a * b) - mean_a * mean_b, -spread, spread)
  luminance = (2 * mean_a * mean_b + _C1) / (mean_a**2 + mean_b**2 + _C1)
  contrast = (2 * spread + _C2) / (var_a + var_b + _C2)
  structure = (covariance + _C2 / 2) / (spread + _C2 / 2)
  sign = jnp.sign(structure) if exponents[2] else 1
  product = luminance ** exponents[0] * contrast ** exponents[1]
  return (product * sign * jnp.abs(structure) ** exponents[2]).mean(_budget.PIXELS)
