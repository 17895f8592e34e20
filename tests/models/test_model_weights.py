"""NaN and infinite weights are refused by name, however a model is opened."""

import sys
import types

import fingerprinted_models as zoo
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from test_fingerprints import hub_model, import_keras

from twinfuzz_jax import _errors, models


def spoiled(classifier, name, value):
  group = "params" if name in classifier.params else "state"
  arrays = getattr(classifier, group)
  array = np.array(arrays[name])
  array.flat[0] = value
  return classifier.replace(**{group: arrays | {name: array}})


def assert_refused(name, weight, **keywords):
  with pytest.raises(_errors.InputError, match=f"weight {weight} .*in 1 of its"):
    models.load(name, **keywords)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("weight", ["norm/bias", "conv/kernel", "norm/var"])
def test_in_a_folder_or_a_plug_in(weight, value, tmp_path, monkeypatch):
  good = models.wrap(zoo.nnx_model(), zoo.SHAPE)
  bad = spoiled(good, weight, value)
  plugin = types.SimpleNamespace(good=lambda: good, bad=lambda: bad, __file__=__file__)
  monkeypatch.setitem(sys.modules, "weights_plugin", plugin)
  models.save(bad, tmp_path)
  assert_refused(tmp_path, weight, definition="weights_plugin:good")
  assert_refused("weights_plugin:bad", weight)


def test_in_a_hub_checkpoint(tmp_path):
  pytest.importorskip("safetensors")
  models.save(spoiled(hub_model(), "head/kernel", np.nan), tmp_path)
  (tmp_path / "model.json").unlink()
  (tmp_path / "preprocessor_config.json").write_text("{}")
  assert_refused(tmp_path, "head/kernel")


def test_in_a_keras_file(tmp_path):
  import_keras()
  good = models.wrap(zoo.keras_model())
  models.save(spoiled(good, "0/kernel", np.nan), tmp_path)
  assert_refused(tmp_path / "model.keras", r"0/kernel of the layer conv2d\w*")


def test_in_a_pt2_file(tmp_path):
  nn = pytest.importorskip("torch").nn
  good = models.wrap(nn.Sequential(nn.Flatten(), nn.Linear(192, 3)), zoo.SHAPE)
  models.save(spoiled(good, "1.bias", np.inf), tmp_path)
  assert_refused(tmp_path / "model.pt2", r"1\.bias")


def test_in_flax_and_in_a_function():
  module = zoo.nnx_model()
  module.conv.bias[...] = jnp.array([0, np.nan])
  with pytest.raises(_errors.InputError, match="weight conv/bias is NaN"):
    models.wrap(module, zoo.SHAPE)
  matrix = np.full((3, 5), np.nan, np.float32)
  with pytest.raises(_errors.InputError, match=r"NaN.*array of shape \(3, 5\)"):
    models.wrap(lambda x: x.mean((1, 2)) @ matrix, zoo.SHAPE)


class Masked(nnx.Module):
  def __init__(self, mask):
    self.bias = nnx.Variable(jnp.asarray(mask))

  def __call__(self, x):
    return (nnx.softmax(x[..., 0] + self.bias[...]) @ x[..., 1]).sum(-1)


def test_a_mask_may_hold_minus_infinity_unless_it_hides_everything():
  causal = np.triu(np.full((8, 8), -np.inf, np.float32), 1)
  classifier = models.wrap(Masked(causal), zoo.SHAPE)
  assert np.isfinite(classifier(zoo.ramp(zoo.SHAPE))).all()
  with pytest.raises(_errors.InputError, match="weight bias"):
    models.wrap(Masked(np.full_like(causal, -np.inf)), zoo.SHAPE)
