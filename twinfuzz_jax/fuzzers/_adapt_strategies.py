"""ADAPT's neuron features, and its learning of strategies over them."""

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import models

FEATURES, LIMIT = 29, 5.0
_Picked = tuple[jax.Array, jax.Array]  # What is covered so far, and the records left.
_KINDS = ("norm", "pool", "conv", "dense", "activation", "merge", "other")


def fixed_features(model: models.Classifier) -> jax.Array:
  """`[N, 17]`: depth, weight and kind of each neuron but the softmax's."""
  layers, count = models.neuron_layers(model)[:-1], -model.num_classes
  layer, weights = (
    models.layer_of_neurons(model)[:count],
    models.incoming_weights(model)[:count],
  )
  kind = np.array([_KINDS.index(entry.kind) for entry in layers])[layer]
  decile = 10 * jnp.argsort(jnp.argsort(-weights)) // len(layer)
  chosen = (4 * layer // len(layers), 4 + jnp.minimum(decile, 5), 10 + kind)
  return sum(jax.nn.one_hot(feature, 17) for feature in chosen)  # type: ignore[return-value]


def neuron_scores(
  strategy: jax.Array, fixed: jax.Array, counts: jax.Array, in_errors: jax.Array
) -> jax.Array:
  """`[N]`: a strategy's dot product with each neuron's features."""
  rank = jnp.searchsorted(jnp.sort(-counts), -counts, method="scan_unrolled")
  decile = jnp.minimum(10 * rank // jnp.maximum((counts > 0).sum(), 1), 9)
  by_count = jnp.where(counts > 0, strategy[19 + decile], strategy[18])
  return fixed @ strategy[:17] + in_errors * strategy[17] + by_count


def parents(covered: jax.Array, known: jax.Array, count: int) -> jax.Array:
  """Records that cover most together, greedily; then those that cover most alone.

  Args:
    covered: `[R, bytes]`, each record's packed coverage.
    known: `[R]`, false for slots that hold no record yet.
    count: How many to choose.
  """

  def size(bits: jax.Array) -> jax.Array:
    return jax.lax.population_count(bits).sum(1, dtype=jnp.int32)

  alone = size(covered) / (8 * covered.shape[1] + 1)  # Under 1, so it only breaks ties.

  def pick(carry: _Picked, _: None) -> tuple[_Picked, jax.Array]:
    union, free = carry
    best = jnp.where(free, size(covered & ~union) + alone, -1).argmax()
    return (union | covered[best], free.at[best].set(False)), best

  return jax.lax.scan(pick, (jnp.zeros_like(covered[0]), known), length=count)[1]


def breed(key: jax.Array, chosen: jax.Array) -> jax.Array:
  """Two children of each random pair, by uniform crossover and unit noise."""
  keys = jax.random.split(key, 4)
  left, right = (jax.random.permutation(k, chosen) for k in keys[:2])
  swap = jax.random.bernoulli(keys[2], shape=chosen.shape)
  children = jnp.concatenate(
    [jnp.where(swap, left, right), jnp.where(swap, right, left)]
  )
  return jnp.clip(children + jax.random.normal(keys[3], children.shape), -LIMIT, LIMIT)
