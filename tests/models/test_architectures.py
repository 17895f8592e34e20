import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from zoo_references import assert_close, images_for, library, torch_logits

from twinfuzz_jax import _errors, data, fuzzers, fuzzing, kernels, models, training
from twinfuzz_jax.models import _finetune
from twinfuzz_jax.models._zoo import _blocks, _builtin, _convnet, _vit

slow = pytest.mark.slow


def network(architecture, side, classes, channels=3):
  """An architecture without its weights."""
  settings = _builtin._settings(architecture, side)
  return _builtin.Builtin(architecture, (side, side, channels), classes, settings)


def shaken(classifier):
  """With no bias or statistic left neutral."""
  generator = np.random.default_rng(1)

  def move(a):
    noise = generator.uniform(-0.2, 0.2, a.shape[-1]).astype(np.float32)
    return np.asarray(a) + noise if a.ndim == 1 else a

  return jax.tree.map(move, classifier)


def widths(layers, *kinds):
  return sum(layer.shape[-1] for layer in layers if layer.kind in kinds)


@pytest.fixture(scope="module")
def lenet():
  return shaken(models.create("lenet5", (12, 12, 1), 3))


@pytest.fixture(scope="module")
def resnet():
  return shaken(models.create("resnet18", (8, 8, 3), ["a", "b", "c"]))


# As torchvision and timm count them; Inception without its auxiliary classifier.
@pytest.mark.parametrize(
  ("architecture", "side", "count"),
  [
    ("vgg16", 224, 138_357_544),
    ("vgg19", 224, 143_667_240),
    ("resnet18", 224, 11_689_512),
    ("resnet50", 224, 25_557_032),
    ("resnet50v2", 224, 25_549_352),
    ("inception_v3", 299, 23_834_568),
    ("vit_tiny", 224, 5_717_416),
    ("vit_base", 224, 86_567_656),
  ],
)
def test_native_sizes_have_the_published_parameter_counts(architecture, side, count):
  params, _ = network(architecture, side, 1000).shapes()
  assert sum(math.prod(p.shape) for p in params.values()) == count


@pytest.mark.parametrize(
  ("architecture", "total"), [("lenet1", 42), ("lenet4", 138), ("lenet5", 258)]
)
def test_lenets_have_deepxplores_neurons(architecture, total):
  assert sum(x.shape[-1] for x in network(architecture, 28, 10, 1).layers) == total


def test_the_tone_curve_joins_its_knots_and_is_never_flat():
  curve, x = _convnet.ToneCurve(), jnp.linspace(0, 1, 257)
  np.testing.assert_allclose(curve(x), x, atol=1e-6)
  logits = 10 * np.random.default_rng(0).standard_normal(20, np.float32)
  curve.bias[...] = jnp.asarray(logits)
  rises = 0.9 * np.exp(logits) / np.exp(logits).sum() + 0.1 / 20
  expected = np.interp(x, np.linspace(0, 1, 21), [0, *rises.cumsum()])
  np.testing.assert_allclose(curve(x), expected, atol=1e-5)
  assert jax.grad(lambda x: curve(x).sum())(x).min() > 0.0999


def test_a_fresh_tone_curve_changes_nothing_and_is_learnt(tmp_path):
  toned = models.create("convnet4_tone", (8, 8, 1), 2)
  plain, images = models.create("convnet4", (8, 8, 1), 2), images_for(toned)
  plain = plain.replace(params={name: toned.params[name] for name in plain.params})
  np.testing.assert_allclose(toned(images), plain(images), atol=1e-5)
  split = data.from_arrays(images, np.array([0, 1]))
  models.save(training.train(toned, split, training.Recipe(epochs=2)), tmp_path / "m")
  assert np.ptp(models.load(tmp_path / "m").params["tone/bias"]) > 0


def test_vggs_have_the_papers_neurons():
  assert sum(x.shape[-1] for x in network("vgg19", 224, 1000).layers) == 16168
  assert widths(network("vgg16", 32, 10).layers, "conv", "dense") == 12426


@slow
@pytest.mark.parametrize("architecture", models.ARCHITECTURES)
@pytest.mark.parametrize(("side", "channels"), [(28, 1), (32, 3)])
def test_layer_tables_are_complete_on_small_images(architecture, side, channels):
  built = network(architecture, side, 10, channels)
  layers, (params, _) = built.layers, built.shapes()
  assert layers[-1].shape == (10,)
  assert len({layer.name for layer in layers}) == len(layers)
  assert all(min(layer.shape) > 0 for layer in layers)
  listed = [key for layer in layers for key in layer.weights]
  assert sorted(listed) == sorted(params.keys() - {"token", "positions", "tone/bias"})
  for layer in layers:
    for key in layer.weights:
      assert params[key].shape[layer.unit_axis] == layer.shape[-1]


@slow
@pytest.mark.parametrize(
  ("architecture", "name", "side"),
  [
    ("vgg16", "vgg16", 224),
    ("resnet50v2", "resnetv2_50", 70),
    ("inception_v3", "inception_v3", 107),
  ],
)
def test_architectures_compute_what_timms_do(architecture, name, side):
  """Hub checkpoints cover the other families."""
  torch = pytest.importorskip("torch")
  module = library("timm").create_model(name, num_classes=7)
  classifier = shaken(models.create(architecture, (side, side, 3), 7))
  images = images_for(classifier, 1)
  called = []
  for child in module.modules():
    if list(child.parameters(recurse=False)):
      child.register_forward_pre_hook(lambda child, _: called.append(child))
  torch_logits(module, images)
  weighted = [layer for layer in classifier.layers if layer.weights]
  for layer, child in zip(weighted, called, strict=True):
    first, *rest = (np.array(classifier.params[key]) for key in layer.weights)
    if layer.kind == "norm":
      rest += [classifier.state[f"{layer.name}/{leaf}"] for leaf in ("mean", "var")]
    elif child.weight.ndim == 4:  # timm writes some dense layers as convolutions.
      first = first.reshape(child.weight.permute(2, 3, 1, 0).shape).transpose(
        3, 2, 0, 1
      )
    else:
      first = first.T
    tensors = [t for t in child.state_dict().values() if t.is_floating_point()]
    for tensor, array in zip(tensors, [first, *rest], strict=True):
      tensor.copy_(torch.tensor(array))
  assert_close(classifier(images), torch_logits(module, images))


def test_lenet_activations_match_plain_lax(lenet):
  def plain(params, x):
    for name in ("conv1", "conv2"):
      x = jax.lax.conv_general_dilated(
        x,
        params[f"{name}/kernel"],
        (1, 1),
        "SAME",
        None,
        None,
        ("NHWC", "HWIO", "NHWC"),
      )
      yield (x := jax.nn.relu(x + params[f"{name}/bias"]))
      window = (1, 2, 2, 1)
      yield (
        x := jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, window, "VALID")
      )
    x = x.reshape(len(x), -1)
    for name in ("hidden/0", "hidden/1"):
      yield (x := jax.nn.relu(x @ params[f"{name}/kernel"] + params[f"{name}/bias"]))
    yield x @ params["head/kernel"] + params["head/bias"]

  images = images_for(lenet)
  expected = jax.jit(lambda *args: list(plain(*args)))(lenet.params, images)
  activations = jax.jit(models.Classifier.apply)(lenet, images).activations
  for layer, reference in zip(lenet.layers, expected, strict=True):
    assert reference.shape[1:] == layer.shape
    assert_close(activations[layer.name], reference)


def test_a_classifier_works_alone_and_under_jit_vmap_and_grad(lenet):
  images = images_for(lenet)
  logits = lenet(images)
  assert_close(lenet(images[1]), logits[1])
  assert_close(jax.jit(jax.vmap(lenet))(images), logits)
  gradient = jax.jit(jax.grad(lambda x: lenet(x)[0]))(images[0])
  step = 1e-3 * gradient / np.linalg.norm(gradient)
  change = (lenet(images[0] + step) - lenet(images[0] - step))[0] / 2
  assert change == pytest.approx(np.vdot(gradient, step), rel=0.02)


def test_new_weights_do_not_recompile(lenet, tmp_path):
  traces = []

  @jax.jit
  def run(classifier, images):
    traces.append(1)
    return classifier(images)

  images = images_for(lenet)
  models.save(lenet, tmp_path)
  other = models.create("lenet5", (12, 12, 1), 3, seed=1)
  first, loaded, new = (run(m, images) for m in (lenet, models.load(tmp_path), other))
  assert len(traces) == 1
  np.testing.assert_array_equal(first, loaded)
  assert not np.allclose(first, new)


def test_batch_statistics_change_only_in_training(resnet):
  images = images_for(resnet, 4)
  apply = jax.jit(models.Classifier.apply)
  inference = apply(resnet, images)
  jax.tree.map(np.testing.assert_array_equal, inference.state, resnet.state)
  neighbours = np.concatenate([images[:1], images[1:] ** 4])
  assert_close(apply(resnet, neighbours).logits[0], inference.logits[0])
  training = apply(resnet, images, key=jax.random.key(0))
  batch_mean = np.mean(np.asarray(training.activations["stem/conv"]), (0, 1, 2))
  expected = 0.9 * resnet.state["stem/norm/mean"] + 0.1 * batch_mean
  assert_close(training.state["stem/norm/mean"], expected)


def test_dropout_follows_the_key_and_keeps_the_mean():
  ones = jnp.ones(20_000)
  first, same, other = (
    _blocks.Pass(jax.random.key(seed)).dropout(ones, 0.2) for seed in (0, 0, 1)
  )
  np.testing.assert_array_equal(first, same)
  assert (first != other).any()
  assert np.mean(first == 0) == pytest.approx(0.2, abs=0.02)
  assert np.mean(first) == pytest.approx(1, abs=0.02)
  assert _blocks.Pass(None).dropout(ones, 0.2) is ones


def test_a_vit_sees_every_pixel_of_an_uneven_image():
  module = _vit.Patches(1, 2, 4, nnx.Rngs(0))
  gradient = jax.jit(jax.grad(lambda x: module(x).sum()))(jnp.ones((1, 6, 9, 1)))
  assert np.all(gradient)


def test_new_classes_keep_the_body_and_the_stem(resnet, tmp_path):
  tuned = _finetune.with_new_classes(resnet, ["x", "y"], input_shape=(96, 80, 3))
  assert (tuned.class_names, tuned.layers[-1].shape) == (("x", "y"), (2,))
  assert tuned.layers[0].shape == (96, 80, 64)
  changed = {k for k, v in tuned.params.items() if v is not resnet.params[k]}
  assert changed == {"head/kernel", "head/bias"}
  assert tuned.state is resnet.state
  heads = [
    _finetune.with_new_classes(resnet, 2, seed=seed).params["head/kernel"]
    for seed in (0, 1)
  ]
  np.testing.assert_array_equal(heads[0], tuned.params["head/kernel"])
  assert not np.allclose(*heads)
  models.save(tuned, tmp_path)
  loaded = models.load(tmp_path)
  assert loaded.network == tuned.network
  jax.tree.map(np.testing.assert_array_equal, loaded, tuned)


def test_impossible_fine_tuning_is_refused(lenet):
  @dataclasses.dataclass(frozen=True)
  class Foreign:
    format = "keras"

  for model, classes, shape, message in [
    (lenet, 1, None, "two classes or more"),
    (lenet, 2, (12, 12, 3), "takes 1 channels, not 3"),
    (lenet, 2, (20, 20, 1), r"fit only images of shape \(12, 12, 1\)"),
    (lenet.replace(network=Foreign()), 2, None, "not a keras model"),
  ]:
    with pytest.raises(_errors.InputError, match=message):
      _finetune.with_new_classes(model, classes, input_shape=shape)


@pytest.mark.parametrize(
  ("architecture", "shape", "message"),
  [
    ("vgg61", (8, 8, 1), "Did you mean vgg1"),
    ("vgg16", (28, 28), "height, a width and a number of channels"),
    ("resnet18", (0, 8, 1), "height, a width and a number of channels"),
    ("lenet5", (3, 8, 1), "4x4 pixels or more"),
  ],
)
def test_impossible_models_are_refused(architecture, shape, message):
  with pytest.raises(_errors.InputError, match=message):
    models.create(architecture, shape, 2)


def cases_of_small_models():
  """Each architecture once, alternately on grey and on colour images."""
  for i, architecture in enumerate(models.ARCHITECTURES):
    shape = (32, 32, 3) if i % 2 else (28, 28, 1)
    marks = () if architecture == "lenet1" else slow
    yield pytest.param(architecture, shape, marks=marks, id=architecture)


@pytest.mark.parametrize(("architecture", "shape"), list(cases_of_small_models()))
def test_every_architecture_trains_and_is_fuzzed(architecture, shape):
  fresh = models.create(architecture, shape, 3)
  images = images_for(fresh)
  split = data.from_arrays(images, np.array([0, 1]))
  trained = training.train(fresh, split, training.Recipe(epochs=1, learning_rate=1e-5))
  assert all(np.isfinite(a).all() for a in jax.tree.leaves(trained))
  kernels_and_statistics = [k for k in fresh.params if "kernel" in k] + [*fresh.state]
  before, after = (model.params | model.state for model in (fresh, trained))
  assert not [k for k in kernels_and_statistics if np.array_equal(before[k], after[k])]

  # Unfiltered, so that every mutant is a case. The objective is of second order.
  fuzzer = fuzzers.twinfuzz(agreement=False, quality=None, energy=1)
  options = fuzzing.Options(seed_attack=(), max_mutations=2, batch_size=2)
  budget = kernels.Budget(0.1)
  cases, stats = fuzzing.fuzz(fuzzer, trained, split, budget, options, vulnerable=fresh)
  assert stats.mutations == len(cases) == 2
  moved = np.abs(cases.images - images[cases.origins]).max((1, 2, 3))
  assert moved.min() > 0
  assert moved.max() <= 0.1 + 1e-6
  assert np.isfinite(cases.scores["fol"]).all()
  jax.clear_caches()  # The compiled steps are large.
