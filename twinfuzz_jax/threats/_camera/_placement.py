"""Changes of framing: a shift, a zoom, and something in the way."""

import math

import jax
import jax.numpy as jnp

from twinfuzz_jax.threats import _geometry
from twinfuzz_jax.threats._graded import Change, Kind, even

_DIRECTIONS = ("left", "up", "right", "down")


def _shift(image: jax.Array, pixels: jax.Array, change: Change) -> jax.Array:
  angle = math.pi * change["direction"]
  offset = -pixels * jnp.array([jnp.sin(angle), jnp.cos(angle)])
  return _geometry.warp(image, jnp.eye(2), offset)


def _shifted(pixels: float, change: Change) -> str:
  way = _DIRECTIONS[round(2 * float(change["direction"]) + 2) % 4]
  return f"moved {pixels:.2g} pixels, mostly {way}"


def _is_closer(change: Change) -> jax.Array:
  return change["seed"] % 2 == 0


def _zoom(image: jax.Array, share: jax.Array, change: Change) -> jax.Array:
  size = 1 + jnp.where(_is_closer(change), share, -share)
  return _geometry.warp(image, jnp.eye(2) / size, jnp.zeros(2))


def _occlude(image: jax.Array, share: jax.Array, change: Change) -> jax.Array:
  height, width, _ = image.shape
  side = jnp.sqrt(share * height * width + 1e-12)

  def covered(length: int, place: jax.Array) -> jax.Array:
    """How much of each pixel along one axis lies under the square."""
    start, pixels = (length - side) * (place + 1) / 2, jnp.arange(length)
    overlap = jnp.minimum(pixels + 1, start + side) - jnp.maximum(pixels, start)
    return jnp.maximum(overlap, 0)

  mask = jnp.outer(covered(height, change["y"]), covered(width, change["x"]))
  return image + mask[..., None] * (0.5 - image)


SHIFT = Kind(
  "shift",
  "pixels",
  lambda shape: even(_geometry.MOST_SHIFT * min(shape[:2])),
  _shift,
  _shifted,
  free=("direction",),
  draws=12,
)
ZOOM = Kind(
  "zoom",
  "of its size",
  lambda _: even(0.3),
  _zoom,
  lambda share, change: (
    f"zoomed {'in' if _is_closer(change) else 'out'} by {share:.0%}"
  ),
  is_random=True,
  draws=8,
)
OCCLUSION = Kind(
  "occlusion",
  "of the area",
  lambda _: even(0.1),
  _occlude,
  lambda share, _: f"{100 * share:.2g}% of it covered",
  free=("x", "y"),
  draws=16,
)
