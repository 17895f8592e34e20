"""Coverage criteria over neuron values `[..., N]`.

An input sets at most one bit of each neuron, so a criterion returns that bit's
number, or -1 for none. Coverage is then a `[N, bits]` table, merged by OR.
"""

from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors

_SCALINGS = ("none", "layer", "means")


def _scaled(values: jax.Array, like: jax.Array, epsilon: float) -> jax.Array:
  axes = tuple(range(1, like.ndim))
  low, high = like.min(axes)[:, None], like.max(axes)[:, None]
  return (values - low) / jnp.where(high > low, high - low + epsilon, 1)


def neurons(activations: Sequence[jax.Array], scaling: str = "none") -> jax.Array:
  """`[B, N]`: the mean of each channel of each layer's `[B, ..., channels]` output.

  Args:
    activations: The layers' outputs.
    scaling: Per input and layer, to [0, 1]: by the range of the whole "layer", as in
      DeepXplore, or of its "means", as in ADAPT. A constant layer becomes zero.
  """
  if scaling not in _SCALINGS:
    raise _errors.unknown("scaling", scaling, _SCALINGS)
  chex.assert_equal_shape_prefix(activations, 1)
  layers = []
  for output in activations:
    output = jnp.reshape(output, (len(output), -1, output.shape[-1]))
    means = output.mean(1)
    if scaling == "layer":
      means = _scaled(means, output, 0)
    layers.append(_scaled(means, means, 1e-6) if scaling == "means" else means)
  return jnp.concatenate(layers, 1)


def nc(scaled: jax.Array, threshold: float) -> jax.Array:
  """Neuron coverage, one bit: the scaled value is above the threshold.

  Pei et al., "DeepXplore: Automated Whitebox Testing of Deep Learning Systems", 2017.

  Example:
    >>> nc(jnp.array([0.2, 0.9]), 0.5).tolist()
    [-1, 0]
  """
  chex.assert_type(scaled, float)
  return jnp.where(scaled > threshold, 0, -1)


def kmnc(values: jax.Array, low: jax.Array, high: jax.Array, k: int) -> jax.Array:
  """k-multisection coverage: which of `k` equal parts of its training range.

  Ma et al., "DeepGauge: Multi-Granularity Testing Criteria for Deep Learning Systems",
  2018.

  Example:
    >>> kmnc(jnp.array([0.6, 2.0]), jnp.zeros(2), jnp.ones(2), 4).tolist()
    [2, -1]
  """
  chex.assert_equal_shape_suffix([values, low, high], 1)
  section = jnp.minimum(jnp.floor(k * jnp.divide(values - low, high - low)), k - 1)
  inside = (low <= values) & (values <= high) & (low < high)
  return jnp.where(inside, section, -1).astype(jnp.int32)


def nbc(values: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
  """Boundary coverage, two bits: strictly below the range, and strictly above.

  Ma et al., "DeepGauge: Multi-Granularity Testing Criteria for Deep Learning Systems",
  2018.

  Example:
    >>> nbc(jnp.array([-1.0, 2.0]), jnp.zeros(2), jnp.ones(2)).tolist()
    [0, 1]
  """
  chex.assert_equal_shape_suffix([values, low, high], 1)
  return jnp.where(values < low, 0, jnp.where(values > high, 1, -1))


def snac(values: jax.Array, high: jax.Array) -> jax.Array:
  """Strong activation coverage, one bit: strictly above the range.

  Ma et al., "DeepGauge: Multi-Granularity Testing Criteria for Deep Learning Systems",
  2018.

  Example:
    >>> snac(jnp.array([0.6, 2.0]), jnp.ones(2)).tolist()
    [-1, 0]
  """
  chex.assert_equal_shape_suffix([values, high], 1)
  return jnp.where(values > high, 0, -1)


def tknc(values: jax.Array, widths: Sequence[int], k: int) -> jax.Array:
  """Top-k coverage, one bit: among the `k` largest of its layer.

  Ma et al., "DeepGauge: Multi-Granularity Testing Criteria for Deep Learning Systems",
  2018.

  Example:
    >>> tknc(jnp.array([0.6, 2.0]), [2], 1).tolist()
    [-1, 0]
  """
  chex.assert_axis_dimension(values, -1, sum(widths))
  tops = []
  for layer in jnp.split(values, np.cumsum(widths)[:-1], -1):
    places = jax.lax.top_k(layer, min(k, layer.shape[-1]))[1]
    tops.append((places[..., None] == jnp.arange(layer.shape[-1])).any(-2))
  return jnp.where(jnp.concatenate(tops, -1), 0, -1)


def cover(
  covered: jax.Array, bits: jax.Array, mask: jax.Array
) -> tuple[jax.Array, jax.Array]:
  """Adds a batch to a coverage table.

  Args:
    covered: `[N, bits]`, boolean.
    bits: `[B, N]`, from a criterion.
    mask: `[B]`, false for rows that do not count.

  Returns:
    The new table, and how many bits each row set that no earlier row had.
  """
  chex.assert_shape(bits, (len(mask), len(covered)))
  (size, width), rows = covered.shape, jnp.arange(len(mask))[:, None]
  bits = jnp.where(mask[:, None] & (bits >= 0), bits, width)
  if width <= 2:
    first = jnp.where(bits[..., None] == jnp.arange(width), rows[..., None], len(mask))
    first = first.min(0)
  else:
    first = jnp.full(covered.shape, len(mask))
    first = first.at[jnp.arange(size), bits].min(rows, mode="drop")
  first = jnp.where(covered, len(mask), first)
  return covered | (first < len(mask)), jnp.bincount(first.ravel(), length=len(mask))
