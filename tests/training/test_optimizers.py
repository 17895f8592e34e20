"""Any optimiser and schedule, against a plain optax loop and a closed form."""

import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from twinfuzz_jax import InputError, data, kernels, models, repair, training
from twinfuzz_jax._runtime import _resume
from twinfuzz_jax.pipeline.engine import _checkpoints

SHAPE, STEPS = (4, 4, 1), 6
FALLING = optax.piecewise_constant_schedule(0.3, {2: 0.5, 4: 0.1})


class Linear(nnx.Module):
  def __init__(self):
    self.dense = nnx.Linear(16, 3, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))

  def __call__(self, x):
    return self.dense(x.reshape(len(x), -1))


@pytest.fixture(scope="module")
def task():
  images = np.random.default_rng(0).random((12, *SHAPE), np.float32)
  return models.wrap(Linear(), SHAPE), data.from_arrays(images, np.arange(12) % 3)


def gradient(model, split, params):
  def loss(params):
    logits = model.replace(params=params)(split.images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, split.labels).mean()

  return jax.grad(loss)(params)


def assert_close(ours, expected):
  for name in expected:
    np.testing.assert_allclose(ours[name], expected[name], atol=2e-5)


@pytest.mark.parametrize(
  ("given", "reference"),
  [
    ({"optimizer": optax.rmsprop(FALLING)}, optax.rmsprop(FALLING)),
    ({"optimizer": optax.lamb, "schedule": FALLING}, optax.lamb(FALLING)),
    ({"schedule": FALLING}, optax.adam(FALLING)),
  ],
)
def test_training_matches_a_plain_optax_loop(task, given, reference):
  model, split = task
  params, state = model.params, reference.init(model.params)
  for _ in range(STEPS):
    updates, state = reference.update(gradient(model, split, params), state, params)
    params = optax.apply_updates(params, updates)
  recipe = training.Recipe(epochs=STEPS, **given)
  assert_close(training.train(model, split, recipe).params, params)


def test_sgd_has_momentum_and_decays_only_the_kernels(task):
  model, split = task
  params, speed = dict(model.params), dict.fromkeys(model.params, 0)
  for step in range(STEPS):
    for name, slope in gradient(model, split, params).items():
      decay = 0.1 * params[name] if "kernel" in name else 0
      speed[name] = 0.9 * speed[name] + slope + decay
      params[name] = params[name] - FALLING(step) * speed[name]
  sgd = training.named_optimizer("sgd", {"weight_decay": 0.1})
  recipe = training.Recipe(epochs=STEPS, optimizer=sgd, schedule=FALLING)
  assert_close(training.train(model, split, recipe).params, params)


@pytest.mark.slow
def test_hardening_takes_the_optimiser_too(task):
  model, split = task
  recipe = training.Recipe(epochs=STEPS, optimizer=optax.sgd(FALLING, momentum=0.5))
  hardened = repair.harden(model, split, split[:0], kernels.Budget(0), recipe=recipe)
  assert_close(hardened.classifier.params, training.train(model, split, recipe).params)


def test_an_optimiser_with_a_random_key_resumes_to_the_bit(task, tmp_path, monkeypatch):
  model, split = task
  noisy = functools.partial(optax.noisy_sgd, key=jax.random.key(1))
  recipe = training.Recipe(epochs=STEPS, optimizer=noisy, learning_rate=0.1)
  whole, offer, offers = (
    training.train(model, split, recipe),
    _checkpoints._Slot.offer,
    [],
  )

  def stop_at_the_third(slot, state, **keywords):
    offers.append(state.done)
    slot._owner.signalled = 15 * (len(offers) == 3)
    offer(slot, state, **keywords)

  monkeypatch.setattr(_checkpoints._Slot, "offer", stop_at_the_third)
  with (
    pytest.raises(_checkpoints.Stopped),
    _resume.kept_by(_checkpoints.Checkpointer(tmp_path)),
  ):
    training.train(model, split, recipe)
  with _resume.kept_by(_checkpoints.Checkpointer(tmp_path)):
    resumed = training.train(model, split, recipe)
  assert offers == [1, 2, 3, 4, 5, 6]
  jax.tree.map(np.testing.assert_array_equal, resumed.params, whole.params)


@pytest.mark.parametrize(
  ("given", "message"),
  [
    ({"optimizer": optax.sgd(0.1), "learning_rate": 0.1}, "in one way"),
    ({"optimizer": optax.sgd(0.1), "schedule": FALLING}, "in one way"),
    ({"schedule": FALLING, "learning_rate": 0.1}, "in one way"),
    ({"schedule": 0.1}, "from a step to its rate"),
    ({"optimizer": "sgd"}, "It gave a str"),
    ({"optimizer": lambda rate: rate}, "must be an optax transformation"),
  ],
)
def test_a_recipe_that_would_ignore_something_is_refused(task, given, message):
  with pytest.raises(InputError, match=message):
    training.train(*task, training.Recipe(epochs=1, **given))


@pytest.mark.parametrize(
  ("shape", "matrix"),
  [((40, 16), (40, 16)), ((3, 3, 4, 16), (36, 16)), ((16, 4, 3, 3), (16, 36))],
)
def test_muon_steps_along_the_singular_vectors_of_the_gradient(shape, matrix):
  generator = np.random.default_rng(0)
  slopes = {"kernel": shape, "head": (16, 3), "bias": (16,)}
  slopes = {k: generator.standard_normal(s, np.float32) for k, s in slopes.items()}
  muon = training.named_optimizer("muon", {"weight_decay": 0.5})(0.1)
  params = jax.tree.map(np.ones_like, slopes)
  steps, _ = jax.jit(muon.update)(slopes, muon.init(params), params)

  left, _, right = np.linalg.svd(slopes["kernel"].reshape(matrix), full_matrices=False)
  move = (-steps["kernel"] / 0.1 - 0.5).reshape(matrix) / (0.2 * max(matrix) ** 0.5)
  values = left.T @ move @ right.T
  np.testing.assert_allclose(values, np.diag(np.diag(values)), atol=1e-3)
  assert 0.65 < np.diag(values).min() <= np.diag(values).max() < 1.25
  # Adam's first step is the gradient's sign. Biases do not decay.
  signs = jax.tree.map(np.sign, slopes)
  assert_close(
    steps, {"head": -0.1 * (signs["head"] + 0.5), "bias": -0.1 * signs["bias"]}
  )
