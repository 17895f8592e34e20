"""Pooling of `[B, H, W, C]` images, with derivatives of any order.

Accelerators run `lax.reduce_window`. Inside a loop, XLA's CPU backend is slow at that
operation's gradients, so a CPU pools by slices.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax._runtime import _devices
from twinfuzz_jax.kernels._conv import _dense
from twinfuzz_jax.kernels._conv._dense import Padding, Pair

Combine = Callable[[jax.Array, jax.Array], jax.Array]


class Reduction(NamedTuple):
  identity: float  # It also fills the padding.
  of_slices: Combine
  of_lax: Combine


def _first_maximum(best: jax.Array, other: jax.Array) -> jax.Array:
  return jnp.where((other > best) | jnp.isnan(other), other, best)


MAX = Reduction(-np.inf, _first_maximum, jax.lax.max)
SUM = Reduction(0.0, jnp.add, jax.lax.add)


def max_pool(x: jax.Array, window: Pair, strides: Pair, padding: Padding) -> jax.Array:
  """Each window's maximum. Of tied pixels, the first gets the whole gradient."""
  return _pool(MAX, x, window, strides, padding)


def sum_pool(x: jax.Array, window: Pair, strides: Pair, padding: Padding) -> jax.Array:
  """Each window's sum. Padding counts as zero."""
  return _pool(SUM, x, window, strides, padding)


def _pool(
  reduction: Reduction, x: jax.Array, window: Pair, strides: Pair, padding: Padding
) -> jax.Array:
  chex.assert_rank(x, 4)
  pads = _dense.explicit_padding(padding, x.shape[1:3], window, strides)
  sliced, native = (
    functools.partial(form, reduction, window, strides, pads)
    for form in (by_slices, by_lax)
  )
  # The gradient of lax's maximum, select-and-scatter, has no deterministic GPU kernel.
  if reduction is MAX and _devices.gpu_is_deterministic():
    return jax.lax.platform_dependent(x, tpu=native, default=sliced)
  return jax.lax.platform_dependent(x, cpu=sliced, default=native)


def by_lax(
  reduction: Reduction,
  window: Pair,
  strides: Pair,
  pads: tuple[Pair, ...],
  x: jax.Array,
) -> jax.Array:
  identity = np.array(reduction.identity, x.dtype)
  geometry = ((1, *window, 1), (1, *strides, 1), ((0, 0), *pads, (0, 0)))
  return jax.lax.reduce_window(x, identity, reduction.of_lax, *geometry)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _maximum_along(x: jax.Array, axis: int) -> jax.Array:
  """Its gradient is one pass over `x`, where a long chain of maxima takes several."""
  return functools.reduce(_first_maximum, jnp.unstack(x, axis=axis))


@_maximum_along.defjvp
def _maximum_jvp(axis: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
  (x,), (dx,) = primals, tangents
  places = jax.lax.broadcasted_iota(jnp.int32, x.shape, axis)
  won = places == jnp.argmax(x, axis, keepdims=True)
  return _maximum_along(x, axis), jnp.where(won, dx, 0).sum(axis)


def by_slices(
  reduction: Reduction,
  window: Pair,
  strides: Pair,
  pads: tuple[Pair, ...],
  x: jax.Array,
) -> jax.Array:
  for axis in (2, 1):  # Along the rows first, so that ties go in reading order.
    size, taps, stride = x.shape[axis], window[axis - 1], strides[axis - 1]
    low = pads[axis - 1][0]
    count = _dense.output_size(size, taps, stride, pads[axis - 1])
    blocks = count + (taps - 1) // stride
    edges = [(0, 0, 0)] * 4
    edges[axis] = (low, blocks * stride - low - size, 0)
    # The stride gets an axis, since the gradient of a strided slice is slow.
    split = jax.lax.pad(x, jnp.asarray(reduction.identity, x.dtype), edges).reshape(
      *x.shape[:axis], blocks, stride, *x.shape[axis + 1 :]
    )
    if reduction is MAX and taps == stride > 3:
      x = _maximum_along(split, axis + 1)
      continue
    phases = jnp.unstack(split, axis=axis + 1)
    pixels = (
      jax.lax.slice_in_dim(phases[phase], start, start + count, axis=axis)
      for start, phase in (divmod(tap, stride) for tap in range(taps))
    )
    x = functools.reduce(reduction.of_slices, pixels)
  return x
