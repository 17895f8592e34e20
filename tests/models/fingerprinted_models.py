"""One small model of each kind, with weights that no library draws.

Fingerprints cover this file's source, so an edit changes those pinned in the tests.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

SHAPE = (8, 8, 3)


def ramp(shape):
  count = int(np.prod(shape))
  return (np.arange(count) % 7 / 8).astype(np.float32).reshape(shape)


def ramps(tree):
  return jax.tree.map(lambda a: jnp.asarray(ramp(a.shape)), tree)


def function():
  kernel, matrix, temperature = ramp((2, 3, 3, 3)), jnp.asarray(ramp((2, 4))), 2.5

  @jax.jit
  def logits(x):
    y = jax.lax.conv(x.transpose(0, 3, 1, 2), kernel, (1, 1), "SAME")
    return jax.nn.gelu(y).mean((2, 3)) @ matrix / temperature

  return logits


class Nnx(nnx.Module):
  def __init__(self, rngs, epsilon=1e-3):
    self.conv = nnx.Conv(3, 2, (3, 3), rngs=rngs)
    self.norm = nnx.BatchNorm(2, epsilon=epsilon, rngs=rngs)
    self.head = nnx.Sequential(nnx.Linear(32, 4, rngs=rngs), nnx.softmax)

  def __call__(self, x):
    x = nnx.max_pool(nnx.relu(self.norm(self.conv(x))), (2, 2), (2, 2))
    return self.head(x.reshape(len(x), -1))


def nnx_model(**settings):
  graph, blank = nnx.split(nnx.eval_shape(lambda: Nnx(nnx.Rngs(0), **settings)))
  return nnx.merge(graph, ramps(blank))


class Linen(linen.Module):
  slope: float = 0.1

  @linen.compact
  def __call__(self, x):
    x = linen.leaky_relu(linen.Conv(2, (3, 3))(x), self.slope)
    return linen.Dense(4)(linen.avg_pool(x, (2, 2), (2, 2)).reshape(len(x), -1))


def linen_model(**settings):
  module, image = Linen(**settings), jnp.zeros((1, *SHAPE))
  return module, ramps(jax.eval_shape(module.init, jax.random.key(0), image))


def keras_model(activation="relu", skip=0, scale=None, extra=None):
  import keras

  layers, blank = keras.layers, {"kernel_initializer": "zeros"}
  image = keras.Input(SHAPE)
  first = layers.Conv2D(2, 3, activation=activation, **blank)(image)
  second = layers.BatchNormalization()(first)
  x = layers.Add()([layers.Rescaling(0.5)(second), (first, second)[skip]])
  x = x * scale if scale else x
  x = layers.Lambda(extra)(x) if extra else x
  head = keras.Sequential([layers.Flatten(), layers.Dense(4, "softmax", **blank)])
  model = keras.Model(image, head(x))
  model.set_weights([ramp(w.shape) for w in model.weights])
  return model


def keras_with_code(power=2):
  return keras_model(scale=2.0, extra=lambda x: x**power)
