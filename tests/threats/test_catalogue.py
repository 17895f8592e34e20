"""Each built-in threat against an independent implementation or a closed form."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, stats
from skimage import color
from skimage import data as photographs

from twinfuzz_jax import threats
from twinfuzz_jax.threats._camera import _blur, _encoding, _light, _noise

slow = pytest.mark.slow
KEY = jax.random.key(0)
PHOTO = photographs.astronaut()
LARGE = PHOTO[40:264, 120:344] / np.float32(255)
SMALL = PHOTO[40:300:9, 100:420:9] / np.float32(255)  # 29 by 36
GREY = SMALL[..., 1:2]
SHAPES = [SMALL, pytest.param(GREY, marks=slow), pytest.param(LARGE, marks=slow)]
apply = jax.jit(lambda threat, image, change: threat.apply(image, change))


def changed(name, image, level, **others):
  threat = threats.built_in(name, image.shape, level=5)
  drawn = threat.sample(KEY, image) | {"level": jnp.float32(level)}
  others = {k: np.asarray(v, drawn[k].dtype) for k, v in others.items()}
  return np.asarray(apply(threat, image, drawn | others))


def as_picture(image):
  return Image.fromarray(np.uint8(np.round(255 * image.squeeze())))


def as_floats(picture):
  return np.atleast_3d(np.asarray(picture) / 255)


@pytest.mark.parametrize(
  "name",
  [n if n == "fog" else pytest.param(n, marks=slow) for n in threats._names.NAMES],
)
def test_it_obeys_the_protocol_and_has_the_gradient_that_it_claims(name):
  threat = threats.built_in(name, SMALL.shape)
  assert isinstance(threat, threats.Threat)
  unchanged, bounded = threats._check._try_out(threat, SMALL.shape)
  assert unchanged and bounded

  @jax.jit
  def measure(key):
    edge = threats.at_edge(threat, key, SMALL)
    inside = threat.scaled(0.8).project(SMALL, edge)
    slope = threats.gradient(
      lambda p: ((threat.apply(SMALL, p) - SMALL) ** 2).sum(), inside
    )
    return threat.severity(SMALL, edge), edge, slope

  severity, edge, slope = jax.device_get(measure(KEY))
  assert severity == pytest.approx(threats.limit_of(threat, SMALL.shape), 1e-5)
  assert any(c.isdigit() for c in threats.describe(threat, float(severity), edge))
  slopes = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(slope)])
  assert np.isfinite(slopes).all()
  assert slopes.any() == threats.is_differentiable(threat)


@slow
@pytest.mark.parametrize("name", ["blur", "low_light", "zoom", "occlusion", "fog"])
def test_gradients_match_finite_differences(name):
  threat, image = threats.built_in(name, SMALL.shape, level=5), 0.2 + 0.5 * SMALL
  change = threat.sample(KEY, image)

  @jax.jit
  def harm(level):
    return ((threat.apply(image, change | {"level": level}) - image) ** 2).sum()

  expected = float(harm(2.51) - harm(2.49)) / 0.02
  assert float(jax.grad(harm)(2.5)) == pytest.approx(expected, 0.02)


def test_noise_patterns_are_uniform_and_independent():
  a, b = (np.asarray(_noise.uniform(jnp.uint32(seed), (50_000,))) for seed in (0, 1))
  assert stats.kstest(a, "uniform").pvalue > 0.01
  assert abs(np.corrcoef([a[1:], a[:-1], b[1:]])[0, 1:]).max() < 0.015


def test_gaussian_and_impulse_noise_have_their_distributions():
  flat = np.full((64, 64, 3), 0.5, np.float32)
  noise = (changed("noise", flat, 2) - flat).ravel()
  assert stats.kstest(noise / 0.06, "norm").pvalue > 0.01
  specks = changed("impulse_noise", flat, 5)
  assert set(np.unique(specks)) == {0, 0.5, 1}
  assert [np.mean(specks == v) for v in (0, 1)] == pytest.approx([0.035] * 2, abs=0.005)


def test_shot_noise_counts_photons_as_scipy_does():
  u = np.linspace(0.0005, 0.9995, 1000, dtype="f")
  means = np.float32([0.0, 0.3, 4.9, 5.1, 40, 500])[:, None]
  counts = jax.jit(_noise._poisson)(means + 0 * u, u)
  expected = np.nan_to_num(stats.poisson.ppf(u, means.astype(float)))
  assert (counts == expected).mean(1).min() > 0.97
  flat = np.full((64, 64, 3), 0.4, np.float32)
  assert changed("shot_noise", flat, 3).var() == pytest.approx(0.4 / 100, 0.05)


@pytest.mark.parametrize("image", SHAPES)
def test_blurs_match_scipy(image):
  radius, sigma, reach, streak = (
    (6, 0.5, 15, 8) if len(image) > 64 else (0.5, 0.6, 6, 2)
  )
  disc = np.hypot(*np.mgrid[-8:9, -8:9]) <= radius
  taps = np.exp(-0.5 * (np.arange(-1, 2) / sigma) ** 2)
  kernel = ndimage.convolve(1.0 * disc, np.outer(taps, taps))
  expected = ndimage.convolve(image, kernel[..., None] / kernel.sum(), mode="mirror")
  np.testing.assert_allclose(changed("blur", image, 3), expected, atol=1e-5)

  steps, angle = np.arange(2 * reach + 1), np.radians(18)
  copies = [
    ndimage.shift(image, (-dy, -dx, 0), order=0, mode="nearest")
    for dy, dx in np.round(np.outer(steps, [np.sin(angle), np.cos(angle)]))
  ]
  expected = np.average(copies, 0, np.exp(-0.5 * (steps / streak) ** 2))
  np.testing.assert_allclose(
    changed("motion_blur", image, 3, tilt=0.4), expected, atol=1e-4
  )


def test_each_level_of_blur_spreads_a_point_further_at_any_size():
  for side in range(64, 260):
    discs = _blur._discs((side, side, 1))
    reach = len(discs[0]) // 2
    squares = (np.mgrid[-reach : reach + 1, -reach : reach + 1] ** 2).sum(0)
    variances = (discs * squares).sum((1, 2))
    assert np.diff(np.sqrt(variances)).min() > 0.05
    if side > 64:  # Half its radius squared, but for the steps of its edge.
      radii = np.array([3, 4, 6, 8, 10]) * side / 224
      np.testing.assert_allclose(np.sqrt(2 * variances[1:]), radii, rtol=0.2)


@pytest.mark.parametrize("side", [80, 112, 224, 448, 1024])
def test_discs_that_differ_are_not_blended(side):
  discs = _blur._discs((side, side, 1))
  reach = len(discs[0]) // 2
  distance = np.hypot(*np.mgrid[-reach : reach + 1, -reach : reach + 1])
  areas = [(distance <= r * (side / 224)).sum() for r in (3, 4, 6, 8, 10)]
  np.testing.assert_allclose(discs[1:, reach, reach] * areas, 1, rtol=0.01)


def test_each_level_of_pixelation_keeps_fewer_pixels_at_any_size():
  for side in range(6, 100):
    scales = _encoding._scales((side, side, 1))
    assert np.diff((side * scales + 1e-4).astype(int)).max() < 0
    if 14 <= side <= 64:
      assert scales.tolist() == [1, 0.95, 0.9, 0.85, 0.75, 0.65]


@pytest.mark.parametrize(
  ("name", "side"),
  [
    ("blur", 65),
    ("pixelate", 8),
    *(pytest.param(name, 75, marks=slow) for name in threats._camera.KINDS),
  ],
)
def test_no_level_gives_the_image_of_the_next(name, side):
  image = LARGE[:side, :side]
  levels = np.stack([changed(name, image, level) for level in range(6)])
  assert abs(np.diff(levels, axis=0)).max((1, 2, 3)).min() > 2 / 255


def test_brightness_and_contrast():
  hsv = color.rgb2hsv(SMALL)
  hsv[..., 2] = np.minimum(hsv[..., 2] + 0.15, 1)
  np.testing.assert_allclose(
    changed("brightness", SMALL, 3), color.hsv2rgb(hsv), atol=1e-5
  )
  mean = SMALL.mean((0, 1))
  expected = mean + 0.45 * (SMALL - mean)
  np.testing.assert_allclose(changed("contrast", SMALL, 2.5), expected, atol=1e-5)


def test_fog_is_a_diamond_square_cloud():
  side, decay, seed = 8, 2.5, jnp.uint32(3)
  bumps = iter(2 * np.asarray(_noise.uniform(seed, (side * side,)))[1:] - 1)
  heights, step, size = np.zeros((side, side)), side, 1.0
  while half := step // 2:
    corners = [(a, b) for a in (-half, half) for b in (-half, half)]
    cross = [(-half, 0), (half, 0), (0, -half), (0, half)]
    for top, left, near in ((half, half, corners), (0, half, cross), (half, 0, cross)):
      for y in range(top, side, step):
        for x in range(left, side, step):
          around = [heights[(y + a) % side, (x + b) % side] for a, b in near]
          heights[y, x] = np.mean(around) + size * next(bumps)
    step, size = half, size / decay**2
  cloud = (heights - heights.min()) / np.ptp(heights)
  np.testing.assert_allclose(_light.cloud(seed, side, decay), cloud, atol=1e-5)
  image = SMALL[:8, :6]
  expected = (image + 0.75 * cloud[:, :6, None]) * image.max() / (image.max() + 0.75)
  np.testing.assert_allclose(changed("fog", image, 3, seed=3), expected, atol=1e-5)


def test_low_light_takes_three_stops_of_linear_light():
  flat = np.full((64, 64, 3), 0.8, np.float32)

  def electrons(image):  # Of a grey image, one channel at a time.
    return 1000 * color.rgb2xyz(np.repeat(image[..., :1], 3, -1))[..., 1]

  mean, dark = electrons(flat).mean() / 8, electrons(changed("low_light", flat, 5))
  assert dark.mean() == pytest.approx(mean, 0.01)
  assert dark.std() == pytest.approx(7 / 8 * np.sqrt(mean + 4), 0.05)


def test_colour_moves_red_against_blue_and_scales_saturation():
  flat = np.full((2, 2, 3), 0.5, np.float32)
  warm, cool = (changed("colour", flat, 5, seed=s, saturation=0)[0, 0] for s in (0, 1))
  assert (warm[0] / warm[2], cool[2] / cool[0]) == pytest.approx((1.3, 1.3))
  pale = changed("colour", flat, 5, seed=0, saturation=-1)[0, 0]
  assert np.ptp(pale) == pytest.approx(0.7 * np.ptp(warm), 1e-4)


@pytest.mark.parametrize("image", SHAPES)
def test_pixelation_and_jpeg_track_pillow(image):
  picture, is_large = as_picture(image), len(image) > 64
  scales = (0.6, 0.4, 0.25) if is_large else (0.95, 0.85, 0.65)
  qualities = (25, 15, 7) if is_large else (80, 58, 40)
  for level, scale, quality in zip((1, 3, 5), scales, qualities, strict=True):
    small = picture.resize([int(side * scale) for side in picture.size], Image.BOX)
    expected = as_floats(small.resize(picture.size, Image.BOX))
    assert np.mean(abs(changed("pixelate", image, level) - expected) < 1.5 / 255) > 0.96

    picture.save(file := io.BytesIO(), "JPEG", quality=quality)
    expected = as_floats(Image.open(file))
    error = abs(changed("jpeg", image, level) - expected).mean()
    assert error < 0.15 * abs(expected - image).mean()


@pytest.mark.parametrize("image", SHAPES[:2])
def test_geometry_matches_scipy(image):
  pixels = 3 / 28 * 29
  expected = ndimage.shift(image, (pixels, 0, 0), order=1, mode="nearest")
  np.testing.assert_allclose(
    changed("shift", image, 5, direction=0.5), expected, atol=1e-5
  )

  centre = (np.array(image.shape) - 1) / 2
  for seed, size in ((0, 1.3), (1, 0.7)):
    matrix = np.array([1 / size, 1 / size, 1])
    expected = ndimage.affine_transform(
      image, np.diag(matrix), centre - matrix * centre, order=1, mode="nearest"
    )
    np.testing.assert_allclose(
      changed("zoom", image, 5, seed=seed), expected, atol=1e-5
    )

  cos, sin = np.cos(np.radians(20)), np.sin(np.radians(20))
  matrix = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
  offset = centre - matrix @ centre + [pixels, -1.5 / 28 * 36, 0]
  expected = ndimage.affine_transform(
    image, matrix, offset, order=1, mode="grid-constant"
  )
  found = apply(
    threats.built_in("spatial", image.shape), image, np.float32([20, 30, -15])
  )
  np.testing.assert_allclose(found, expected, atol=1e-5)


def test_an_occlusion_is_a_grey_square_over_a_tenth_of_the_area():
  covered = 2 * changed("occlusion", np.zeros((40, 40, 1), "f"), 5, x=1, y=-1)[..., 0]
  assert covered.mean() == pytest.approx(0.1)
  assert covered[:12, -12:].min() == pytest.approx(1)
  assert not covered[13:].any() and not covered[:, :-13].any()


@slow
def test_any_of_applies_and_differentiates_the_chosen_threat():
  names = ("contrast", "rotation", "pixelate")
  members = {name: threats.built_in(name, GREY.shape) for name in names}
  union = threats.any_of(members)
  changes = jax.vmap(union.sample, (0, None))(jax.random.split(KEY, 12), GREY)
  assert set(changes["kind"].tolist()) == {0, 1, 2}

  def harm(threat, change):
    return threats.gradient_and_aux(
      lambda p: (threat.apply(GREY, p).var(), threat.apply(GREY, p)), change
    )

  images = jax.jit(jax.vmap(union.apply, (None, 0)))(GREY, changes)
  slopes, _ = jax.jit(jax.vmap(harm, (None, 0)))(union, changes)
  for kind, name in enumerate(names):
    rows = np.asarray(changes["kind"] == kind)
    own, expected = jax.jit(jax.vmap(harm, (None, 0)))(members[name], changes[name])
    np.testing.assert_allclose(images[rows], expected[rows], atol=1e-6)
    for a, b in zip(*map(jax.tree.leaves, (slopes[name], own)), strict=True):
      np.testing.assert_allclose(a, np.where(rows, b, 0), 1e-3, 1e-7)
