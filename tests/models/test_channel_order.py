"""Models that take their colours as blue, green, red."""

import json

import numpy as np
import pytest

from twinfuzz_jax import _errors, _files, models
from twinfuzz_jax.models import _folder
from twinfuzz_jax.models._formats.keras import _keras_files

SHAPE = (8, 8, 3)
IMAGES = np.random.default_rng(0).random((2, *SHAPE), np.float32)
CAFFE = {
  "channel_order": "bgr",
  "mean": np.array([103.939, 116.779, 123.68]) / 255,
  "std": 1 / 255,
}


@pytest.fixture
def keras():
  with _keras_files.jax_backend():
    return pytest.importorskip("keras", minversion="3")


@pytest.mark.parametrize(
  ("application", "settings"),
  [("resnet50", CAFFE), ("vgg16", CAFFE), ("mobilenet", {"mean": 0.5, "std": 0.5})],
)
def test_the_manuals_settings_match_keras(keras, application, settings, tmp_path):
  model = keras.Sequential([keras.Input(SHAPE), keras.layers.Flatten()])
  expected = getattr(keras.applications, application).preprocess_input(255 * IMAGES)
  models.save(models.wrap(model, **settings), tmp_path)
  written_back = models.load(tmp_path / "model.keras", **settings)
  for classifier in (models.load(tmp_path), written_back):
    np.testing.assert_allclose(classifier(IMAGES), expected.reshape(2, -1), atol=1e-4)


def test_the_order_is_stored_kept_and_overridden(tmp_path):
  rgb = models.create("lenet1", SHAPE, 3)
  models.save(rgb, tmp_path / "rgb")
  models.save(models.load(tmp_path / "rgb", channel_order="bgr"), tmp_path / "bgr")
  bgr = models.load(tmp_path / "bgr")
  np.testing.assert_allclose(bgr(IMAGES), rgb(IMAGES[..., ::-1]), atol=1e-6)
  assert models.with_new_classes(bgr, 5).channel_order == "bgr"
  assert _folder.fingerprint(bgr) != _folder.fingerprint(rgb)
  back = models.load(tmp_path / "bgr", channel_order="rgb")
  assert _folder.fingerprint(back) == _folder.fingerprint(rgb)

  # The first release reads version 1 only, and must not take BGR for RGB.
  assert "channel_order" not in _files.read_json(tmp_path / "rgb/model.json", 1, "")
  with pytest.raises(_errors.InputError, match="Upgrade"):
    _files.read_json(tmp_path / "bgr/model.json", 1, "")

  file = tmp_path / "bgr/model.json"
  file.write_text(json.dumps(json.loads(file.read_text()) | {"channel_order": "grb"}))
  with pytest.raises(_errors.InputError, match="channel order 'grb'"):
    models.load(tmp_path / "bgr")


@pytest.mark.parametrize(
  ("channels", "order", "message"),
  [(1, "bgr", "three colour"), (4, "bgr", "takes 4"), (3, "BGR", "from: rgb, bgr")],
)
def test_an_order_that_cannot_apply_is_refused(channels, order, message):
  def model(x):
    return x[:, 0, :, 0]

  with pytest.raises(_errors.InputError, match=message):
    models.wrap(model, (8, 8, channels), channel_order=order)
  assert models.wrap(model, (8, 8, channels), channel_order="rgb").num_classes == 8
