"""The protocol, rotation against SciPy, and the refusals of a broken threat."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage
from user_threats import SHAPE, Darken, Dusk, Opaque

from twinfuzz_jax import InputError, kernels, threats

KEY = jax.random.key(0)
ORIGIN = np.random.default_rng(0).uniform(0.3, 0.7, SHAPE).astype(np.float32)


@pytest.mark.parametrize(
  ("threat", "limit"),
  [
    (kernels.Budget(0.1), 0.1),
    (kernels.Budget(0.2, "l2"), 0.2),
    (threats.rotation(15), 15),
    (Darken(np.float32(0.5)), 0.5),
    (Dusk(), 0.5),
  ],
  ids=["linf", "l2", "rotation", "darken", "dusk"],
)
def test_a_threat_obeys_the_protocol(threat, limit):
  assert isinstance(threat, threats.Threat)
  threats.check(threat, SHAPE)
  assert threats.limit_of(threat, SHAPE) == limit

  @jax.jit
  @jax.vmap
  def measure(key):
    drawn, edge = threat.sample(key, ORIGIN), threats.at_edge(threat, key, ORIGIN)
    changes = (drawn, edge, threat.scaled(0.5).project(ORIGIN, edge))
    unchanged = threat.apply(ORIGIN, threat.scaled(0.0).sample(key, ORIGIN))
    severities = [threat.severity(ORIGIN, change) for change in changes]
    return severities, drawn, threat.project(ORIGIN, drawn), unchanged

  (inside, edge, half), drawn, projected, unchanged = measure(jax.random.split(KEY, 16))
  assert len(set(inside.tolist())) > 8
  assert 0 < min(inside.tolist()) < max(inside.tolist()) <= limit * 1.0001
  np.testing.assert_allclose(edge, limit, 1e-4)
  np.testing.assert_allclose(half, limit / 2, 1e-4)
  np.testing.assert_allclose(unchanged, [ORIGIN] * 16, atol=1e-6)
  jax.tree.map(np.testing.assert_array_almost_equal, projected, drawn)


@pytest.mark.parametrize("shape", [(9, 9, 1), (8, 13, 3)])
def test_rotation_matches_scipy(shape):
  image = np.random.default_rng(1).random(shape, np.float32)
  turn = jax.jit(threats.rotation().apply)
  for angle in (-30.0, 0.0, 7.5, 90.0):
    expected = ndimage.rotate(image, angle, (1, 0), False, order=1, mode="nearest")
    np.testing.assert_allclose(turn(image, angle), expected, atol=1e-5)
  if shape[0] == shape[1]:  # Anticlockwise, as NumPy turns.
    np.testing.assert_allclose(turn(image, 90.0), np.rot90(image), atol=1e-5)


def test_rotations_gradient_matches_finite_differences():
  image, weights = np.random.default_rng(2).random((2, 8, 13, 3), np.float32)

  def exact(angle):
    turned = ndimage.rotate(image, angle, (1, 0), False, float, 1, "nearest")
    return (weights * turned).sum()

  slope = jax.jit(
    jax.grad(lambda a: (weights * threats.rotation().apply(image, a)).sum())
  )
  for angle in (-11.0, 23.0):
    expected = (exact(angle + 1e-4) - exact(angle - 1e-4)) / 2e-4
    assert slope(angle) == pytest.approx(expected, 1e-3)


def test_a_step_is_a_share_of_each_limit_and_keeps_integers():
  start = (jnp.float32(0.1), jnp.float32(0.008), jnp.uint32(2**32 - 1))
  slope = threats.gradient(lambda p: 1e-3 * p[0] - 50 * p[1], start)
  share, sigma, seed = threats.step_up(Dusk(), ORIGIN, start, slope, 0.5)
  np.testing.assert_allclose([share, sigma], [0.35, 0.003], 1e-5)
  assert (int(seed), seed.dtype) == (2**32 - 1, np.uint32)


def test_a_wild_proposal_is_held_to_the_limit():
  before = (jnp.float32(0.1), jnp.float32(0), jnp.uint32(1))
  inside, image = threats.enforce(Dusk(), ORIGIN, (9, jnp.nan, 7), before)
  assert [p.dtype for p in inside] == [p.dtype for p in before]
  assert [p.item() for p in inside] == [0.5, 0, 7]
  np.testing.assert_allclose(image, ORIGIN / 2)


def variant(**members):
  return type("Variant", (Darken,), members)()


def test_levels_are_a_threats_own_or_fifths_of_its_limit():
  def limits(threat):
    return [level.limit for level in threats.at_levels(threat)]

  assert limits(threats.rotation(1)) == [0, 6, 12, 18, 24, 30]
  assert limits(Darken(1.0)) == [0, 0.2, 0.4, 0.6, 0.8, 1]
  own = (0, 0.01, 0.02, 0.04, 0.08, 0.16)
  assert limits(variant(levels=own)) == list(own)
  with pytest.raises(InputError, match="six values"):
    limits(variant(levels=own[1:]))


def test_a_name_gives_a_threat_at_its_limit_or_level():
  assert threats.named("rotation", SHAPE, 3, 15).limit == 15
  assert threats.named("rotation", SHAPE, 2, None).limit == 12
  assert threats.named("spatial", SHAPE, None, None).limit == 30
  assert threats.named("jpeg", SHAPE, None, 65).limit == 2
  assert threats.named("shot_noise", SHAPE, None, 1000).limit == pytest.approx(0.5)
  assert threats.named("user_threats:Darken", SHAPE, 3, None) == Darken(0.5)
  assert threats.named("user_threats:Darken", SHAPE, 3, 0.2) == Darken(0.2)
  refusals = [("rotation", -1, "0 to 180"), ("jpeg", 10, "40 to 100")]
  refusals += [("rotate", None, "Did you mean rotation"), ("colour", None, "three")]
  for name, limit, reason in refusals:
    with pytest.raises(InputError, match=reason):
      threats.named(name, SHAPE, 3, limit)


class NoPytree:
  sample = apply = project = severity = scaled = None


REFUSED = {
  "lacks sample, apply": 0.1,
  "pytree of numbers": NoPytree(),
  "keep the shape": variant(apply=lambda self, origin, share: origin[1:]),
  "one number": variant(severity=lambda self, origin, share: origin),
  "scaled by 0": variant(scaled=lambda self, share: self),
  "must agree": variant(project=lambda self, origin, share: (share, share)),
  "bound every float": variant(project=lambda self, _, p: jnp.minimum(p, self.limit)),
  "random key": variant(sample=lambda self, key, origin: key),
  "cannot be compiled": variant(project=lambda self, _, p: min(p, self.limit)),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_broken_threat_is_refused_with_the_reason(reason):
  with pytest.raises(InputError, match=reason):
    threats.check(REFUSED[reason], SHAPE)


def test_a_method_refuses_a_threat_by_name():
  threats.check(Opaque(), SHAPE)
  with pytest.raises(InputError, match=r"Mine follows gradients.* opaque has none"):
    threats.require_gradients(Opaque(), "Mine")
  with pytest.raises(InputError, match=r"Mine works only .* threat rotation"):
    threats.require_ball(threats.rotation(), "Mine")
