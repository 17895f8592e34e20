"""What Keras 2 computed and Keras 3 has no layer for, or computes in another way."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

HARD_SIGMOID = "hard_sigmoid_of_keras_2"
REVERSED_CHANNELS = "ReversedChannels"
UPSAMPLING = "CornerUpSampling2D"


def hard_sigmoid_of_keras_2(x: jax.Array) -> jax.Array:
  """Keras 3's has a slope of 1/6."""
  return jnp.clip(0.2 * x + 0.5, 0, 1)


def _upsampled(x: jax.Array, factor: int, axis: int) -> jax.Array:
  below, part = np.divmod(np.arange(x.shape[axis] * factor), factor)
  lines = jnp.moveaxis(x, axis, -1)
  low, high = lines[..., below], lines[..., np.minimum(below + 1, below[-1])]
  return jnp.moveaxis(low + part / factor * (high - low), -1, axis)


@functools.cache
def custom_objects(keras: Any) -> dict[str, Any]:
  """By the names that an upgraded configuration gives them."""

  class ReversedChannels(keras.layers.Layer):
    def call(self, x: jax.Array) -> jax.Array:
      return x[..., ::-1]

  class CornerUpSampling2D(keras.layers.UpSampling2D):
    """TensorFlow 1's bilinear resizing, which samples at corners, not at centres."""

    def call(self, x: jax.Array) -> jax.Array:
      first = 2 if self.data_format == "channels_first" else 1
      for axis, factor in enumerate(self.size, first):
        x = _upsampled(x, factor, axis)
      return x

  return {
    HARD_SIGMOID: hard_sigmoid_of_keras_2,
    REVERSED_CHANNELS: ReversedChannels,
    UPSAMPLING: CornerUpSampling2D,
  }
