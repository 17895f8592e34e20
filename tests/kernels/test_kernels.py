"""LIB, FOL, SSIM and the ball, against NumPy, closed forms and scikit-image."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage, special
from skimage import metrics

from twinfuzz_jax import InputError, kernels, models
from twinfuzz_jax._runtime import _chunks

RNG = np.random.default_rng(0)


def images(*shape, seed=0):
  return np.random.default_rng(seed).random(shape, np.float32)


def test_lib_matches_numpy_for_a_batch_and_one_example():
  logits, labels = RNG.normal(0, 4, (6, 5)).astype("f"), np.arange(6) % 5
  p = special.softmax(logits.astype(float), 1)
  expected = 3 * special.entr(p).sum(1) - np.log(p[range(6), labels])
  np.testing.assert_allclose(kernels.lib(logits, labels, beta=3.0), expected, 1e-5)
  np.testing.assert_allclose(kernels.lib(logits[2], 2, beta=3.0), expected[2], 1e-5)


def test_cross_entropy_keeps_its_gradient_when_the_model_is_sure():
  gradient = jax.grad(kernels.cross_entropy)(jnp.array([30.0, 0.0]), 0)
  np.testing.assert_allclose(gradient, np.exp(-30) * np.array([-1, 1]), 1e-5)
  odds = jax.grad(kernels.log_odds)(jnp.array([500.0, 0.0]), 0)
  np.testing.assert_array_equal(odds, [-1, 1])


def test_fol_of_a_linear_model_has_a_closed_form():
  w, x, labels = (
    RNG.normal(size=(12, 3)).astype("f"),
    images(4, 2, 2, 3),
    np.arange(4) % 3,
  )
  origins = images(4, 2, 2, 3, seed=1)
  g = (special.softmax(x.reshape(4, -1) @ w, 1) - np.eye(3)[labels]) @ w.T

  def model(x):
    return x.reshape(*x.shape[:-3], -1) @ w

  l2 = np.linalg.norm(g, axis=1)
  np.testing.assert_allclose(kernels.fol(model, x, labels), l2, 1e-5)
  np.testing.assert_allclose(kernels.fol(model, x[1], labels[1]), l2[1], 1e-5)
  linf = 0.3 * abs(g).sum(1) - ((x - origins).reshape(4, -1) * g).sum(1)
  ours = kernels.fol(model, x, labels, norm="linf", eps=0.3, origins=origins)
  np.testing.assert_allclose(ours, linf, 1e-4)


def test_the_second_order_gradient_matches_finite_differences():
  model, x = models.create("lenet5", (12, 12, 1), 4), images(3, 12, 12, 1)

  def objective(x):
    return kernels.fol(model, x, np.arange(3)).sum()

  fused = jax.jit(jax.grad(objective))(x)
  with jax.enable_x64():
    exact = jax.jit(objective)
    for seed in range(3):
      step = 1e-7 * np.random.default_rng(seed).normal(size=x.shape)
      slope = (exact(x + step) - exact(x - step)) / 2
      np.testing.assert_allclose((np.asarray(fused) * step).sum(), slope, 1e-3)


def test_fol_has_a_finite_gradient_where_it_underflows():
  def model(x):
    return jnp.stack([200 + x.sum(), -x.sum()])

  value, gradient = jax.value_and_grad(lambda x: kernels.fol(model, x, 0))(
    images(2, 2, 1)
  )
  assert value == 0
  np.testing.assert_array_equal(gradient, 0)


@pytest.mark.parametrize("shape", [(28, 28, 1), (13, 20, 3)])
def test_ssim_matches_scikit_image(shape):
  a = images(3, *shape)
  b = np.clip(a + RNG.normal(0, 0.2, a.shape), 0, 1).astype("f")
  settings = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}
  expected = [
    metrics.structural_similarity(x, y, data_range=1, channel_axis=-1, **settings)
    for x, y in zip(a, b, strict=True)
  ]
  np.testing.assert_allclose(kernels.ssim(a, b), expected, atol=2e-5)
  np.testing.assert_allclose(kernels.ssim(a[1], b[1]), expected[1], atol=2e-5)


def test_ssim_exponents_match_the_definition():
  a, b = images(16, 16, 1).astype(float), images(16, 16, 1, seed=1).astype(float) / 2

  def blur(x):
    return ndimage.gaussian_filter(x[..., 0], 1.5, radius=5)[5:-5, 5:-5]

  ma, mb = blur(a), blur(b)
  sa, sb = np.sqrt(blur(a * a) - ma**2), np.sqrt(blur(b * b) - mb**2)
  luminance = (2 * ma * mb + 1e-4) / (ma**2 + mb**2 + 1e-4)
  contrast = (2 * sa * sb + 9e-4) / (sa**2 + sb**2 + 9e-4)
  structure = (blur(a * b) - ma * mb + 4.5e-4) / (sa * sb + 4.5e-4)
  expected = luminance**2 * contrast**0.5 * np.sign(structure) * abs(structure) ** 1.5
  ours = kernels.ssim(a.astype("f"), b.astype("f"), exponents=(2, 0.5, 1.5))
  np.testing.assert_allclose(ours, expected.mean(), atol=1e-5)


def test_ssim_shrinks_its_window_for_small_images():
  a = images(2, 4, 7, 1)
  np.testing.assert_allclose(kernels.ssim(a, a), 1, atol=1e-5)
  assert (kernels.ssim(a, 1 - a) < 0).all()


@pytest.mark.parametrize(("norm", "order"), [("linf", np.inf), ("l2", 2)])
@pytest.mark.parametrize("eps", [0.0, 0.05, 0.7])
def test_mutation_stays_in_the_ball_and_the_range(norm, order, eps):
  origins, budget = images(8, 5, 5, 2), kernels.Budget(eps, norm)
  directions = RNG.normal(size=origins.shape).astype("f")
  directions[0, 0], directions[1] = np.nan, np.inf
  moved = kernels.mutate(origins, directions, np.arange(8.0), origins, budget)
  distances = np.linalg.norm((moved - origins).reshape(8, -1), order, axis=1)
  np.testing.assert_allclose(kernels.distance(moved, origins, norm), distances, 1e-5)
  assert distances.max() <= eps + 1e-6
  assert distances[2:].min() >= 0.5 * eps
  assert 0 <= moved.min() <= moved.max() <= 1
  np.testing.assert_allclose(kernels.project(moved, origins, budget), moved, atol=1e-6)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_steepest_has_unit_length_at_any_scale(scale):
  g = np.array([3, -4, 0], "f").reshape(1, 3, 1) * np.float32(scale)
  np.testing.assert_allclose(kernels.steepest(g, "l2").ravel(), [0.6, -0.8, 0], 1e-6)
  np.testing.assert_array_equal(kernels.steepest(g, "linf").ravel(), [1, -1, 0])
  np.testing.assert_array_equal(kernels.steepest(0 * g, "l2"), 0)


@pytest.mark.parametrize("budget", [(0.1, "linf"), (8 / 255, "linf"), (0.2, "l2")])
def test_rounding_to_bytes_stays_in_the_budget(budget):
  budget = kernels.Budget(*budget)
  origins = RNG.integers(0, 256, (20, 6, 6, 3)).astype("f") / 255
  moved = kernels.project(images(20, 6, 6, 3), origins, budget)
  rounded = kernels.to_bytes(moved, origins, budget) / np.float32(255)
  assert kernels.distance(rounded, origins, budget.norm).max() <= budget.eps + 1e-5
  assert abs(rounded - moved).max() < 1 / 255
  if budget.eps == 8 / 255:
    np.testing.assert_allclose(kernels.distance(rounded, origins), 8 / 255, 1e-4)


def test_kernels_check_their_arguments():
  a = images(2, 12, 12, 1)
  with pytest.raises(AssertionError):
    kernels.ssim(a, a[:1])
  with pytest.raises(AssertionError):
    kernels.ssim((a * 255).astype(np.uint8), a)
  with pytest.raises(AssertionError):
    kernels.lib(np.zeros((3, 4), "f"), np.zeros((3, 1), int))
  with pytest.raises(InputError, match="linf, l2"):
    kernels.Budget(0.1, "l1")


@pytest.mark.parametrize(("count", "chunk_size"), [(0, 2), (1, 4), (37, 3)])
def test_chunks_cover_every_row_and_never_exceed_their_size(count, chunk_size):
  sizes = []

  @jax.custom_batching.custom_vmap
  def double(x):
    return 2 * x

  @double.def_vmap
  def _(size, _, x):
    sizes.append(size)
    return 2 * x, True

  x = np.arange(count, dtype="f")
  ours = _chunks.map_blocks(
    lambda shift, row: double(row) + shift, 1.0, x.__getitem__, count, chunk_size, ""
  )
  np.testing.assert_array_equal(ours, 2 * x + 1)
  assert max(sizes) == chunk_size


def test_the_linf_distance_passes_on_nan_and_has_its_closed_form_gradient():
  images = np.random.default_rng(0).normal(size=(3, 5, 4, 2)).astype("f")
  origins, peaks = np.zeros_like(images), np.abs(images).max((1, 2, 3), keepdims=True)
  gradient = jax.grad(lambda x: kernels.distance(x, origins).sum())(images)
  np.testing.assert_array_equal(gradient, np.sign(images) * (np.abs(images) == peaks))
  images[1, 2, 0, 1], peaks[1] = np.nan, np.nan
  np.testing.assert_array_equal(kernels.distance(images, origins), peaks.ravel())
