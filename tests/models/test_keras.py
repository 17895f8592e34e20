"""Keras models against Keras itself."""

import os
import pathlib
import shutil
import subprocess
import sys
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from twinfuzz_jax import _errors, kernels, models
from twinfuzz_jax.models import _folder
from twinfuzz_jax.models._formats.keras import _keras_files
from twinfuzz_jax.models._jaxpr import _rewrite

with _keras_files.jax_backend():
  keras = pytest.importorskip("keras", minversion="3")
h5py = pytest.importorskip("h5py")
L = keras.layers
SHAPE = (12, 12, 3)
IMAGES = np.random.default_rng(0).random((4, *SHAPE), np.float32)
LABELS = np.array([0, 1, 2, 3])
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def numpy_initializer(monkeypatch):
  """Keras's own compiles once for every shape of kernel."""
  rng = np.random.default_rng(0)

  def draw(self, shape, dtype=None):
    return rng.uniform(-1, 1, shape).astype(dtype) / np.sqrt(np.prod(shape[:-1]))

  monkeypatch.setattr(keras.initializers.GlorotUniform, "__call__", draw)


def conv_norm(x, filters, size, activation=None, **keywords):
  x = L.Conv2D(filters, size, padding="same", use_bias=False, **keywords)(x)
  x = L.BatchNormalization(momentum=0.8)(x)
  return L.Activation(activation)(x) if activation else x


def lenet(x):
  for _ in range(2):
    x = L.MaxPooling2D()(L.Conv2D(4, 5, padding="same", activation="relu")(x))
  return L.Dense(8, activation="tanh")(L.Flatten()(x))


def vgg(x):
  for _ in range(2):
    x = L.Conv2D(4, 3, activation="relu")(x)
  x = L.Dense(8, activation="relu")(L.Flatten()(L.MaxPooling2D()(x)))
  return L.Dropout(0.5)(x)


def resnet(x):
  x = L.MaxPooling2D(3, 2)(L.ZeroPadding2D()(conv_norm(x, 4, 3, "relu")))
  y = conv_norm(conv_norm(x, 4, 3, "relu", strides=2), 4, 3)
  x = L.ReLU()(L.Add()([y, conv_norm(x, 4, 1, strides=2)]))
  return L.Dropout(0.3)(L.GlobalAveragePooling2D()(x))


def densenet(x):
  for dilation in (1, 2):
    y = L.ReLU()(L.BatchNormalization()(x))
    y = L.Conv2D(4, 3, padding="same", dilation_rate=dilation)(y)
    x = L.Concatenate()([x, y])
  x = L.AveragePooling2D(3, 2, padding="same")(conv_norm(x, 4, 1, "relu"))
  return L.GlobalMaxPooling2D()(x)


def mobilenet(x):
  x = L.DepthwiseConv2D(3, 2, "same", depth_multiplier=2)(conv_norm(x, 4, 1, "relu6"))
  x = L.SeparableConv2D(4, 3)(L.ReLU(6.0)(L.BatchNormalization()(x)))
  return L.GlobalAveragePooling2D()(L.Activation("hard_swish")(x))


def efficientnet(x):
  x = conv_norm(L.Normalization(mean=0.5, variance=0.1)(x), 4, 3, "swish")
  y = L.Activation("swish")(L.DepthwiseConv2D(5, padding="same")(x))
  gate = L.Conv2D(4, 1, activation="sigmoid")(L.GlobalAvgPool2D(keepdims=True)(y))
  y = L.Dropout(0.2, noise_shape=(None, 1, 1, 1))(L.Multiply()([y, gate]))
  return L.GlobalAveragePooling2D()(L.Add()([x, y]))


def convnext(x):
  x = L.LayerNormalization()(L.Conv2D(4, 2, strides=2)(x))
  y = L.LayerNormalization()(L.Conv2D(4, 5, padding="same", groups=4)(x))
  y = L.Dense(4)(L.Dense(8, activation="gelu")(y))
  y = keras.src.applications.convnext.LayerScale(0.5, 4)(y)
  return L.GlobalAveragePooling2D()(x + y)


def vit(x):
  x = L.Reshape((-1, 8))(L.Conv2D(8, 4, strides=4)(x))
  y = L.LayerNormalization()(x)
  x = x + L.MultiHeadAttention(2, 4, dropout=0.1)(y, y)
  x = x + L.Dense(8)(L.Dense(8, activation="gelu")(L.LayerNormalization()(x)))
  return L.GlobalAveragePooling1D()(x)


def build(body, head=None, shape=SHAPE):
  """A model that ends in a softmax, and its twin that stops at the logits."""
  keras.utils.set_random_seed(0)
  inputs = keras.Input(shape)
  logits = L.Dense(4, name="head")(body(inputs))
  model = keras.Model(inputs, (head or L.Activation("softmax"))(logits))
  rng = np.random.default_rng(1)
  model.set_weights([w + rng.uniform(-0.2, 0.2, w.shape) for w in model.get_weights()])
  return model, keras.Model(inputs, logits)


def reopen(model, path, **keywords):
  model.save(path)
  return models.load(path, **keywords)


def assert_close(ours, theirs):
  assert np.abs(theirs).max() > 0
  assert np.abs(np.asarray(ours) - theirs).max() <= 1e-4 * np.abs(theirs).max()


@jax.jit(static_argnums=0)
def derivatives(call):
  def loss(x):
    return kernels.cross_entropy(call(x), LABELS).sum()

  def fol(x):
    return kernels.fol(call, x, LABELS).sum()

  x = jax.lax.optimization_barrier(IMAGES)
  return call(x), jax.grad(loss)(x), jax.grad(fol)(x)


def changed(classifier):
  params, state = jax.tree.map(
    lambda a: np.asarray(a) * 1.1 + 0.01, (classifier.params, classifier.state)
  )
  return classifier.replace(params=params, state=state)


@pytest.mark.parametrize(
  ("body", "suffix"),
  [
    (lenet, "h5"),
    *(
      pytest.param(body, "keras", marks=slow)
      for body in (resnet, vgg, densenet, mobilenet, efficientnet, convnext, vit)
    ),
  ],
)
def test_matches_keras_and_returns_to_it(body, suffix, tmp_path):
  model, reference = build(body)
  classifier = reopen(model, tmp_path / f"mine.{suffix}")
  ours = derivatives(lambda x: classifier(x))
  for pair in zip(ours, derivatives(lambda x: reference(x)), strict=True):
    assert_close(*pair)
  used = set(_rewrite.primitives(jax.make_jaxpr(classifier.apply)(IMAGES).jaxpr))
  assert "twinfuzz_conv" in used and not used & _rewrite.FAST.keys()
  assert body is not lenet or "twinfuzz_conv_relu_pool" in used

  @jax.jit
  def step(params):
    def loss(params):
      out = classifier.replace(params=params).apply(IMAGES, key=jax.random.key(0))
      return kernels.cross_entropy(out.logits, LABELS).mean(), out.state

    gradient, state = jax.grad(loss, has_aux=True)(params)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, gradient), state

  params, state = step(classifier.params)
  tuned = classifier.replace(params=params, state=state)
  logits = tuned(IMAGES)
  assert np.abs(logits - ours[0]).max() > 1e-2 * np.abs(logits).max()
  models.save(tuned, tmp_path / "tuned")
  back = keras.saving.load_model(tmp_path / f"tuned/model.{suffix}", compile=False)
  head = keras.Model(back.input, [back.get_layer("head").output, back.output])
  for pair in zip((logits, jax.nn.softmax(logits)), jax.jit(head)(IMAGES), strict=True):
    assert_close(*pair)
  again = models.load(tmp_path / "tuned")
  assert again.network == classifier.network
  assert _folder.fingerprint(again) == _folder.fingerprint(tuned)


def small(*layers, shape=SHAPE):
  keras.utils.set_random_seed(0)
  return keras.Sequential([keras.Input(shape), *layers])


def test_training_mode_moves_statistics_and_drops_by_key():
  norm = L.BatchNormalization(momentum=0.8)
  classifier = models.wrap(small(norm, L.Flatten(), L.Dropout(0.5), L.Dense(4)))
  apply = jax.jit(lambda key: classifier.apply(IMAGES, key=key))
  one, same, other = (apply(jax.random.key(i)) for i in (0, 0, 1))
  np.testing.assert_array_equal(one.logits, same.logits)
  assert np.abs(one.logits - other.logits).max() > 0.1
  assert_close(one.state["2/moving_mean"], 0.2 * IMAGES.mean((0, 1, 2)))
  assert not np.any(apply(None).state["2/moving_mean"])
  assert not np.any(norm.moving_mean.numpy())


def test_layers_include_those_of_a_nested_model():
  base = small(L.Conv2D(2, 3, activation="relu", name="c"), L.MaxPool2D(name="p"))
  model = small(base, L.Flatten(), L.Dense(4, activation="softmax", name="d"))
  classifier = models.wrap(model)
  assert classifier.layers == (
    models.Layer("c", "conv", (10, 10, 2), ("0/kernel", "1/bias")),
    models.Layer("p", "pool", (5, 5, 2)),
    models.Layer("d", "dense", (4,), ("2/kernel", "3/bias")),
  )
  out = jax.jit(classifier.apply)(IMAGES)
  assert_close(out.activations["p"], base(IMAGES))
  np.testing.assert_array_equal(out.activations["d"], out.logits)
  assert_close(jax.nn.softmax(out.logits), model(IMAGES))


@pytest.mark.parametrize("suffix", ["h5", "keras"])
def test_frozen_layers_stay_frozen_and_are_written_back(suffix, tmp_path):
  base = small(L.BatchNormalization(), L.Dense(2))
  base.layers[0].trainable = False
  model = small(base, L.Flatten(), L.Dense(4))
  classifier = changed(reopen(model, tmp_path / f"m.{suffix}"))
  assert (len(classifier.params), len(classifier.state)) == (4, 4)
  models.save(classifier, tmp_path / "out")
  back = keras.saving.load_model(tmp_path / f"out/model.{suffix}")
  assert_close(classifier(IMAGES), back(IMAGES))


@pytest.mark.parametrize(
  "ending",
  [
    lambda: [L.Softmax()],
    lambda: [L.Reshape((1, 1, 4)), L.Activation("softmax"), L.Flatten()],
    lambda: [small(L.Activation("sigmoid"), shape=(4,))],
  ],
)
def test_logits_are_exact_where_probabilities_saturate(ending):
  dense = L.Dense(4, kernel_initializer=keras.initializers.RandomNormal(stddev=50))
  classifier = models.wrap(small(L.Flatten(), dense, *ending()))
  expected = IMAGES.reshape(4, -1) @ dense.kernel.numpy()
  assert np.ptp(expected) > 500
  assert_close(classifier(IMAGES), expected)


def test_one_sigmoid_is_two_classes():
  model = small(L.Flatten(), L.Dense(1, activation="sigmoid"))
  classifier = models.wrap(model)
  assert classifier.class_names == ("0", "1")
  assert_close(jax.nn.softmax(classifier(IMAGES))[:, 1:], model(IMAGES))


def test_model_of_byte_values_is_served_by_std(tmp_path):
  model = small(L.Rescaling(1 / 255), L.Flatten(), L.Dense(4))
  models.save(reopen(model, tmp_path / "m.keras", std=1 / 255), tmp_path / "out")
  assert_close(models.load(tmp_path / "out")(IMAGES), model(IMAGES * 255))


@pytest.mark.parametrize(
  ("own", "ours", "convert"),
  [
    ((3, 12, 12), SHAPE, lambda x: x.transpose(0, 3, 1, 2)),
    ((None, None, 3), SHAPE, lambda x: x),
    ((12, 12), (12, 12, 1), lambda x: x[..., 0]),
    ((432,), SHAPE, lambda x: x.reshape(4, -1)),
  ],
)
def test_other_input_layouts(own, ours, convert, tmp_path):
  first = L.GlobalMaxPool2D() if None in own else L.Flatten()
  model = small(first, L.Dense(4), shape=own)
  models.save(models.wrap(model, SHAPE), tmp_path)
  classifier, images = models.load(tmp_path), IMAGES[..., : ours[2]]
  assert classifier.input_shape == ours
  assert_close(classifier(images), model(convert(images)))


def test_unusable_inputs_and_outputs_are_explained():
  x, y = keras.Input(SHAPE), keras.Input(SHAPE)
  heads = [L.Dense(4, activation="softmax")(L.Flatten()(x)) for _ in range(2)]
  for model, message in [
    (small(L.GlobalMaxPool2D(), shape=(None, None, 3)), "`input_shape="),
    (keras.Model([x, y], x + y), "2 inputs"),
    (keras.Model(x, heads), r"float32\[2,4\], float32\[2,4\]"),
    (small(L.Dense(4)), r"float32\[2,12,12,4\]"),
    (keras.Model(x, L.Average()(heads)), "returns probabilities"),
  ]:
    with pytest.raises(_errors.InputError, match=message):
      models.wrap(model)


def test_dropout_fixed_in_training_mode_gets_a_warning(caplog):
  models.wrap(build(lambda x: L.Dropout(0.5)(L.Flatten()(x)))[0])
  assert not caplog.records
  models.wrap(build(lambda x: L.Dropout(0.5)(L.Flatten()(x), training=True))[0])
  assert "identical calls disagree" in caplog.text


@pytest.mark.parametrize("suffix", ["h5", "keras"])
def test_lambda_is_refused_without_running(suffix, tmp_path, capsys):
  layer = L.Lambda(lambda x: print("it ran") or x)
  small(layer, L.Flatten(), L.Dense(4)).save(tmp_path / f"m.{suffix}")
  assert "it ran" in capsys.readouterr().out
  with pytest.raises(_errors.InputError, match=r"Lambda.*module:function"):
    models.load(tmp_path / f"m.{suffix}")
  assert "it ran" not in capsys.readouterr().out


class Doubled(keras.Model):
  def __init__(self, **keywords):
    super().__init__(**keywords)
    self.dense = L.Dense(4, activation="softmax")

  def call(self, x):
    return self.dense(2 * jnp.mean(x, (1, 2)))


def with_lambda():
  return small(L.Lambda(lambda x: 2 * x), L.Flatten(), L.Dense(4, "softmax"))


@pytest.mark.parametrize("factory", [Doubled, with_lambda])
def test_model_with_code_asks_for_its_definition(factory, tmp_path):
  name = f"{__name__}:{factory.__name__}"
  classifier = changed(models.load(name, input_shape=SHAPE))
  models.save(classifier, tmp_path)
  with pytest.raises(_errors.InputError, match=f"`definition='{name}"):
    models.load(tmp_path)
  assert_close(models.load(tmp_path, definition=name)(IMAGES), classifier(IMAGES))
  back = factory()
  back(IMAGES)
  back.load_weights(tmp_path / "model.weights.h5")
  assert_close(jax.nn.softmax(classifier(IMAGES)), back(IMAGES))


def test_saving_leaves_a_live_model_unchanged(tmp_path):
  model = small(L.Flatten(), L.Dense(4))
  before = model(IMAGES)
  models.save(changed(models.wrap(model)), tmp_path)
  np.testing.assert_array_equal(model(IMAGES), before)


@pytest.mark.parametrize("name", ["m.h5", pytest.param("m.keras", marks=slow)])
def test_file_from_keras_2_gives_its_results_and_keeps_its_form(name, tmp_path):
  original = pathlib.Path(__file__).parent / "keras2/model.h5"
  classifier = models.load(shutil.copy(original, tmp_path / name))
  models.save(changed(classifier), tmp_path / "out")
  with h5py.File(original) as before, h5py.File(tmp_path / "out/model.h5") as after:
    images, expected = before["images"][()], before["probabilities"][()]
    assert expected.min() > 0.01
    assert_close(jax.nn.softmax(classifier(images)), expected)
    assert dict(after.attrs) == dict(before.attrs)
    for weight in ("dense/dense/kernel:0", "sequential/batch_normalization/gamma:0"):
      old, new = (file["model_weights"][weight][()] for file in (before, after))
      assert_close(new, old * 1.1 + 0.01)


def test_broken_files_are_named(tmp_path):
  model = small(L.Flatten(), L.Dense(4))
  for name in ("cut.h5", "cut.keras", "whole.keras"):
    model.save(tmp_path / name)
  for path in tmp_path.glob("cut.*"):
    path.write_bytes(path.read_bytes()[:-500])
  (tmp_path / "page.h5").write_text("<html>Sign in</html>")
  model.save_weights(tmp_path / "only.weights.h5")
  with (
    zipfile.ZipFile(tmp_path / "whole.keras") as whole,
    zipfile.ZipFile(tmp_path / "custom.keras", "w") as custom,
  ):
    for name in whole.namelist():
      custom.writestr(name, whole.read(name).replace(b'"Flatten"', b'"Mine"'))
  for name, message in {
    "cut.h5": "truncated",
    "cut.keras": "truncated",
    "page.h5": "another format",
    "only.weights.h5": "weights but no network",
    "custom.keras": "Mine.*module:function",
  }.items():
    with pytest.raises(_errors.InputError, match=f"{name}.*{message}") as caught:
      models.load(tmp_path / name)
    assert len(str(caught.value)) < 700


@slow
def test_user_sets_no_backend(tmp_path):
  classifier = reopen(small(L.Flatten(), L.Dense(4)), tmp_path / "m.keras")
  script = (
    "import os, sys; from twinfuzz_jax import models;"
    "print(models._folder.fingerprint(models.load(sys.argv[1])),"
    "os.environ['KERAS_BACKEND'])"
  )
  printed = subprocess.check_output(
    [sys.executable, "-c", script, tmp_path / "m.keras"],
    env={**os.environ, "KERAS_BACKEND": "tensorflow"},
    text=True,
  )
  assert printed.split() == [_folder.fingerprint(classifier), "tensorflow"]


def test_a_lenet_gets_the_fused_kernel():
  program = jax.make_jaxpr(models.wrap(build(lenet)[0]).apply)(IMAGES)
  assert list(_rewrite.primitives(program.jaxpr)).count("twinfuzz_conv_relu_pool") == 2
