"""Threats as users would write them, and a model whose errors have a closed form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import data, models

SHAPE = (4, 4, 1)


class Darken(NamedTuple):
  limit: float = 0.5

  def sample(self, key, origin):
    return self.limit * jax.random.uniform(key)

  def apply(self, origin, share):
    return origin * (1 - share)

  def project(self, origin, share):
    return jnp.clip(share, 0, self.limit)

  def severity(self, origin, share):
    return share

  def scaled(self, share):
    return type(self)(self.limit * share)


@jax.custom_jvp
def _without_gradient(value):
  return value


@_without_gradient.defjvp
def _refuse(primals, tangents):
  raise AssertionError("A threat that is not differentiable was differentiated.")


class Opaque(Darken):
  differentiable = False

  def apply(self, origin, share):
    return origin * (1 - _without_gradient(share))


class Dusk(NamedTuple):
  """Darkening with noise of mean zero. Its parameters are (share, sigma, seed)."""

  limit: float = 0.5
  sigma: float = 0.01

  def sample(self, key, origin):
    key, noise_key = jax.random.split(key)
    share, sigma = jax.random.uniform(key, (2,))
    return self.limit * share, self.sigma * sigma, jax.random.bits(noise_key)

  def apply(self, origin, parameters):
    share, sigma, seed = parameters
    noise = jax.random.normal(jax.random.key(seed), origin.shape)
    return origin * (1 - share) + sigma * (noise - noise.mean())

  def project(self, origin, parameters):
    share, sigma, seed = parameters
    return jnp.clip(share, 0, self.limit), jnp.clip(sigma, 0, self.sigma), seed

  def severity(self, origin, parameters):
    return parameters[0]

  def scaled(self, share):
    return Dusk(self.limit * share, self.sigma * share)


def light_meter():
  """Class 0 is a mean above 0.3. Returns the model, flat images and their levels."""
  model = models.wrap(
    lambda x: (x.mean((1, 2)) - 0.3) * jnp.array([10.0, -10.0]), SHAPE
  )
  levels = np.array([0.31, 0.35, 0.4, 0.45, 0.55, 0.59, 0.61, 0.9], np.float32)
  images = levels.reshape(-1, 1, 1, 1) * np.ones(SHAPE, np.float32)
  return model, data.from_arrays(images, np.zeros(len(levels), int)), levels
