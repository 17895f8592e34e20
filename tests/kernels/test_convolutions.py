"""The convolution primitives against lax's own, through second order."""

import functools
import math
import os
import pathlib
import re
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from twinfuzz_jax import kernels

NHWC = ("NHWC", "HWIO", "NHWC")


def lax_block(x, w, b, padding="SAME"):
  y = jax.lax.conv_general_dilated(x, w, (1, 1), padding, dimension_numbers=NHWC)
  window = (1, 2, 2, 1)
  y = jax.nn.relu(y + b)
  return jax.lax.reduce_window(y, -jnp.inf, jax.lax.max, window, window, "VALID")


def random_block(seed):
  rng = np.random.default_rng(seed)
  n, c, f = rng.integers(1, 6), rng.integers(1, 8), rng.integers(1, 36)
  if seed % 4 == 3:  # A first layer, with images in the lanes.
    n, c, f = rng.integers(17, 36), rng.integers(1, 5), rng.integers(1, 9)
  kh, kw = rng.integers(1, 8, 2)
  shapes = (
    (n, kh + rng.integers(1, 9), kw + rng.integers(1, 9), c),
    (kh, kw, c, f),
    (f,),
  )
  arrays = [rng.normal(size=s).astype(np.float32) for s in shapes]
  arrays[1] /= np.float32(np.sqrt(kh * kw * c))
  return arrays, ["SAME", "VALID"][seed % 2]


def derivatives(layer, args):
  """Values, gradients, forward mode and gradients of gradients, in every argument."""
  every = tuple(range(len(args)))
  gradient = jax.grad(lambda *a: jnp.sin(layer(*a)).sum(), every)

  def curvature(*a):
    return sum(jnp.square(g).sum() for g in gradient(*a))

  def run(*a):
    tangent = jax.jvp(layer, a, tuple(jnp.cos(x) for x in a))
    return tangent, gradient(*a), jax.grad(curvature, every)(*a)

  return jax.jit(run)(*args)


def assert_close(ours, theirs):
  for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
    np.testing.assert_allclose(a, b, atol=3e-5 * max(np.abs(b).max(), 1))


@pytest.mark.cpu_only
def test_the_kernel_was_built():
  if kernels.kernel_path() == "plain" and not os.environ.get("CI"):
    pytest.skip("installed without a C++ compiler")
  assert kernels.kernel_path() in ("avx512", "avx2", "portable")


@pytest.mark.parametrize(
  "seed", [0, 1, 2, 3, *(pytest.param(s, marks=pytest.mark.slow) for s in range(4, 24))]
)
def test_fused_block_matches_lax(seed):
  args, padding = random_block(seed)
  ours = derivatives(lambda *a: kernels.conv_relu_pool(*a, padding=padding), args)
  assert_close(ours, derivatives(lambda *a: lax_block(*a, padding), args))


@pytest.mark.parametrize("path", ["plain", "portable"])
@pytest.mark.cpu_only
def test_every_path_matches_lax(path):
  if path != "plain" and kernels.kernel_path() == "plain":
    pytest.skip("installed without a C++ compiler")
  script = (
    "import test_convolutions as t\n"
    "t.test_fused_block_matches_lax(0); t.test_fused_block_matches_lax(1)\n"
    "t.test_conv_matches_lax((2, 2), 'SAME', (1, 1), 19)\n"
    "t.test_a_tie_goes_to_the_first_pixel(); print(t.kernels.kernel_path())"
  )
  printed = subprocess.check_output(
    [sys.executable, "-c", script],
    cwd=pathlib.Path(__file__).parent,
    env=os.environ | {"TWINFUZZ_KERNEL": path},
    text=True,
  )
  assert printed.strip() == path


@pytest.mark.parametrize("axes", [(1, None, None), (None, 0, None), (0, 0, 0)])
def test_fused_block_under_vmap(axes):
  args, _ = random_block(4)
  args = [
    a if axis is None else np.stack([a, -a, a + 0.1], axis)
    for a, axis in zip(args, axes, strict=True)
  ]

  def mapped(layer):
    gradient = jax.value_and_grad(lambda *a: jnp.sin(layer(*a)).sum(), (0, 1, 2))
    return jax.jit(jax.vmap(gradient, axes))(*args)

  assert_close(mapped(kernels.conv_relu_pool), mapped(lax_block))


def test_a_tie_goes_to_the_first_pixel():
  def total(x):
    return kernels.conv_relu_pool(x, jnp.ones((1, 1, 1, 1)), jnp.zeros(1)).sum()

  gradient = jax.grad(total)(jnp.ones((1, 2, 2, 1)))
  np.testing.assert_array_equal(gradient.ravel(), [1, 0, 0, 0])


@pytest.mark.parametrize("seed", [2, 3])
def test_nan_stays_in_its_image_and_an_empty_batch_works(seed):
  (x, w, b), _ = random_block(seed)
  x = np.stack([x[0]] * 9)
  x[1, 1, 1, 0] = np.nan
  y = kernels.conv_relu_pool(x, w, b)
  assert np.isnan(y[1]).any()
  assert_close(y[::2], lax_block(x[::2], w, b))
  assert kernels.conv_relu_pool(x[:0], w, b).shape == (0, *y.shape[1:])


@pytest.mark.parametrize("padding", ["VALID", ((-1, 2), (1, 1)), ((3, 3), (1, 1))])
def test_shapes_outside_the_kernels_bounds_are_refused(padding):
  x, w = jnp.ones((1, 3, 3, 1)), jnp.ones((3, 3, 1, 1))
  with pytest.raises(ValueError, match="Cannot pool"):
    kernels.conv_relu_pool(x, w, jnp.ones(1), padding=padding)


@pytest.mark.parametrize(
  ("strides", "padding", "dilation", "channels"),
  [
    ((1, 1), "SAME", (1, 1), 3),
    ((1, 1), ((2, 0), (0, 1)), (1, 1), 1),  # As a banded matrix.
    ((2, 3), "VALID", (1, 1), 3),
    ((2, 2), "SAME", (1, 1), 19),
    ((7, 8), "SAME", (1, 1), 3),  # Its output is smaller than its kernel.
    ((2, 1), ((0, 3), (2, 1)), (2, 3), 1),
  ],
)
def test_conv_matches_lax(strides, padding, dilation, channels):
  rng, shapes = np.random.default_rng(0), ((2, 10, 9, channels), (3, 2, channels, 4))
  args = [rng.normal(0, 0.4, shape).astype("f") for shape in shapes]

  def ours(x, w):
    return kernels.conv(x, w, strides=strides, padding=padding, dilation=dilation)

  def theirs(x, w):
    return jax.lax.conv_general_dilated(x, w, strides, padding, None, dilation, NHWC)

  assert_close(derivatives(ours, args), derivatives(theirs, args))


def test_a_kernel_three_wide_over_rows_of_eights_matches_lax():
  rng, shapes = np.random.default_rng(0), ((2, 5, 16, 3), (2, 3, 3, 4))
  args = [rng.normal(0, 0.4, shape).astype("f") for shape in shapes]

  def theirs(x, w):
    return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NHWC)

  assert_close(derivatives(kernels.conv, args), derivatives(theirs, args))


@pytest.mark.parametrize(
  ("image", "kernel", "groups", "strides", "padding"),
  [
    ((3, 9, 6, 80), (3, 3, 80, 48), 1, (1, 1), ((1, 1), (0, 2))),  # Winograd's method.
    ((2, 9, 8, 40), (5, 3, 1, 40), 40, (2, 1), "SAME"),  # Depthwise.
    ((2, 19, 18, 3), (7, 7, 3, 5), 1, (2, 2), ((3, 3), (3, 3))),  # A ResNet's stem.
    (
      (2, 18, 17, 3),
      (4, 4, 3, 5),
      1,
      (4, 4),
      "VALID",
    ),  # Patches, with pixels left over.
  ],
)
def test_the_layers_of_large_models_match_lax(image, kernel, groups, strides, padding):
  rng, scale = np.random.default_rng(0), np.prod(kernel[:3]) ** -0.5
  args = [rng.normal(0, 1, image).astype("f"), rng.normal(0, scale, kernel).astype("f")]

  def ours(x, w):
    return kernels.grouped_conv(x, w, strides=strides, padding=padding, groups=groups)

  def theirs(x, w):
    return jax.lax.conv_general_dilated(
      x, w, strides, padding, None, None, NHWC, groups
    )

  assert_close(derivatives(ours, args), derivatives(theirs, args))


@pytest.mark.cpu_only
@pytest.mark.parametrize(("size", "stride"), [(1, 2), (3, 2), (7, 2), (4, 4), (16, 16)])
def test_a_plain_gradient_takes_about_the_products_of_the_forward_pass(size, stride):
  """XLA's CPU backend multiplies by the zeros of a dilated input, so they count."""
  x, w = (jnp.ones(s, jnp.float16) for s in ((1, 64, 64, 3), (size, size, 3, 8)))
  layer = functools.partial(kernels.conv, strides=(stride, stride))  # Never native.

  def products(function):
    program = jax.jit(function).lower(x, w).as_text()
    pattern = r"stablehlo.convolution.*, tensor<(\S+)xf16>\) -> tensor<(\S+)xf16>"
    ((kernel, result),) = re.findall(pattern, program)
    return math.prod(map(int, kernel.split("x")[:3] + result.split("x")))

  for argument in (0, 1):
    gradient = jax.grad(lambda *a: layer(*a).sum(), argument)
    assert products(gradient) <= 2 * products(layer)


@pytest.mark.cpu_only
def test_gradients_in_a_loop_keep_the_fast_layout():
  def loop(x, w):
    dilated = functools.partial(kernels.conv, dilation=(2, 2))  # Never native.
    gradient = jax.grad(lambda *a: jnp.sin(dilated(*a)).sum(), (0, 1))
    return jax.lax.fori_loop(0, 3, lambda _, a: gradient(*a), (x, w))

  compiled = (
    jax.jit(loop).lower(jnp.ones((4, 8, 8, 3)), jnp.ones((3, 3, 3, 5))).compile()
  )
  lines = [line for line in compiled.as_text().splitlines() if "dim_labels" in line]
  assert len(lines) >= 3
  assert all("b01f_01io->b01f" in line for line in lines)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.slow
def test_the_kernel_is_clean_under_sanitizers(tmp_path):
  tests = pathlib.Path(__file__).parent
  native = tests.parents[1] / "twinfuzz_jax/kernels/_conv/native"
  flags = "-std=c++17 -O1 -Wall -Wextra -Werror -Wno-psabi -fno-sanitize-recover=all"
  build = ["g++", *flags.split(), "-fsanitize=address,undefined", f"-I{native}"]
  subprocess.run([*build, tests / "kernels_check.cc", "-o", tmp_path / "a"], check=True)
  assert "sixteen lanes: ok" in subprocess.check_output([tmp_path / "a"], text=True)
