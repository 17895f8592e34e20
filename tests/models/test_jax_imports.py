"""Flax modules, plain functions, and the rewriting of their jaxprs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx, serialization
from jax import lax

from twinfuzz_jax import _errors, models
from twinfuzz_jax._runtime import _chunks
from twinfuzz_jax.models._jaxpr import _rewrite

SHAPE = (6, 6, 2)
RNG = np.random.default_rng(0)
IMAGES = RNG.random((4, *SHAPE), np.float32)
KERNEL = RNG.normal(size=(3, 3, 2, 2)).astype(np.float32)
MATRIX = RNG.normal(size=(72, 3)).astype(np.float32)
NHWC = ("NHWC", "HWIO", "NHWC")


def assert_close(ours, theirs):
  for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
    assert np.abs(b).max() > 0
    np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max())


def conv(x, kernel=KERNEL, **keywords):
  return lax.conv_general_dilated(
    x, kernel, (1, 1), "SAME", dimension_numbers=NHWC, **keywords
  )


def channels_first(x):
  y = lax.conv(x.transpose(0, 3, 1, 2), KERNEL.T, (2, 1), "VALID")
  return lax.reduce_window(y, -jnp.inf, lax.max, (1, 1, 2, 3), (1, 1, 1, 2), "SAME")


@jax.custom_jvp
def own_rule(x):
  return conv(x)


own_rule.defjvp(lambda xs, ts: (own_rule(*xs), 3 * conv(*ts)))

FUNCTIONS = {
  "channels_first": channels_first,
  "grouped": lambda x: conv(x, KERNEL[:, :, :1], feature_group_count=2),
  "dilated": lambda x: conv(x, rhs_dilation=(2, 1), precision="highest"),
  "tied_maxima": lambda x: linen.max_pool(x - lax.stop_gradient(x) + 1, (2, 2), (2, 2)),
  "average": lambda x: linen.avg_pool(x, (3, 2), (2, 1), "SAME"),
  "jit": jax.jit(lambda x: jax.jit(conv)(x)),
  "custom_jvp": own_rule,
  "checkpoint": jax.checkpoint(conv),
  "scan": lambda x: lax.scan(lambda y, _: (conv(y) / 9, None), x, length=2)[0],
  "cond": lambda x: lax.cond(x.sum() > 0, conv, lambda y: y, x),
}


def orders(function):
  def gradient(x):
    return jax.grad(lambda y: jnp.sin(function(y)).sum())(x)

  return lambda x: (
    function(x),
    gradient(x),
    jax.grad(lambda y: (gradient(y) ** 2).sum())(x),
  )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_rewriting_keeps_values_and_derivatives(name):
  fast = orders(_rewrite.rewritten(FUNCTIONS[name], _rewrite.FAST))
  assert_close(jax.jit(fast)(IMAGES), jax.jit(orders(FUNCTIONS[name]))(IMAGES))
  used = set(_rewrite.primitives(jax.make_jaxpr(fast)(IMAGES).jaxpr))
  assert not used & {*_rewrite.FAST, "select_and_scatter_add"}


def halve(x):
  return linen.max_pool(x, (2, 2), (2, 2))


@pytest.mark.parametrize(
  ("function", "fused"),
  [
    (lambda x: halve(jax.nn.relu(conv(x) + np.float32([0.5, -1]))), True),
    (lambda x: jax.nn.relu(halve(conv(x))), True),
    (lambda x: halve(jax.nn.relu(conv(x) + x)), False),
    (lambda x: halve(jax.nn.relu6(conv(x))), False),
    (lambda x: halve(jax.nn.relu(conv(x, rhs_dilation=(2, 1)))), False),
  ],
)
def test_a_lenets_block_gets_the_fused_kernel(function, fused):
  fast = _rewrite.rewritten(function, _rewrite.FAST)
  assert_close(jax.jit(orders(fast))(IMAGES), jax.jit(orders(function))(IMAGES))
  assert ("conv_relu_pool" in str(jax.make_jaxpr(fast)(IMAGES))) == fused


def test_transposed_convolution_is_left_alone():
  def function(x):
    return lax.conv_transpose(x, KERNEL, (2, 2), "SAME")

  assert_close(_rewrite.rewritten(function, _rewrite.FAST)(IMAGES), function(IMAGES))


class Nnx(nnx.Module):
  def __init__(self, rngs):
    self.conv = nnx.Conv(2, 4, (3, 3), rngs=rngs)
    self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
    self.dropout = nnx.Dropout(0.5, rngs=rngs)
    self.head = nnx.Linear(36, 3, rngs=rngs)

  def __call__(self, x):
    x = nnx.max_pool(nnx.relu(self.norm(self.conv(x))), (2, 2), (2, 2))
    return self.head(self.dropout(x.reshape(len(x), -1)))


class Linen(linen.Module):
  @linen.compact
  def __call__(self, x, train):
    x = linen.Conv(4, (3, 3))(x)
    x = linen.BatchNorm(not train, momentum=0.5)(x)
    x = linen.max_pool(linen.relu(x), (2, 2), (2, 2)).reshape(len(x), -1)
    return linen.Dense(3)(linen.Dropout(0.5, deterministic=not train)(x))


def nnx_model():
  return Nnx(nnx.Rngs(jax.random.key(0, impl="rbg")))


def linen_model():
  return Linen(), Linen().init(jax.random.key(0, impl="rbg"), IMAGES, False)


def run_nnx(saved=None):
  module = nnx_model()
  if saved:
    target = nnx.to_pure_dict(nnx.state(module, nnx.Not(nnx.RngState)))
    nnx.update(module, serialization.from_bytes(target, saved))
  module.eval()
  return module(IMAGES)


def run_linen(saved=None):
  module, variables = linen_model()
  if saved:
    variables = serialization.from_bytes(variables, saved)
  return module.apply(variables, IMAGES, False)


@pytest.mark.parametrize(
  ("factory", "own"), [("nnx_model", run_nnx), ("linen_model", run_linen)]
)
def test_flax_model_trains_and_returns(factory, own, tmp_path, caplog):
  name = f"{__name__}:{factory}"
  classifier = models.load(name, input_shape=SHAPE)
  assert not caplog.records
  assert_close(classifier(IMAGES), own())
  conv_row, pool, head = classifier.layers
  assert (conv_row.kind, pool.shape, head.kind) == ("conv", (3, 3, 4), "dense")
  assert [classifier.params[k].shape for k in head.weights] == [(36, 3), (3,)]

  @jax.jit
  def step(key):
    def loss(params):
      out = classifier.replace(params=params).apply(IMAGES, key=key)
      return (out.logits**2).mean(), out

    return jax.grad(loss, has_aux=True)(classifier.params)

  (gradient, out), (_, other) = step(jax.random.key(0)), step(jax.random.key(1))
  assert np.abs(out.logits - other.logits).max() > 0.1
  mean = next(value for key, value in out.state.items() if key.endswith("mean"))
  kernel = classifier.params[conv_row.weights[0]]
  assert_close(mean, 0.5 * conv(IMAGES, kernel).mean((0, 1, 2)))

  params = jax.tree.map(np.subtract, classifier.params, gradient)
  tuned = classifier.replace(params=params, state=out.state)
  models.save(tuned, tmp_path)
  assert_close(tuned(IMAGES), own((tmp_path / "model.msgpack").read_bytes()))
  again = models.load(tmp_path, definition=name)
  assert again.network == classifier.network
  np.testing.assert_array_equal(again(IMAGES), tuned(IMAGES))


def linear(x):
  return x.reshape(len(x), -1) @ MATRIX


def test_function_runs_per_image_in_chunks_with_its_activations():
  classifier = models.wrap(lambda x: linear(jax.nn.relu(conv(x) + 1)), SHAPE)
  assert classifier.params == {} and classifier.multiply_adds > 0

  def one(model, image):
    out = model.apply(image[None])
    return out.activations["conv0"][0], jax.grad(lambda x: model(x)[0])(image)

  rows = jax.jit(lambda c, x: _chunks.map_rows(one, c, x, jnp.ones(4, bool), 1))
  gradient = jax.grad(lambda x: linear(jax.nn.relu(conv(x) + 1))[:, 0].sum())
  assert_close(
    rows(classifier, IMAGES), (np.maximum(conv(IMAGES) + 1, 0), gradient(IMAGES))
  )


def test_final_softmax_is_undone_exactly():
  classifier = models.wrap(jax.jit(lambda x: jax.nn.softmax(100 * linear(x))), SHAPE)
  assert_close(classifier(IMAGES), 100 * linear(IMAGES))


def test_softmax_over_the_batch_is_not_undone():
  def function(x):
    return jax.nn.softmax(linear(x), axis=0)

  assert_close(models.wrap(function, SHAPE)(IMAGES[:3]), function(IMAGES[:3]))


@pytest.mark.parametrize(
  ("model", "message"),
  [
    (lambda x: (jax.nn.softmax(linear(x)) + 1 / 3) / 2, "returns probabilities"),
    (lambda x: linear(x).argmax(-1), r"returns int32\[2\]"),
    (lambda x: linear(x).T, r"returns float32\[3,2\]"),
    (lambda x: linear(x) * jnp.nan, "NaN"),
    (lambda x: lax.conv(x, KERNEL.T, (1, 1), "SAME").mean((2, 3)), "channels first"),
    (lambda x: linear(x[:, 1:]), r"fails on .* \(6, 6, 2\)"),
    (lambda x: np.asarray(x), "jax.jit can trace"),
    (Linen(), r"\(module, variables\)"),
    ((Linen(), {"Dense_0": {}}), 'no "params"'),
    (Nnx, "It must give"),
    ({"weights": 1}, "gives a dict"),
  ],
)
def test_unusable_models_are_explained(model, message):
  with pytest.raises(_errors.InputError, match=message):
    models.wrap(model, SHAPE)


@pytest.mark.parametrize(
  "model",
  [
    lambda x: linear(x) + RNG.normal(size=3),
    lambda x, calls=itertools.count(): linear(x) * (1.0 + next(calls)),  # noqa: B008
    lambda x: linear(x) + jax.random.normal(jax.random.key(0, impl="rbg"), (3,)),
    lambda x: linear(x - x.mean(0)),
  ],
)
def test_calls_that_disagree_get_a_warning(model, caplog):
  models.wrap(model, SHAPE)
  assert "disagree" in caplog.text


def test_functions_are_equal_only_if_they_compute_alike():
  def network(scale, activation):
    return models.wrap(lambda x: activation(linear(x) * scale), SHAPE).network

  one = network(np.ones(3), jnp.tanh)
  assert one == network(np.ones(3), jnp.tanh)
  assert one != network(np.arange(3.0), jnp.tanh)
  assert one != network(np.ones(3), jnp.sin)


def test_flax_layers_get_the_fused_kernel():
  parts = nnx.Conv(2, 4, (3, 3), rngs=nnx.Rngs(0)), nnx.relu, halve
  classifier = models.wrap(nnx.Sequential(*parts, lambda x: x.mean((1, 2))), SHAPE)
  used = set(_rewrite.primitives(jax.make_jaxpr(classifier.apply)(IMAGES).jaxpr))
  assert "twinfuzz_conv_relu_pool" in used and not used & _rewrite.FAST.keys()
