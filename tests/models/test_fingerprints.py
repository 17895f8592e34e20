"""A model's fingerprint follows the model, and not the libraries that run it."""

import dataclasses
import functools
import types

import fingerprinted_models as zoo
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from twinfuzz_jax import models
from twinfuzz_jax.models import _folder
from twinfuzz_jax.models._formats.hub import _hub
from twinfuzz_jax.models._formats.keras import _keras_files

VIT = {"model_type": "vit", "image_size": 8, "patch_size": 4, "hidden_size": 12}
VIT |= {"num_attention_heads": 3, "intermediate_size": 20, "num_hidden_layers": 1}
# Today's fingerprint, under any JAX; and the first release's, under jax 0.10.2.
PINNED = {
  "builtin": ("07f201bf3749c97d", "07f201bf3749c97d"),
  "hub": ("385ee3bfe7f6064e", "40e6132ff70de6b3"),
  "function": ("baccf7c19f7dbbe6", "36fe0b66511fb44f"),
  "nnx_model": ("8b07d95c7bb72289", "22dce9634cb4f3b4"),
  "linen_model": ("76901e71d447a78f", "53344a6020829a95"),
  "keras_model": ("76218dbe6e7b628a", "0c064b490423d8be"),
  "keras_with_code": ("da907ddd9c4aefd5", "1cc0d11fc4dbed1a"),
  "keras.keras": ("76218dbe6e7b628a", "0c064b490423d8be"),
  "keras.h5": ("66cd716e129ad28b", "ae4366c7161681f9"),
}


def import_keras():
  with _keras_files.jax_backend():
    return pytest.importorskip("keras", minversion="3")


def hub_model(**changes):
  network = _hub._network({"config.json": VIT | changes}, "vit")
  card = _hub._card(network, "vit")
  return models.Classifier(*zoo.ramps(network.builtin.shapes()), network, *card)


def opened(kind, folder):
  if kind == "builtin":
    return zoo.ramps(models.create("lenet1", zoo.SHAPE, 4))
  if kind == "hub":
    return hub_model()
  if kind.startswith("keras"):
    import_keras()
  if "." in kind:
    zoo.keras_model().save(folder / kind)
    return models.load(folder / kind)
  return models.load(f"fingerprinted_models:{kind}", input_shape=zoo.SHAPE)


@pytest.mark.parametrize("kind", PINNED)
def test_fingerprints_stay_what_work_directories_have_stored(kind, tmp_path):
  classifier = opened(kind, tmp_path)
  now, first = PINNED[kind]
  assert _folder.fingerprint(classifier) == now
  found = _folder.first_release_fingerprint(classifier)
  assert found == first or jax.__version__ != "0.10.2"


def of(model):
  return _folder.fingerprint(models.wrap(model, zoo.SHAPE))


def assert_all_differ(build, variants):
  found = [of(build(**changes)) for changes in [{}, *variants]]
  assert len(set(found)) == len(found)
  assert of(build()) == found[0]


def test_values_that_the_source_does_not_show_count(tmp_path):
  def build(weight=1.0, activation=jnp.tanh, scale=2.0, shift=0.0, order=(0, 1, 2)):
    np.save(tmp_path / "weights.npy", np.full((3, 3), weight, np.float32))
    settings = types.SimpleNamespace(scale=scale, order=np.array(order))
    load = functools.partial(np.load, str(tmp_path / "weights.npy"))

    def logits(x, shift):
      y = x.mean((1, 2))[:, settings.order] @ load()
      return activation(y) * settings.scale + shift

    return jax.jit(functools.partial(logits, shift=shift))

  variants = [{"weight": 2.0}, {"activation": jax.nn.relu}, {"scale": 3.0}]
  assert_all_differ(build, [*variants, {"shift": 1.0}, {"order": (2, 1, 0)}])


def test_settings_of_flax_modules_count():
  assert_all_differ(zoo.nnx_model, [{"epsilon": 0.1}])
  assert_all_differ(zoo.linen_model, [{"slope": 0.2}])


def test_a_folder_does_not_depend_on_the_weights_that_its_definition_draws():
  first, other = zoo.nnx_model(), zoo.nnx_model()
  nnx.update(other, jax.tree.map(jnp.negative, nnx.state(other, nnx.Param)))
  first, other = (models.wrap(module, zoo.SHAPE) for module in (first, other))
  assert _folder.fingerprint(other) != _folder.fingerprint(first)
  same = other.replace(params=first.params)
  assert _folder.fingerprint(same) == _folder.fingerprint(first)


def test_settings_and_wiring_of_keras_models_count():
  import_keras()
  variants = [{"activation": "tanh"}, {"skip": 1}, {"scale": 2.0}, {"scale": 3.0}]
  assert_all_differ(zoo.keras_model, variants)
  assert_all_differ(zoo.keras_with_code, [{"power": 3}])


def test_a_setting_that_a_keras_release_adds_does_not_count(monkeypatch):
  dense = import_keras().layers.Dense
  before, config = of(zoo.keras_model()), dense.get_config
  monkeypatch.setattr(dense, "get_config", lambda self: config(self) | {"new": None})
  assert of(zoo.keras_model()) == before


def test_settings_of_hub_models_count():
  variants = [{}, {"num_attention_heads": 2}, {"layer_norm_eps": 0.1}]
  assert len({_folder.fingerprint(hub_model(**v)) for v in variants}) == len(variants)


def test_a_network_of_the_users_own_class_counts():
  @dataclasses.dataclass(frozen=True)
  class Scaled:
    scale: float
    format = "mine"
    layers = (models.Layer("logits", "other", (3,)),)

    def apply(self, params, state, images, key):
      logits = self.scale * images.mean((1, 2))
      return models.Outputs(logits, state, {"logits": logits})

  one, same, other = (
    _folder.fingerprint(models.Classifier({}, {}, Scaled(scale), zoo.SHAPE, (*"abc",)))
    for scale in (1.0, 1.0, 2.0)
  )
  assert one == same != other
