"""Changes of light: brightness, contrast, fog, darkness and a wrong white balance."""

import dm_pix
import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax.threats import _graded
from twinfuzz_jax.threats._camera import _noise
from twinfuzz_jax.threats._graded import Change, Kind, by_size, even

_FULL_WELL, _READ_NOISE = 1000.0, 2.0  # Of a small sensor, in electrons.
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def _brighten(image: jax.Array, amount: jax.Array, _: Change) -> jax.Array:
  """Adds to HSV's value, which is the greatest channel."""
  value = image.max(-1, keepdims=True)
  hue = jnp.where(value > 0, image / jnp.where(value > 0, value, 1), 1)
  return hue * jnp.minimum(value + amount, 1)


def _contrast(image: jax.Array, factor: jax.Array, _: Change) -> jax.Array:
  return jnp.asarray(dm_pix.adjust_contrast(image, factor))


def cloud(seed: jax.Array, side: int, decay: jax.Array) -> jax.Array:
  """A diamond-square fractal in [0, 1], on a torus whose side is a power of two."""
  bumps, heights = 2 * _noise.uniform(seed, (side * side,)) - 1, jnp.zeros((1, 1))
  size = jnp.ones(())
  while (n := len(heights)) < side:
    own = size * bumps[n * n : 4 * n * n].reshape(3, n, n)
    right, below = (heights + jnp.roll(heights, -1, axis) for axis in (1, 0))
    centres = (right + jnp.roll(right, -1, 0)) / 4 + own[0]
    tops = (right + centres + jnp.roll(centres, 1, 0)) / 4 + own[1]
    lefts = (below + centres + jnp.roll(centres, 1, 1)) / 4 + own[2]
    rows = [jnp.stack(pair, 2) for pair in ((heights, tops), (lefts, centres))]
    heights, size = jnp.stack(rows, 1).reshape(2 * n, 2 * n), size / decay**2
  return (heights - heights.min()) / (jnp.ptp(heights) + 1e-12)


def _fog(image: jax.Array, weight: jax.Array, change: Change) -> jax.Array:
  decays = by_size(image.shape, (3, 3, 3, 2.5, 2, 1.75), (2, 2, 2, 1.7, 1.5, 1.4))
  height, width, _ = image.shape
  side = 1 << (max(height, width) - 1).bit_length()
  fog = cloud(change["seed"], side, _graded.between(change["level"], decays))
  peak = jnp.maximum(image.max(), 1e-6)
  return (image + weight * fog[:height, :width, None]) * peak / (peak + weight)


def _to_light(image: jax.Array) -> jax.Array:
  """From sRGB to linear light."""
  curve = jnp.exp(2.4 * jnp.log((image + 0.055) / 1.055))
  return jnp.where(image <= 0.04045, image / 12.92, curve)


def _from_light(light: jax.Array) -> jax.Array:
  curve = 1.055 * jnp.exp(jnp.log(jnp.maximum(light, 0.003)) / 2.4) - 0.055
  return jnp.where(light <= 0.0031308, 12.92 * light, curve)


def _darken(image: jax.Array, stops: jax.Array, change: Change) -> jax.Array:
  share = 2**-stops

  def expose(values: jax.Array, u: jax.Array) -> jax.Array:
    electrons = _FULL_WELL * share * _to_light(values)
    # The image has noise already, so the new noise grows with the light that is lost.
    deviation = (1 - share) * jnp.sqrt(electrons + _READ_NOISE**2)
    return _from_light((electrons + deviation * _noise.normal(u)) / _FULL_WELL)

  return _graded.by_rows(expose, image, _noise.uniform(change["seed"], image.shape))


def is_warmer(change: Change) -> jax.Array:
  return change["seed"] % 2 == 0


def _tint(image: jax.Array, error: jax.Array, change: Change) -> jax.Array:
  """Red over blue changes by 1 + error, and saturation by up to that share."""
  powers = jnp.where(is_warmer(change), 0.5, -0.5) * jnp.array([1, 0, -1])
  tinted = image * (1 + error) ** powers
  grey = (tinted * LUMA).sum(-1, keepdims=True)
  return grey + (1 + error * change["saturation"]) * (tinted - grey)


BRIGHTNESS = Kind(
  "brightness",
  "of the range",
  lambda shape: by_size(shape, (0, 0.05, 0.1, 0.15, 0.2, 0.3), even(0.5)),
  _brighten,
  lambda amount, _: f"{255 * amount:.0f} grey levels brighter",
)
CONTRAST = Kind(
  "contrast",
  "of its contrast",
  lambda shape: by_size(
    shape, (1, 0.75, 0.5, 0.4, 0.3, 0.15), (1, 0.4, 0.3, 0.2, 0.1, 0.05)
  ),
  _contrast,
  lambda factor, _: f"at {factor:.0%} of its contrast",
)
FOG = Kind(
  "fog",
  "times white",
  lambda shape: by_size(shape, (0, 0.2, 0.5, 0.75, 1, 1.5), (0, 1.5, 2, 2.5, 2.5, 3)),
  _fog,
  lambda weight, _: f"in fog of weight {weight:.2g}",
  is_random=True,
)
LOW_LIGHT = Kind(
  "low_light",
  "stops",
  lambda _: even(3),
  _darken,
  lambda stops, _: f"{stops:.2g} stops darker",
  is_random=True,
)
COLOUR = Kind(
  "colour",
  "of white balance",
  lambda _: even(0.3),
  _tint,
  lambda error, change: (
    f"{100 * error:.2g}% {'redder' if is_warmer(change) else 'bluer'}"
  ),
  free=("saturation",),
  is_random=True,
  draws=8,
)
