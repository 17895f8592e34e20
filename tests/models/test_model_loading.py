"""What `models.load` makes of a name and its settings, and the model folder."""

import json
import pathlib
import subprocess
import sys
import tarfile

import numpy as np
import pytest

from twinfuzz_jax import _errors, _resize, models
from twinfuzz_jax.models import _folder, _formats

SHAPE = (4, 4, 3)
IMAGES = np.random.default_rng(0).random((2, *SHAPE), np.float32)
PLUGIN = """
from flax import linen
import numpy as np

class Net(linen.Module):
  @linen.compact
  def __call__(self, x):
    return linen.Dense(3, use_bias=False)(x.mean((1, 2)))

def build():
  return Net(), {"params": {"Dense_0": {"kernel": np.eye(3, dtype="f")}}}

def plain():
  return lambda x: x.mean((1, 2))

def predict(images):
  return images.mean((1, 2))
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
  path = tmp_path / "my_model.py"
  path.write_text(PLUGIN)
  monkeypatch.syspath_prepend(tmp_path)
  yield path
  sys.modules.pop("my_model", None)


def load(name="my_model:build", **keywords):
  return models.load(name, input_shape=SHAPE, **keywords)


def test_settings_are_applied_stored_and_overridden(plugin, tmp_path):
  assert load().class_names == ("0", "1", "2")
  resize = _resize.Resize("crop", 0.9, "bicubic")
  classifier = load(mean=[0.1, 0.2, 0.3], std=0.5, resize=resize, class_names="rgb")
  expected = (IMAGES.mean((1, 2)) - [0.1, 0.2, 0.3]) / 0.5
  np.testing.assert_allclose(classifier(IMAGES), expected, atol=1e-6)
  models.save(classifier, tmp_path / "m")
  again = models.load(
    tmp_path / "m",
    input_shape=(9, 9, 1),
    std=0.25,
    resize="stretch",
    definition="my_model:build",
  )
  np.testing.assert_allclose(again(IMAGES), 2 * expected, atol=1e-6)
  assert again.resize == _resize.Resize("stretch", 1.0, "bicubic")
  assert again.class_names == ("r", "g", "b")


@pytest.mark.parametrize(
  ("keywords", "message"),
  [
    ({"mean": [0.5, 0.5]}, "`mean=` has 2 values.*3 channel"),
    ({"mean": float("nan")}, "`mean=` must be finite"),
    ({"std": 0}, "`std=` must be positive"),
    ({"resize": "strech"}, "Did you mean stretch"),
    ({"crop_fraction": 0}, "`crop_fraction=` must be a number from 0.01 to 1"),
    ({"crop_fraction": 87.5}, "`crop_fraction=` must be"),
    ({"class_names": ["a", "b"]}, "3 classes, but 2"),
    ({"input_shape": (4, 4)}, "a height, a width and"),
    ({"input_shape": None}, "`input_shape="),
  ],
)
def test_bad_settings(plugin, keywords, message):
  with pytest.raises(_errors.InputError, match=message):
    models.load("my_model:plain", **{"input_shape": SHAPE, **keywords})


@pytest.mark.parametrize(
  ("keywords", "expected", "version"),
  [
    ({}, ("crop", 0.9), 1),
    ({"crop_fraction": 0.5}, ("crop", 0.5), 1),
    ({"resize": "stretch"}, ("stretch", 1.0), 1),
    ({"resize": "stretch", "crop_fraction": 0.5}, ("stretch", 0.5), 3),
  ],
)
def test_a_crop_fraction_replaces_the_model_s_own(
  keywords, expected, version, tmp_path
):
  own = _resize.Resize("crop", 0.9, "bicubic")
  model = models.create("lenet1", SHAPE, 3).replace(resize=own)
  models.save(model, tmp_path)
  chosen = models.load(tmp_path, **keywords)
  assert chosen.resize == models.wrap(model, **keywords).resize
  assert chosen.resize == _resize.Resize(*expected, "bicubic")
  models.save(chosen, tmp_path)
  assert models.load(tmp_path).resize == chosen.resize
  stored = json.loads((tmp_path / "model.json").read_text())
  assert stored["format_version"] == version
  assert ("rounding" in stored["resize"]) == (version == 3)


def test_stored_ways_to_resize_keep_their_meaning(tmp_path):
  with tarfile.open(pathlib.Path(__file__).parents[1] / "format3/models.tar.xz") as tar:
    tar.extractall(tmp_path, filter="data")
  for name, keywords, expected in [
    ("version3", {}, ("stretch", 0.8, "lanczos", "down")),
    ("version1", {}, ("stretch", 1.0, "bicubic")),  # It states 0.95.
    ("version1", {"resize": "crop"}, ("crop", 0.95, "bicubic")),
  ]:
    assert models.load(tmp_path / name, **keywords).resize == _resize.Resize(*expected)


def test_folder_imports_nothing_by_itself(plugin, tmp_path):
  models.save(load(), tmp_path / "m")
  del sys.modules["my_model"]
  with pytest.raises(_errors.InputError, match="`definition='my_model:build'`"):
    models.load(tmp_path / "m")
  assert "my_model" not in sys.modules
  with pytest.raises(_errors.InputError, match=r"another model.*Dense_0/kernel"):
    models.load(tmp_path / "m", definition="my_model:plain")
  with pytest.raises(_errors.InputError, match="takes module:function"):
    models.load(tmp_path / "m", definition="my_model.py")


def test_definition_is_ignored_where_none_is_needed(tmp_path):
  classifier = models.create("lenet1", SHAPE, 3)
  models.save(classifier, tmp_path)
  again = models.load(tmp_path, definition="no_such_module:build")
  assert _folder.fingerprint(again) == _folder.fingerprint(classifier)


def test_fingerprint_follows_weights_settings_structure_and_source(plugin):
  first = load()
  assert _folder.fingerprint(first) == _folder.fingerprint(load())
  doubled = first.replace(params={k: 2 * v for k, v in first.params.items()})
  variants = [first, doubled, load(std=2)]
  variants += [models.wrap(lambda x, i=i: x.mean((1, 2)) + i, SHAPE) for i in (1, 2)]
  plugin.write_text(PLUGIN + "# Edited.\n")
  variants.append(load())
  assert len(set(map(_folder.fingerprint, variants))) == len(variants)


@pytest.mark.parametrize(
  ("name", "message"),
  [
    ("net.safetensors", "weights without the network"),
    ("net.pkl", "not a kind of model"),
    ("saved/saved_model.pb", "SavedModel"),
    ("work/models/resistant/model.json", "such as .*models/resistant"),
  ],
)
def test_other_files_get_advice(name, message, tmp_path):
  (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
  (tmp_path / name).write_text(json.dumps({}))
  with pytest.raises(_errors.InputError, match=message):
    models.load(tmp_path / name.partition("/")[0])


@pytest.mark.parametrize(
  ("name", "message"),
  [
    ("missing.keras", "does not exist"),
    ("timm/resnet18.a1_in1k", "hf:NAME"),
    ("lenet5", "without weights"),
    ("lenet6", "Did you mean lenet"),
    ("my_model:predict", "takes no arguments"),
    ("my_model:biuld", "Did you mean build"),
  ],
)
def test_other_names_get_advice(plugin, name, message):
  with pytest.raises(_errors.InputError, match=message):
    load(name)


def test_a_new_format_needs_only_a_row(tmp_path, monkeypatch):
  def read(path, shape):
    kernel = np.load(path)
    return models.wrap(lambda x: x.mean((1, 2)) @ kernel, shape)

  row = _formats.Format("npy", _formats.Files(read, "a kernel (.npy)", (".npy",)))
  monkeypatch.setattr(_formats, "FORMATS", (row, *_formats.FORMATS))
  np.save(tmp_path / "m.npy", 2 * np.eye(3, dtype="f"))
  logits = load(tmp_path / "m.npy")(IMAGES)
  np.testing.assert_allclose(logits, 2 * IMAGES.mean((1, 2)), atol=1e-6)
  with pytest.raises(_errors.InputError, match=r"such as .*m\.npy"):
    load(tmp_path)
  (tmp_path / "m.xyz").touch()
  with pytest.raises(_errors.InputError, match=r"a kernel \(\.npy\), a Keras file"):
    load(tmp_path / "m.xyz")


@pytest.mark.slow
def test_no_framework_is_imported_before_it_is_needed():
  extras = {"keras", "torch", "h5py", "huggingface_hub", "safetensors"}
  code = f"import sys, twinfuzz_jax.models; print(*{extras} & sys.modules.keys())"
  assert not subprocess.check_output([sys.executable, "-c", code]).strip()


def test_missing_keras_gets_the_install_line(tmp_path, monkeypatch):
  monkeypatch.setitem(sys.modules, "keras", None)
  (tmp_path / "m.keras").touch()
  with pytest.raises(_errors.InputError, match="pip install 'keras"):
    models.load(tmp_path / "m.keras")
