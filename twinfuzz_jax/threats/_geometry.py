"""Threats that move pixels."""

import dataclasses
from typing import ClassVar

import dm_pix
import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors
from twinfuzz_jax.threats._threat import Threat


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rotation:
  """Its one parameter is the angle in degrees, anticlockwise."""

  limit: float | jax.Array

  name: ClassVar[str] = "rotation"
  unit: ClassVar[str] = "degrees"
  levels: ClassVar[tuple[float, ...]] = (0.0, 6.0, 12.0, 18.0, 24.0, 30.0)

  def sample(self, key: jax.Array, origin: jax.Array) -> jax.Array:
    return self.limit * jax.random.uniform(key, minval=-1.0, maxval=1.0)

  # The coordinates come from a matrix product, which an accelerator would round.
  @jax.default_matmul_precision("highest")
  def apply(self, origin: jax.Array, angle: jax.Array) -> jax.Array:
    # The edge pixels fill the corners, since a black border would be a second change.
    return jnp.asarray(dm_pix.rotate(origin, jnp.deg2rad(angle), mode="nearest"))  # type: ignore[arg-type]

  def project(self, origin: jax.Array, angle: jax.Array) -> jax.Array:
    return jnp.clip(angle, -self.limit, self.limit)

  def severity(self, origin: jax.Array, angle: jax.Array) -> jax.Array:
    return jnp.abs(angle)

  def scaled(self, share: float | jax.Array) -> "Rotation":
    return Rotation(share * self.limit)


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
