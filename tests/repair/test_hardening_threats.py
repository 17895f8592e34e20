"""Hardening under threats other than the ball, scored by trying a grid of changes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from twinfuzz_jax import (
  InputError,
  data,
  evaluation,
  fuzzing,
  kernels,
  models,
  repair,
  threats,
  training,
)
from twinfuzz_jax.repair import _corpus, _harden

SHAPE = (8, 8, 1)


class Brighten(NamedTuple):
  limit: float = 0.3

  def sample(self, key, origin):
    return self.limit * jax.random.uniform(key, minval=-1.0)

  def apply(self, origin, amount):
    return origin + amount

  def project(self, origin, amount):
    return jnp.clip(amount, -self.limit, self.limit)

  def severity(self, origin, amount):
    return abs(amount)

  def scaled(self, share):
    return type(self)(self.limit * share)


class Posterised(Brighten):
  differentiable = False

  def apply(self, origin, amount):
    return origin + jnp.round(amount * 10) / 10


class Field(Brighten):
  """Its parameters are tied to the pixels, and one of them is an integer."""

  def sample(self, key, origin):
    field = self.limit * jax.random.uniform(key, origin.shape, minval=-1.0)
    return {"field": field, "seed": jax.random.bits(key)}

  def apply(self, origin, change):
    return origin + change["field"]

  def project(self, origin, change):
    return change | {"field": super().project(origin, change["field"])}

  def severity(self, origin, change):
    return abs(change["field"]).max()


class Linear(nnx.Module):
  def __init__(self):
    self.dense = nnx.Linear(64, 2, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))

  def __call__(self, x):
    return self.dense(x.reshape(len(x), -1) - 0.5)


def brightness_task():
  """Brightness tells the class, and so does a faint stripe."""
  rng, labels = np.random.default_rng(0), np.arange(256) % 2
  stripe = 0.02 * (np.arange(8) % 2 * 2 - 1)[:, None]
  sign = (2 * labels - 1)[:, None, None, None]
  images = 0.5 + sign * (0.1 + stripe) + rng.normal(0, 0.02, (256, *SHAPE))
  return data.from_arrays(images.astype("f"), labels)


def worst_case(model, split, threat):
  @jax.jit
  def right(amount):
    changed = jax.vmap(threat.apply, (0, None))(split.images, amount)
    return model(changed.clip(0, 1)).argmax(1) == split.labels

  grid = np.linspace(-threat.limit, threat.limit, 13, dtype="f")
  return np.all([right(amount) for amount in grid], 0).mean()


@pytest.mark.parametrize(
  ("threat", "hardener"),
  [
    (Brighten(), None),
    pytest.param(Posterised(), None, marks=pytest.mark.slow),
    pytest.param(Brighten(), repair.pgd(steps=2), marks=pytest.mark.slow),
    pytest.param(Brighten(), repair.augment(Brighten()), marks=pytest.mark.slow),
  ],
)
def test_hardening_withstands_a_users_threat(threat, hardener):
  split, fresh = brightness_task(), models.wrap(Linear(), SHAPE)
  recipe = training.Recipe(epochs=24, batch_size=64, learning_rate=0.05)
  plain = training.train(fresh, split, recipe)
  hardened = repair.harden(fresh, split, split[:0], threat, hardener, recipe).classifier
  assert worst_case(plain, split, threat) < 0.1
  assert worst_case(hardened, split, threat) > 0.9


@pytest.mark.slow
def test_hardening_withstands_rotation(twins, sample):
  threat, (train, validation) = threats.rotation(30), sample.train.hold_out(0.05)
  recipe = training.Recipe(epochs=6, batch_size=64)
  made = repair.harden(twins[0], train, validation, threat, recipe=recipe)
  before, after = (
    worst_case(model, sample.test, threat) for model in (twins[0], made.classifier)
  )
  assert after > max(before + 0.25, 0.5)
  on_grid = worst_case(made.classifier, validation, threat)
  assert made.checks[made.chosen].white_box == pytest.approx(on_grid, abs=0.05)


def test_the_corpus_keeps_parameters_within_the_ramp():
  split, threat = brightness_task()[:16], Field(0.2)
  model = models.wrap(Linear(), SHAPE)

  def push(parent, key):
    change = parent.parameters
    return parent.replace(parameters=change | {"field": change["field"] + 1})

  hardener = repair.Hardener(fuzzing.Mutator(push), ramp=1.0)
  recipe = training.Recipe(epochs=4, learning_rate=0)
  first = _harden.initial_progress(model, split, threat, hardener)
  states, seeds = _harden.states(first, split, split[:0], threat, hardener, recipe), []
  for limit, progress in zip((0.05, 0.1, 0.15, 0.2), states, strict=True):
    np.testing.assert_allclose(progress.offsets["field"], limit, 1e-6)
    seeds.append(tuple(progress.offsets["seed"]))
  assert len(set(seeds)) == 1  # Drawn in the first epoch, and then kept.
  assert len(set(seeds[0])) == 16


@pytest.mark.slow
def test_parameters_refer_to_the_image_before_its_crop_and_flip():
  image, threat, both = brightness_task().images[0], Field(0.2), ("crop", "flip")
  rng = np.random.default_rng(0)
  model = models.wrap(Linear(), SHAPE)
  model = jax.tree.map(lambda a: rng.normal(size=a.shape).astype("f"), model)
  (kernel,) = (a for a in model.params.values() if a.ndim == 2)
  hardener = repair.corpus(threat, beta=0, steps=1, step_size=2)
  shared = _corpus.Shared(model, threat, np.False_)
  entry = {"field": np.zeros(SHAPE, "f"), "seed": np.uint32(0)}
  visit = jax.jit(_corpus.visit, static_argnums=(0, 1))
  for key in jax.random.split(jax.random.key(0), 4):
    origin, mutant, new = visit(
      hardener, both, shared, _corpus.Row(image, 0, entry, key)
    )
    view = training.augment(both, jax.random.split(key, 3)[0], image + new["field"])
    np.testing.assert_allclose(mutant, view, atol=1e-6)
    worst = origin + 0.2 * np.sign(np.diff(kernel)).reshape(SHAPE)
    np.testing.assert_allclose(mutant[origin > 0], worst[origin > 0], atol=1e-6)


def test_a_hardener_that_cannot_work_refuses_by_name():
  with pytest.raises(InputError, match=r"hardener pgd .* posterised has none"):
    repair.check_threat(repair.pgd(), Posterised())
  pixels = fuzzing.Mutator(lambda parent, key: parent.replace(image=parent.image / 2))
  split, model = brightness_task(), models.wrap(Linear(), SHAPE)
  with pytest.raises(InputError, match=r"hardener dim .* threat rotation"):
    repair.harden(
      model, split, split, threats.rotation(), repair.Hardener(pixels, name="dim")
    )


@pytest.mark.slow
def test_a_ball_and_other_threats_are_learnt_together():
  split, fresh = brightness_task(), models.wrap(Linear(), SHAPE)
  ball, brighten = kernels.Budget(0.01), Brighten()
  noise = threats.built_in("noise", SHAPE, limit=0.01)
  threat = threats.any_of({"brighten": brighten, "noise": noise, "linf": ball})
  recipe = training.Recipe(epochs=24, batch_size=64, learning_rate=0.05)
  made = repair.harden(fresh, split, split[:32], threat, recipe=recipe)
  assert worst_case(made.classifier, split, brighten) > 0.9
  assert evaluation.evaluate(made.classifier, split, ball).white_box.value > 0.9


@pytest.mark.slow
def test_built_in_threats_choose_their_length_and_a_gentle_rate():
  camera = threats.any_of(threats.camera((32, 32, 3)))
  resnet = models.create("resnet20", (32, 32, 3), 10)
  assert repair.default_epochs(kernels.Budget(0.1), resnet, 50_000) == 35
  assert repair.default_epochs(camera, resnet, 50_000) < 5
  assert repair.default_epochs(camera, resnet, 500) == 35
  imported, hardener = models.wrap(Linear(), SHAPE), repair.corpus(camera)
  long, short = (
    repair.with_defaults(training.Recipe(), hardener, imported, images, camera)
    for images in (20_000, 200)
  )
  assert short.learning_rate < long.learning_rate / 4 < 1e-3
