"""Follows the advice in each refusal of a model, as a user would."""

import argparse
import json
import pathlib
import re
import shutil
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fingerprinted_models import SHAPE, keras_model, linen_model, ramp
from test_fingerprints import VIT, import_keras
from zoo_references import library

from twinfuzz_jax import _errors, models
from twinfuzz_jax.models import _folder

IMAGES = np.random.default_rng(0).random((3, *SHAPE), np.float32)
slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings(
  "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning"
)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  monkeypatch.syspath_prepend(tmp_path)
  yield
  sys.modules.pop("my_model", None)


@pytest.fixture
def torch():
  return pytest.importorskip("torch")


def refusal(function, *arguments, **keywords):
  with pytest.raises(_errors.InputError) as caught:
    function(*arguments, **keywords)
  return str(caught.value)


def code_in(message):
  """The message's indented lines, for images of this file's size."""
  lines = textwrap.dedent("\n".join(re.findall(r"^  .*", message, re.M)))
  return lines.replace("224, 224", "8, 8")


def plug_in(source):
  pathlib.Path("my_model.py").write_text(source)
  return models.load("my_model:load", input_shape=SHAPE)


def assert_close(ours, theirs):
  np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=1e-4)


def network(torch):
  nn = torch.nn
  parts = nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten()
  return nn.Sequential(*parts, nn.Linear(72, 4))


def assert_like_torch(classifier, model, torch):
  with torch.no_grad():
    logits = model.eval()(torch.tensor(IMAGES).permute(0, 3, 1, 2))
  assert_close(classifier(IMAGES), getattr(logits, "logits", logits))


SAVED = {
  "weights.pth": lambda m: m.state_dict(),
  "whole.pt": lambda m: m,
  "epoch.pt": lambda m: {"epoch": 3, "model_state_dict": m.state_dict()},
  "with_flags.ckpt": lambda m: {"model": m.state_dict(), "a": argparse.Namespace()},
  "model_best.pth.tar": lambda m: {"state_dict": m.state_dict(prefix="module.")},
  "old_format.pth": lambda m: {"net": m.state_dict()},
}


@pytest.mark.parametrize("name", SAVED)
def test_the_lines_for_a_pytorch_file_export_it(name, torch):
  model = network(torch)
  torch.save(SAVED[name](model), name, _use_new_zipfile_serialization="old" not in name)
  lines = code_in(refusal(models.load, name))
  runs_code = name in ("whole.pt", "with_flags.ckpt")
  assert ("weights_only=False" in lines) == ("trust" in lines) == runs_code
  exec(lines, {"torch": torch, "MyModel": lambda: network(torch)})
  assert_like_torch(models.load("model.pt2"), model, torch)


@pytest.mark.parametrize("kind", ["script", "trace", "freeze"])
def test_torchscript_loads_from_the_function_that_is_advised(kind, torch):
  model = network(torch).eval()
  if kind == "trace":
    script = torch.jit.trace(model, torch.rand(1, 3, 8, 8))
  else:
    script = torch.jit.script(model)
  (torch.jit.freeze(script) if kind == "freeze" else script).save("model.pt")
  classifier = plug_in(code_in(refusal(models.load, "model.pt")))
  assert_like_torch(classifier, model, torch)
  assert len(classifier.params) == (0 if kind == "freeze" else 6)
  models.save(classifier, "saved")
  assert_like_torch(models.load("saved"), model, torch)


def test_a_refused_export_loads_when_exported_as_advised(torch):
  class Function(torch.nn.Module):
    def __init__(self, function):
      super().__init__()
      self.function = function

    def forward(self, x):
      return self.function(x)

  def in_place(x):
    y = x.mean((2, 3))
    y[:, 0] += 1
    return y

  def export(model, *shape, decompose=False):
    program = torch.export.export(model, (torch.rand(shape or (2, 3, 8, 8)),))
    torch.export.save(program.run_decompositions() if decompose else program, "m.pt2")
    return "m.pt2"

  model = network(torch)
  exec(code_in(refusal(models.load, export(model))), {"torch": torch, "model": model})
  assert_like_torch(models.load("model.pt2"), model, torch)

  dense = torch.nn.Linear(192, 4)
  assert "nn.Flatten(), model" in refusal(models.load, export(dense, 2, 192))
  model = torch.nn.Sequential(torch.nn.Flatten(), dense)
  assert_like_torch(models.load(export(model)), model, torch)

  model = Function(lambda x: (x - x.mean()).flatten(1))
  assert "one image as its example" in refusal(models.load, export(model))
  assert models.load(export(model, 1, 3, 8, 8)).num_classes == 192

  model = Function(in_place)
  assert "run_decompositions" in refusal(models.load, export(model))
  assert_like_torch(models.load(export(model, decompose=True)), model, torch)
  first, second = (models.wrap(model, SHAPE) for _ in range(2))  # Done for the user.
  assert_like_torch(first, model, torch)
  assert _folder.fingerprint(first) == _folder.fingerprint(second)


def test_safetensors_load_from_a_function():
  save = pytest.importorskip("safetensors.numpy").save_file
  save({"w": ramp((3, 4))}, "m.safetensors")
  assert "`model='module:function'`" in refusal(models.load, "m.safetensors")
  classifier = plug_in(
    "from safetensors.numpy import load_file\n"
    "def load():\n"
    "  w = load_file('m.safetensors')['w']\n"
    "  return lambda x: x.mean((1, 2)) @ w\n"
  )
  assert_close(classifier(IMAGES), IMAGES.mean((1, 2)) @ ramp((3, 4)))


@pytest.mark.parametrize("name", ["m.weights.h5", "m.h5", "m.keras", "hdf5.keras"])
def test_keras_weights_and_lambdas_load_from_a_function(name):
  import_keras()
  model = keras_model(extra=lambda x: x / 50)
  model.set_weights([w / 2 for w in model.get_weights()])
  if name == "hdf5.keras":  # As Keras 2 wrote it.
    model.save("m.h5")
    shutil.move("m.h5", name)
  else:
    (model.save_weights if "weights" in name else model.save)(name)
  message = refusal(models.load, name)
  assert "load_weights" in message
  if rename := re.search(r"Rename it to (\S+)\. ", message):
    name = shutil.move(name, rename[1])
  classifier = plug_in(
    "from fingerprinted_models import keras_model\n"
    "def load():\n"
    "  model = keras_model(extra=lambda x: x / 50)\n"
    f"  model.load_weights({name!r})\n"
    "  return model\n"
  )
  assert_close(jax.nn.softmax(classifier(IMAGES)), model(IMAGES))
  models.save(classifier, "saved")
  definition = re.search(r"`definition='(\S+)'`", refusal(models.load, "saved"))[1]
  assert_close(models.load("saved", definition=definition)(IMAGES), classifier(IMAGES))


def test_folders_of_keras_lead_to_a_file():
  keras, model = import_keras(), keras_model()
  model.save("unzipped", zipped=False)
  exec(
    re.search(r"run (keras\S+)", refusal(models.load, "unzipped"))[1], {"keras": keras}
  )
  inside = re.search(r"such as (\S+)\.$", refusal(models.load, "."))[1]
  assert_close(jax.nn.softmax(models.load(inside)(IMAGES)), model(IMAGES))

  pathlib.Path("exported").mkdir()
  pathlib.Path("exported/saved_model.pb").touch()
  pathlib.Path("model.keras").unlink()
  exec(re.search(r"with (model\S+)\.$", refusal(models.load, "exported"))[1])
  assert models.load("model.keras").num_classes == 4


@pytest.mark.parametrize("given", [None, (8, 8, 3)])
def test_a_flat_keras_model_names_its_size(given):
  keras = import_keras()
  model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(4)])
  size = re.search(r"`input_shape=\((.*?)\)`", refusal(models.wrap, model, given))[1]
  assert models.wrap(model, [*map(int, size.split(","))]).input_shape == (8, 8, 1)


def linear(x):
  return x.mean((1, 2)) @ ramp((3, 4))


def channels_first(x):
  return x.mean((2, 3)) @ ramp((3, 4))


def averaged(x):
  return (jax.nn.softmax(linear(x)) + jax.nn.softmax(2 * linear(x))) / 2


def averaged_logits(x):
  both = jnp.stack([linear(x), 2 * linear(x)])
  return jax.nn.logsumexp(jax.nn.log_softmax(both), 0)


def test_functions_and_flax_modules_load_as_advised():
  assert "input_shape" in refusal(models.wrap, linear)
  assert "x.transpose(0, 3, 1, 2)" in refusal(models.wrap, channels_first, SHAPE)
  turned = models.wrap(lambda x: channels_first(x.transpose(0, 3, 1, 2)), SHAPE)
  assert_close(turned(IMAGES), linear(IMAGES))

  assert "logsumexp of their log_softmax" in refusal(models.wrap, averaged, SHAPE)
  logits = models.wrap(averaged_logits, SHAPE)(IMAGES)
  assert_close(jax.nn.softmax(logits), averaged(IMAGES))

  module, variables = linen_model()
  assert "(module, variables)" in refusal(models.wrap, module, SHAPE)
  assert '{"params": params}' in refusal(
    models.wrap, (module, variables["params"]), SHAPE
  )
  classifier = models.wrap((module, {"params": variables["params"]}), SHAPE)
  assert_close(classifier(IMAGES), module.apply(variables, IMAGES))


def test_the_path_of_a_python_file_leads_to_its_module():
  plug_in("def load():\n  return lambda x: x.mean((1, 2))\n")
  name = re.search(r"`model='(\S+)'`\.$", refusal(models.load, "./my_model.py:load"))[1]
  assert models.load(name, input_shape=SHAPE).num_classes == 3


def test_an_import_gets_new_classes_in_its_own_framework():
  message = refusal(models.with_new_classes, models.wrap(linear, SHAPE), 2)
  assert (
    "train its last layer" in message and "without `models.with_new_classes`" in message
  )
  assert models.wrap(lambda x: linear(x)[:, :2], SHAPE).num_classes == 2


def test_an_architecture_takes_the_size_that_it_asks_for():
  message = refusal(models.create, "lenet1", (2, 2, 1), 3)
  side = int(re.search(r"`image_size=\((\d+), \1\)`", message)[1])
  assert models.create("lenet1", (side, side, 1), 3).num_classes == 3


@slow
@pytest.mark.parametrize("source", ["timm", "transformers"])
def test_another_hub_architecture_loads_when_exported(source, torch):
  hub = library(source)
  if source == "timm":
    model = hub.create_model("test_resnet", num_classes=4)
    hub.models.save_for_hf(model, "hub", safe_serialization=True)
  else:
    config = hub.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    model = hub.ResNetForImageClassification(config)
    model.save_pretrained("hub")
  exec(code_in(refusal(models.load, "hub")), {"torch": torch, "model": model})
  assert_like_torch(models.load("model.pt2"), model, torch)


@slow
@pytest.mark.parametrize("source", ["timm", "transformers"])
def test_pickled_hub_weights_load_when_saved_again(source, torch):
  hub = library(source)
  if source == "timm":
    model = hub.create_model("resnet18", num_classes=4)
  else:
    model = hub.ViTForImageClassification(hub.ViTConfig(**VIT))
  pathlib.Path("pickled").mkdir()
  pathlib.Path("pickled/config.json").write_text(json.dumps(VIT))
  line = re.search(rf"{source} with (.*?\))", refusal(models.load, "pickled"))[1]
  exec(line, {source: hub, "model": model, "FOLDER": "again"})
  assert models.load("again").source_format == "hub"
