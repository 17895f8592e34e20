"""Fuzzing under threats other than the ball."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from twinfuzz_jax import InputError, data, fuzzers, fuzzing, kernels, models, threats

ROTATION = threats.rotation(30)


class Haze(NamedTuple):
  """Scales the contrast and adds light. Its integer stands for a noise seed."""

  limit: float = 0.45

  def sample(self, key, origin):
    fade, light = self.limit * jax.random.uniform(key, (2,))
    return {"fade": fade, "light": light, "id": jax.random.randint(key, (), 0, 99)}

  def apply(self, origin, p):
    return origin * (1 - p["fade"]) + p["light"]

  def project(self, origin, p):
    return p | {k: jnp.clip(p[k], 0, self.limit) for k in ("fade", "light")}

  def severity(self, origin, p):
    return jnp.maximum(p["fade"], p["light"])

  def scaled(self, share):
    return type(self)(share * self.limit)


class Steps(Haze):
  differentiable = False


def toy():
  """Flat images, and a model that is wrong on those brighter than 0.5."""
  model = models.wrap(
    lambda x: 4 * jnp.stack([0.5 - x.mean((1, 2, 3)), x.mean((1, 2, 3)) - 0.5], 1),
    (2, 2, 1),
  )
  images = np.linspace(0.2, 0.4, 8, dtype="f")[:, None, None] * np.ones((2, 2), "f")
  return model, data.from_arrays(images, np.zeros(8, int))


def assert_hazy(cases, split):
  fade, light = (cases.scores[f"parameters/{name}"] for name in ("fade", "light"))
  origins = split.images[cases.origins]
  made = origins * (1 - fade[:, None, None, None]) + light[:, None, None, None]
  np.testing.assert_allclose(cases.images, made.clip(0, 1), atol=1e-6)
  np.testing.assert_array_equal(cases.scores["severity"], np.maximum(fade, light))
  np.testing.assert_allclose(
    cases.scores["distance"], abs(cases.images - origins).max((1, 2, 3)), atol=1e-6
  )
  assert min(fade.min(), light.min()) >= 0
  assert cases.scores["severity"].max() <= np.float32(0.45)


@pytest.mark.parametrize(
  "name",
  [
    "twinfuzz",
    *(pytest.param(n, marks=pytest.mark.slow) for n in ("noise", "none", "robot")),
  ],
)
def test_a_users_threat_is_searched_and_its_cases_replay(name):
  model, split = toy()
  options = fuzzing.Options(max_mutations=200, batch_size=8)
  fuzzer = getattr(fuzzers, name)()
  cases, stats = fuzzing.fuzz(fuzzer, model, split, Haze(), options, vulnerable=model)
  assert_hazy(cases, split)
  np.testing.assert_array_equal(cases.faults, cases.images.mean((1, 2, 3)) > 0.5)
  assert stats.origins_broken >= 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["twinfuzz", "noise", "none", "robot"])
def test_rotation_breaks_digits(name, twins, sample):
  options = fuzzing.Options(max_mutations=1500, num_seeds=128, batch_size=64)
  inputs = (getattr(fuzzers, name)(), twins[1], sample.train, ROTATION, options)
  cases, stats = fuzzing.fuzz(*inputs, vulnerable=twins[0])
  assert stats.origins_broken >= 5
  angles = cases.scores["parameters"]
  assert 0 < abs(angles).max() <= 30
  for image, origin, angle in zip(cases.images, cases.origins, angles, strict=True):
    clean = sample.train.take(origin)
    turned = ndimage.rotate(clean, angle, reshape=False, order=1, mode="nearest")
    np.testing.assert_allclose(image, turned, atol=1e-3)
  np.testing.assert_array_equal(twins[1](cases.images).argmax(1), cases.predictions)


@pytest.mark.slow
def test_the_contract_holds_under_rotation(twins, sample):
  inputs = (twins[1], sample.train, ROTATION)
  fuzzing.check_contract(fuzzers.twinfuzz(), *inputs, vulnerable=twins[0])


@pytest.mark.slow
def test_the_engine_projects_and_applies_and_a_run_resumes():
  def step(parent, key):
    p = parent.parameters
    light = p["light"] + jax.random.uniform(key, maxval=0.3)
    return parent.replace(parameters=p | {"light": light, "fade": jnp.nan})

  fuzzer = fuzzing.Fuzzer(
    mutator=fuzzing.Mutator(step, children=2),
    feedback=fuzzing.best_of_lineage(lambda child: child.severity),
  )
  model, split = toy()
  options = fuzzing.Options(max_mutations=64, batch_size=8)
  whole, resumed = (
    fuzzing.Campaign(fuzzer, model, split, Haze(), options) for _ in "ab"
  )
  steps = iter(whole)
  _, first = next(steps), next(steps)
  assert_hazy(first, split)
  assert not first.scores["parameters/fade"].any()
  resumed.restore(jax.tree.map(np.array, whole.state()))
  rest = [cases.arrays() for cases in steps]
  assert max(c["severity"].max(initial=0) for c in rest) == np.float32(0.45)
  np.testing.assert_equal([cases.arrays() for cases in resumed][1:], rest)


def test_one_visit_moves_parameters_and_knows_the_origins_logits():
  model, split = toy()
  origin, key = jnp.asarray(split.images[0]), jax.random.key(0)

  def objective(child):
    return child.logits[1] * child.origin_logits[0] * child.seed_state[0]

  mutator = fuzzing.ascend(objective, steps=2, step_size=0.25, jitter=0)
  start = {"fade": jnp.float32(0.3), "light": jnp.float32(0), "id": jnp.int32(7)}
  end, image = jax.jit(
    lambda: fuzzing.mutate_once(mutator, model, Haze(), origin, 0, start, key)
  )()
  assert end == pytest.approx({"fade": 0.075, "light": 0.225, "id": 7}, abs=1e-6)
  np.testing.assert_allclose(image, 0.2 * 0.925 + 0.225, 1e-6)


def pixel_mutator(change):
  mutator = fuzzing.Mutator(lambda p, key: p.replace(image=p.image + change(p)))
  return fuzzing.Fuzzer(mutator=mutator)


@pytest.mark.parametrize(
  ("fuzzer", "threat", "keywords", "message"),
  [
    (fuzzers.deephunter(), Haze(), {}, "deephunter works only .* haze"),
    (fuzzers.deepxplore(), Haze(), {}, "deepxplore works only .* haze"),
    (fuzzers.cagfuzz(), Haze(), {}, "cagfuzz works only .* haze"),
    (fuzzers.robot(bounded=False), Haze(), {}, "robot, which is not `bounded`"),
    (fuzzers.robot(), Steps(), {}, "robot follows gradients, and the threat steps"),
    (fuzzers.adapt(), Steps(), {}, "adapt follows gradients"),
    (fuzzers.none(), Steps(), {}, "bim follows gradients"),
    (fuzzers.none(), Haze(), {"starts": np.zeros((8, 2, 2, 1))}, "`starts=` .* haze"),
    (pixel_mutator(lambda p: 0.1), Haze(), {}, "returns only an image, .* haze"),
    (pixel_mutator(lambda p: p.budget.eps), Haze(), {}, "reads budget.eps, .* haze"),
  ],
)
def test_what_cannot_work_is_refused_before_any_work(fuzzer, threat, keywords, message):
  fuzzer = fuzzer.replace(prepare=lambda *_: pytest.fail("It prepared first."))
  with pytest.raises(InputError, match=message):
    fuzzing.Campaign(fuzzer, *toy(), threat, **keywords)
  fuzzing.check_threat(fuzzer, kernels.Budget(0.1))


def test_a_mutator_is_checked_without_a_model():
  with pytest.raises(InputError, match="only an image"):
    fuzzing.check_threat(pixel_mutator(lambda p: 0.1).mutator, ROTATION)
  fuzzing.check_threat(fuzzers.twinfuzz(), ROTATION)
