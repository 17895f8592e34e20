"""Threats that turn an image, and the warp behind every change of geometry."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors
from twinfuzz_jax.threats._threat import BuiltIn, Threat

MOST_SHIFT = 3 / 28  # At level 5, as a share of the side.
_DEGREES_PER_LEVEL, _MOST_DEGREES = 6.0, 30.0


def warp(
  image: jax.Array, matrix: jax.Array, offset: jax.Array, *, black: bool = False
) -> jax.Array:
  """Each pixel reads `matrix @ (row, column) + offset`, counted from the centre.

  It interpolates linearly, in two dimensions: dm-pix would also do so between channels,
  at several times the cost. Beyond the edge the nearest pixel stands in, or `black`.
  """
  sides = np.array(image.shape[:2])
  rows, columns = np.indices(image.shape[:2]) - (sides[:, None, None] - 1) / 2
  source = jnp.pad(image, ((1, 1), (1, 1), (0, 0)), "constant" if black else "edge")
  places = (
    jnp.clip(m[0] * rows + m[1] * columns + shift + (side + 1) / 2, 0, side + 1)
    for m, shift, side in zip(matrix, offset, sides, strict=True)
  )
  (top, down), (left, across) = (
    (low := jnp.minimum(place // 1, side), (place - low)[..., None])
    for place, side in zip(places, sides, strict=True)
  )
  pixels, width = source.reshape(-1, image.shape[2]), source.shape[1]
  first = top.astype(int) * width + left.astype(int)
  a, b, c, d = (
    pixels.at[first + step].get(mode="promise_in_bounds", wrap_negative_indices=False)
    for step in (0, 1, width, width + 1)
  )
  upper, lower = a + across * (b - a), c + across * (d - c)
  return upper + down * (lower - upper)


def _turning(degrees: jax.Array) -> jax.Array:
  cos, sin = jnp.cos(jnp.deg2rad(degrees)), jnp.sin(jnp.deg2rad(degrees))
  return jnp.array([[cos, sin], [-sin, cos]])


@dataclasses.dataclass(frozen=True)
class _InDegrees(BuiltIn):
  limit: float | jax.Array

  unit: ClassVar[str] = "degrees"
  levels: ClassVar[tuple[float, ...]] = (0.0, 6.0, 12.0, 18.0, 24.0, 30.0)

  @property
  def greatest(self) -> float:
    return float(self.limit)

  def project(self, origin: jax.Array, degrees: jax.Array) -> jax.Array:
    return jnp.clip(degrees, -self.limit, self.limit)

  def severity(self, origin: jax.Array, degrees: jax.Array) -> jax.Array:
    return jnp.abs(degrees).max()

  def scaled(self, share: float | jax.Array) -> Threat:
    return dataclasses.replace(self, limit=share * self.limit)  # type: ignore[return-value]

  def level(self, origin: jax.Array, degrees: jax.Array) -> jax.Array:
    return self.severity(origin, degrees) / _DEGREES_PER_LEVEL


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rotation(_InDegrees):
  """Its one parameter is the angle in degrees, anticlockwise."""

  name: ClassVar[str] = "rotation"
  draws: ClassVar[int] = 16

  def sample(self, key: jax.Array, origin: jax.Array) -> jax.Array:
    return self.limit * jax.random.uniform(key, minval=-1.0, maxval=1.0)

  def apply(self, origin: jax.Array, angle: jax.Array) -> jax.Array:
    # The edge pixels fill the corners, since a black border would be a second change.
    return warp(origin, _turning(angle), jnp.zeros(2))

  def describe(self, severity: float, angle: jax.Array) -> str:
    return f"turned {severity:.2g} degrees {'anti' * bool(angle > 0)}clockwise"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Spatial(_InDegrees):
  """A turn and a shift at once, on black, after Engstrom et al., 2019.

  Its parameters are the angle and the two shifts, all in degrees: a shift of 30 is
  3/28 of the side.
  """

  name: ClassVar[str] = "spatial"
  draws: ClassVar[int] = (
    180  # With the levels, under a quarter of the usual grid's 775.
  )

  def sample(self, key: jax.Array, origin: jax.Array) -> jax.Array:
    # Errors lie mostly at the ends of each range, so a third of the draws do.
    drawn = 1.5 * self.limit * jax.random.uniform(key, (3,), minval=-1.0, maxval=1.0)
    return self.project(origin, drawn)

  def apply(self, origin: jax.Array, degrees: jax.Array) -> jax.Array:
    pixels = degrees[1:] * jnp.array(origin.shape[:2]) * (MOST_SHIFT / _MOST_DEGREES)
    return warp(origin, _turning(degrees[0]), pixels, black=True)

  def describe(self, severity: float, degrees: jax.Array) -> str:
    share = float(abs(degrees[1:]).max()) * MOST_SHIFT / _MOST_DEGREES
    return f"turned {abs(degrees[0]):.2g} degrees and moved by {share:.0%} of its side"


def rotation(limit: float = 18.0) -> Threat:
  """Turns an image about its centre, by up to `limit` degrees either way.

  Engstrom et al., "Exploring the Landscape of Spatial Robustness", 2019.

  Example:
    >>> threat, image = rotation(15), jnp.ones((8, 8, 1))
    >>> float(threat.severity(image, threat.project(image, -40.0)))
    15.0
  """
  _errors.check_number("The limit of rotation, in degrees,", limit, 0, 180)
  return Rotation(float(limit))


def spatial(limit: float = _MOST_DEGREES) -> Threat:
  _errors.check_number("The limit of spatial, in degrees,", limit, 0, 180)
  return Spatial(float(limit))
