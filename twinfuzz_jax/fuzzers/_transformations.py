"""DeepHunter's image transformations, each with a random parameter."""

import dm_pix
import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import threats

AFFINE = ("shift", "zoom", "shear", "rotation")


def affine(key: jax.Array, image: jax.Array) -> tuple[jax.Array, jax.Array]:
  """One of `AFFINE` about the centre, filling with black; and which one."""
  kind, u = jax.random.uniform(key, (2,))
  moves, scales, shears, turns = jnp.floor(4 * kind) == jnp.arange(4)
  shift = moves * (jnp.floor(6 * u) - 3)
  shrink = 1 / jnp.where(scales, 0.7 + 0.4 * u, 1)
  shear, angle = shears * (1.1 * u - 0.6), turns * jnp.radians(99 * u - 50)
  cos, sin = shrink * jnp.cos(angle), shrink * jnp.sin(angle)
  matrix = jnp.array([[cos, -sin], [sin + shear, cos]])
  moved = threats.warp(image, matrix, -shift * jnp.ones(2), black=True)
  return moved, jnp.floor(4 * kind).astype(int)


def contrast(key: jax.Array, image: jax.Array) -> jax.Array:
  return jnp.asarray(dm_pix.random_contrast(key, image, 0.5, 1.2))


def brightness(key: jax.Array, image: jax.Array) -> jax.Array:
  return jnp.asarray(dm_pix.random_brightness(key, image, 20 / 255))


def noise(key: jax.Array, image: jax.Array) -> jax.Array:
  """Additive, salt-and-pepper or multiplicative."""
  kind_key, key = jax.random.split(key)
  kind, u = jax.random.randint(kind_key, (), 0, 3), jax.random.uniform(key, image.shape)
  normal = jax.scipy.special.erfinv(jnp.maximum(2 * u - 1, -0.999999)) * 2**0.5
  specks = jnp.where(u < 0.002, 0, jnp.where(u > 0.998, 1, image))
  return jnp.where(kind == 1, specks, image + normal * jnp.where(kind, image, 0.1**0.5))


def _padded(image: jax.Array, side: int) -> jax.Array:
  return jnp.pad(image, [(side // 2, (side - 1) // 2)] * 2 + [(0, 0)], "edge")


def _neighbours(image: jax.Array, side: int) -> list[jax.Array]:
  (height, width, _), padded = image.shape, _padded(image, side)
  return [padded[i : i + height, j : j + width] for i, j in np.ndindex(side, side)]


def _median(image: jax.Array, side: int) -> jax.Array:
  near = jnp.stack(_neighbours(image, side))
  # Counting beats sorting here: the median is the least value with half below it.
  below = sum((other <= near).astype(jnp.float32) for other in near)
  return jnp.where(below > side**2 // 2, near, 1).min(0)


def _bilateral(image: jax.Array) -> jax.Array:
  near = jnp.stack(_neighbours(image, 5))
  weights = jnp.exp(-jnp.square(near - image).sum(-1, keepdims=True) / (2 * 0.2**2))
  return (weights * near).sum(0) / weights.sum(0)


def _gaussian(image: jax.Array, side: int) -> jax.Array:
  sigma = 0.15 * (side - 1) + 0.5  # OpenCV's, for this size.
  # dm-pix pads with black, which would darken the border.
  return jnp.asarray(
    dm_pix.gaussian_blur(_padded(image, side), sigma, side, padding="VALID")
  )


def blurs(image: jax.Array) -> jax.Array:
  """`[9, H, W, C]`: box 3, 4 and 5, Gaussian 3, 5 and 7, median 3 and 5, bilateral."""
  return jnp.stack(
    [
      *(sum(_neighbours(image, side)) / side**2 for side in (3, 4, 5)),
      *(_gaussian(image, side) for side in (3, 5, 7)),
      *(_median(image, side) for side in (3, 5)),
      _bilateral(image),
    ]
  )
