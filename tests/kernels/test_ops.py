"""Grouped convolution and pooling, against XLA's own operations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from twinfuzz_jax.kernels._conv import _grouped


def normal(*shape):
  return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def assert_same_to_second_order(ours, theirs, *operands):
  def derivatives(function, *operands):
    which = tuple(range(len(operands)))
    first = jax.grad(lambda *a: jnp.sin(function(*a)).sum(), which)
    second = jax.grad(lambda *a: jnp.square(first(*a)[0]).sum(), which)
    return function(*operands), *first(*operands), *second(*operands)

  run = jax.jit(derivatives, static_argnums=0)
  for a, b in zip(run(ours, *operands), run(theirs, *operands), strict=True):
    np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max())


slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
  ("kernel", "groups", "strides", "padding", "dilation"),
  [
    ((3, 2, 1, 8), 4, (2, 1), "SAME", (1, 2)),
    ((2, 3, 2, 6), 2, (1, 3), ((2, 0), (1, 1)), (2, 1)),
    slow((5, 5, 1, 4), 4, (2, 2), "VALID", (1, 1)),
    slow((1, 1, 2, 2), 2, (2, 2), "SAME", (1, 1)),
    slow((3, 3, 4, 5), 1, (2, 1), "SAME", (1, 1)),
  ],
)
def test_conv_matches_xla(kernel, groups, strides, padding, dilation):
  def theirs(x, w):
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
      x, w, strides, padding, None, dilation, layout, groups
    )

  def ours(x, w):
    settings = {"strides": strides, "padding": padding, "dilation": dilation}
    return jax.vmap(lambda i: _grouped.conv(i[None], w, groups=groups, **settings)[0])(
      x
    )

  assert_same_to_second_order(ours, theirs, normal(2, 8, 7, 4), normal(*kernel) / 3)


@pytest.mark.parametrize(
  ("pool", "fill", "combine"),
  [(_grouped.max_pool, -np.inf, jax.lax.max), (_grouped.sum_pool, 0.0, jax.lax.add)],
  ids=["max", "sum"],
)
@pytest.mark.parametrize(
  ("window", "strides", "padding"),
  [
    ((3, 2), (2, 3), "SAME"),
    slow((2, 2), (2, 2), "VALID"),
    slow((3, 3), (1, 2), ((1, 1), (0, 2))),
  ],
)
def test_pool_matches_xla(pool, fill, combine, window, strides, padding):
  pads = padding if isinstance(padding, str) else ((0, 0), *padding, (0, 0))
  assert_same_to_second_order(
    lambda x: pool(x, window, strides, padding),
    lambda x: jax.lax.reduce_window(
      x, fill, combine, (1, *window, 1), (1, *strides, 1), pads
    ),
    normal(2, 8, 7, 3),
  )


def test_the_first_pixel_wins_a_tie():
  x = jnp.array([[0.0, 1.0], [1.0, 1.0]]).reshape(1, 2, 2, 1)
  gradient = jax.grad(lambda x: _grouped.max_pool(x, (2, 2), (2, 2), "VALID").sum())
  np.testing.assert_array_equal(jax.jit(gradient)(x).ravel(), [0, 1, 0, 0])
