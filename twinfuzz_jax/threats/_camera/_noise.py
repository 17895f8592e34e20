"""Sensor noise, and the random numbers behind every noise pattern."""

import math

import jax
import jax.numpy as jnp

from twinfuzz_jax.threats._graded import Change, Kind, Shape, by_rows, by_size

_EXACT_BELOW, _EXACT_TERMS = 5.0, 18  # Of a Poisson mean, and the counts summed for it.


def _mix(x: jax.Array) -> jax.Array:
  """MurmurHash3's finaliser."""
  x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
  x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
  return x ^ x >> 16


def uniform(seed: jax.Array, shape: Shape) -> jax.Array:
  """Numbers in (0, 1), from a hash of the seed and each position.

  That is far faster than `jax.random`, and a stored seed gives the same pattern under
  any version of JAX.
  """
  places, seed = jnp.arange(math.prod(shape), dtype=jnp.uint32), seed.astype(jnp.uint32)
  bits = _mix(_mix(places + _mix(seed)) ^ seed).reshape(shape)
  return ((bits >> 9).astype(jnp.int32) + 0.5) / 2**23


def normal(u: jax.Array) -> jax.Array:
  """The normal quantiles of uniform numbers."""
  return math.sqrt(2) * jax.lax.erf_inv(2 * u - 1)


def _poisson(mean: jax.Array, u: jax.Array) -> jax.Array:
  """Poisson quantiles: exact for a small mean, else by the Cornish-Fisher expansion."""
  z, term = normal(u), jnp.exp(-mean)
  total, count = term, jnp.zeros_like(mean)
  for k in range(1, _EXACT_TERMS):
    count += u > total
    term *= mean * (1 / k)
    total += term
  expansion = jnp.round(mean + jnp.sqrt(mean) * z + (z * z - 1) / 6)
  return jnp.where(mean < _EXACT_BELOW, count, jnp.maximum(expansion, 0))


def _gaussian(image: jax.Array, deviation: jax.Array, change: Change) -> jax.Array:
  return image + deviation * normal(uniform(change["seed"], image.shape))


def _shot(image: jax.Array, per_photon: jax.Array, change: Change) -> jax.Array:
  step = jnp.maximum(per_photon, 1e-7)

  def count(values: jax.Array, u: jax.Array) -> jax.Array:
    counted = jnp.where(per_photon > 0, _poisson(values / step, u) * step, values)
    # Counts have no gradient, so they take that of Gaussian noise of the same variance.
    smooth = values + jnp.sqrt((values + 1e-6) * (per_photon + 1e-7)) * normal(u)
    return jax.lax.stop_gradient(counted) + (smooth - jax.lax.stop_gradient(smooth))

  return by_rows(count, image, uniform(change["seed"], image.shape))


def _impulse(image: jax.Array, share: jax.Array, change: Change) -> jax.Array:
  u = uniform(change["seed"], image.shape)
  return jnp.where(u < share / 2, 0, jnp.where(u > 1 - share / 2, 1, image))


NOISE = Kind(
  "noise",
  "standard deviation",
  lambda shape: by_size(
    shape, (0, 0.04, 0.06, 0.08, 0.09, 0.1), (0, 0.08, 0.12, 0.18, 0.26, 0.38)
  ),
  _gaussian,
  lambda deviation, _: f"noise of {255 * deviation:.2g} grey levels",
  is_random=True,
)
SHOT_NOISE = Kind(
  "shot_noise",
  "photons at white",
  lambda shape: (
    1 / by_size(shape, (math.inf, 500, 250, 100, 75, 50), (math.inf, 60, 25, 12, 5, 3))
  ),
  _shot,
  lambda photons, _: f"the noise of {photons:,.0f} photons at white",
  is_random=True,
  is_inverse=True,
)
IMPULSE_NOISE = Kind(
  "impulse_noise",
  "of the values",
  lambda shape: by_size(
    shape, (0, 0.01, 0.02, 0.03, 0.05, 0.07), (0, 0.03, 0.06, 0.09, 0.17, 0.27)
  ),
  _impulse,
  lambda share, _: f"{100 * share:.2g}% of its values stuck at an extreme",
  is_random=True,
  differentiable=False,
)
