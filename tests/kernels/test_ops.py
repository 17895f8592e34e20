"""Grouped convolution and pooling, against XLA's own operations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from twinfuzz_jax import kernels
from twinfuzz_jax._runtime import _devices
from twinfuzz_jax.kernels._conv import _grouped, _pooling, _trilinear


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
@pytest.mark.parametrize("form", ["cpu", "accelerator"])
def test_conv_matches_xla(
  kernel, groups, strides, padding, dilation, form, monkeypatch
):
  if form == "accelerator":
    everywhere = _trilinear.primitive("by_lax", _grouped.by_lax, _grouped.by_lax)
    monkeypatch.setattr(_grouped, "_grouped_p", everywhere)

  def theirs(x, w):
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
      x, w, strides, padding, None, dilation, layout, groups
    )

  def ours(x, w):
    settings = {"strides": strides, "padding": padding, "dilation": dilation}
    return jax.vmap(
      lambda i: kernels.grouped_conv(i[None], w, groups=groups, **settings)[0]
    )(x)

  assert_same_to_second_order(ours, theirs, normal(2, 8, 7, 4), normal(*kernel) / 3)


@pytest.mark.parametrize(
  ("pool", "fill", "combine"),
  [(kernels.max_pool, -np.inf, jax.lax.max), (kernels.sum_pool, 0.0, jax.lax.add)],
  ids=["max", "sum"],
)
@pytest.mark.parametrize(
  ("window", "strides", "padding"),
  [
    ((3, 2), (2, 3), "SAME"),
    ((5, 4), (5, 4), "SAME"),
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


@pytest.mark.parametrize("side", [2, 4])
def test_the_first_pixel_wins_a_tie(side):
  x, window = jnp.ones((1, side, side, 1)).at[0, 0, 0].set(0), (side, side)
  gradient = jax.grad(lambda x: kernels.max_pool(x, window, window, "VALID").sum())
  np.testing.assert_array_equal(jax.jit(gradient)(x).ravel(), np.arange(side**2) == 1)


@pytest.mark.parametrize("reduction", [_pooling.MAX, _pooling.SUM], ids=["max", "sum"])
def test_accelerators_pool_as_a_cpu_does(reduction):
  geometry, x = (reduction, (3, 2), (2, 1), ((1, 1), (0, 1))), normal(2, 5, 4, 2)
  forms = [
    functools.partial(f, *geometry) for f in (_pooling.by_lax, _pooling.by_slices)
  ]
  assert_same_to_second_order(*forms, x)
  # At a tie the gradients agree too. Second derivatives may pick another tied pixel.
  gradients = (jax.jit(jax.grad(lambda x, f=f: f(x).sum()))(x.round()) for f in forms)
  np.testing.assert_array_equal(*gradients)


def second_order_program(platform, precision=None):
  def loss(image, kernel):
    x = kernels.grouped_conv(image[None], kernel, groups=4)
    x = kernels.max_pool(x, (3, 3), (2, 2), "SAME")
    return jnp.sin(kernels.sum_pool(x, (2, 2), (1, 1), "VALID")).sum()

  def penalty(images, kernel):
    return jnp.square(jax.vmap(jax.grad(loss), (0, None))(images, kernel)).sum()

  export = jax.export.export(jax.jit(jax.grad(penalty, (0, 1))), platforms=[platform])
  with jax.default_matmul_precision(precision):
    return export(normal(2, 8, 8, 4), normal(3, 3, 1, 4)).mlir_module()


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_only_accelerators_get_xlas_own_operations(platform, monkeypatch):
  monkeypatch.setenv("XLA_FLAGS", "")
  program = second_order_program(platform)
  for own in ("feature_group_count = 4", ".reduce_window", ".select_and_scatter"):
    assert (own in program) == (platform != "cpu")
  assert ("stablehlo.while" in program) == (platform == "cpu")


def test_a_deterministic_gpu_gets_no_select_and_scatter(monkeypatch):
  monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_exclude_nondeterministic_ops=true")
  program = second_order_program("cuda", _devices.BFLOAT16)
  assert "stablehlo.select_and_scatter" not in program
  lines = [line for line in program.splitlines() if "stablehlo.convolution" in line]
  assert {"bf16" in line for line in lines} == {True}
