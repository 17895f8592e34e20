"""Imported models and folders of pictures, through the command line."""

import csv
import json
import pathlib
import re

import numpy as np
import pytest
from commands import BRIEF_FUZZERS, results, twinfuzz
from PIL import Image

from twinfuzz_jax import data, models

ROOT = pathlib.Path(__file__).parents[2]
CLASSES = ("bag", "sandal", "trouser")
QUICK = ("--epochs=1", "--retrain_epochs=1", "--num_cases=16", "--attacks=fgsm")
QUICK += ("--harden_epochs=1",)
LINEN = """
import flax.linen as nn
import jax


class Net(nn.Module):
  @nn.compact
  def __call__(self, x):
    return nn.Dense(3)(nn.relu(nn.Conv(2, (3, 3), 2)(x)).reshape(len(x), -1))


def model():
  return Net(), Net().init(jax.random.key(0), jax.numpy.zeros((1, 16, 16, 1)))
"""


@pytest.fixture
def photos(tmp_path, monkeypatch):
  """Works in a folder where photos/ holds three classes of 28-pixel pictures."""
  monkeypatch.chdir(tmp_path)
  train = data.load(train_size=400).train
  for name, label in zip(CLASSES, (8, 5, 1), strict=True):
    (tmp_path / "photos" / name).mkdir(parents=True)
    for i, image in enumerate(train.images[train.labels == label][:25]):
      pixels = np.round(image[..., 0] * 255).astype(np.uint8)
      Image.fromarray(pixels).save(tmp_path / "photos" / name / f"{i}.png")
  return "--dataset=photos"


@pytest.mark.slow
def test_a_keras_model_goes_in_and_comes_back(photos):
  from twinfuzz_jax.models._formats.keras import _keras_files

  with _keras_files.jax_backend():
    keras = pytest.importorskip("keras")
  keras.utils.set_random_seed(0)
  layers = [keras.Input((16, 16, 3)), keras.layers.Conv2D(2, 3, 2, activation="relu")]
  layers += [keras.layers.Flatten(), keras.layers.Dense(3, activation="softmax")]
  keras.Sequential(layers).save("mine.keras")
  flags = (photos, "--model=mine.keras", "--mean=0.5", "--std=0.25", "--workdir=w")
  printed = twinfuzz("run", *flags, *QUICK, '--fuzzer_args={"agreement": false}')
  assert "bag, sandal, trouser" in printed.err

  with open("w/faults.csv") as file:
    rows = list(csv.DictReader(file))
  assert rows
  assert all(row["source"].startswith(row["label"] + "/") for row in rows)
  hardened, images = (
    models.load("w/models/hardened"),
    np.load("w/cases.npz")["images"],
  )
  assert (hardened.mean, hardened.class_names) == ((0.5,), CLASSES)
  theirs = keras.saving.load_model("w/models/hardened/model.keras")(
    (images - 0.5) / 0.25
  )
  np.testing.assert_allclose(theirs, keras.ops.softmax(hardened(images)), atol=1e-5)

  twinfuzz(
    "evaluate", photos, "--model=w/models/hardened", "--attacks=fgsm", "--workdir=x"
  )
  assert (
    results("x")["models"]["model"]["clean"]
    == results("w")["models"]["hardened"]["clean"]
  )


@pytest.mark.slow
def test_the_pages_pytorch_example_runs(photos):
  torch = pytest.importorskip("torch")
  nn = torch.nn
  torch.manual_seed(0)
  parts = nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
  model = nn.Sequential(*parts, nn.Flatten(), nn.Linear(4, 3))
  page = (ROOT / "docs/own-model.md").read_text()
  export, restore = re.findall("```python\n(.*?)```", page, re.S)[:2]
  exec(export.replace("224", "20"), {"model": model})
  twinfuzz("run", photos, "--model=model.pt2", "--workdir=runs/mine", *QUICK)
  exec(restore, {"model": model})
  images = np.random.default_rng(0).random((2, 20, 20, 3), np.float32)
  theirs = model(torch.tensor(images).permute(0, 3, 1, 2)).detach()
  np.testing.assert_allclose(
    models.load("runs/mine/models/retrained")(images), theirs, atol=1e-5
  )


@pytest.mark.slow
def test_a_model_from_code_asks_for_its_name_again(photos):
  pathlib.Path("linen_net.py").write_text(LINEN)
  flags = (photos, "--model=linen_net:model", "--workdir=w")
  assert "--image_size" in twinfuzz("retrain", *flags, "--cases=none", code=2).err
  twinfuzz("retrain", *flags, "--cases=none", "--image_size=16x16x1")
  twinfuzz("evaluate", "--workdir=w", "--attacks=fgsm")
  assert results("w")["models"]["control"]["transfer_set"]["source"] == "model"

  again = (
    "evaluate",
    photos,
    "--model=w/models/control",
    "--attacks=fgsm",
    "--workdir=x",
  )
  assert "--definition" in twinfuzz(*again, code=2).err
  twinfuzz(*again, "--definition=linen_net:model")
  assert (
    results("x")["models"]["model"]["clean"]
    == results("w")["models"]["control"]["clean"]
  )


@pytest.mark.slow
def test_other_classes_need_fine_tuning(photos, twins):
  models.save(twins[0].replace(class_names=tuple("abcdefghij")), "ten")
  error = twinfuzz("train", photos, "--model=ten", code=2).err
  assert "--fine_tune" in error
  assert "--class_names" in error
  twinfuzz("train", photos, "--model=ten", "--fine_tune", "--epochs=20", "--workdir=w")
  tuned, test = models.load("w/models/vulnerable"), data.load("photos").test
  assert tuned.class_names == CLASSES
  assert np.mean(tuned(test.images).argmax(1) == test.labels) > 0.8


def test_a_shape_that_does_not_fit_names_the_flag(twins, tmp_path):
  models.save(twins[0], tmp_path / "m")
  np.savez(tmp_path / "d.npz", x=np.zeros((9, 32, 32, 3), np.uint8), y=np.arange(9))
  flags = (
    f"--model={tmp_path}/m",
    f"--dataset={tmp_path}/d.npz",
    f"--workdir={tmp_path}/w",
  )
  assert "--image_size=28x28x1" in twinfuzz("evaluate", *flags, code=2).err
  twinfuzz("evaluate", *flags, "--image_size=28x28x1", "--attacks=fgsm")
  assert results(tmp_path / "w")["models"]["model"]["sizes"]["clean"] == 9


@pytest.mark.slow
def test_wrong_preprocessing_gets_a_warning(twins, tmp_path):
  models.save(twins[0], tmp_path / "m")
  flags = (f"--model={tmp_path}/m", "--attacks=fgsm", "--test_size=50")
  assert (
    "near chance" not in twinfuzz("evaluate", *flags, f"--workdir={tmp_path}/a").err
  )
  wrong = twinfuzz("evaluate", *flags, "--std=255", f"--workdir={tmp_path}/b")
  assert "near chance" in wrong.err


def saved_import(kind):
  """Writes a small untrained model for `photos`; returns its file."""
  if kind == "keras":
    from twinfuzz_jax.models._formats.keras import _keras_files

    with _keras_files.jax_backend():
      keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    layers = [keras.Input((16, 16, 1)), keras.layers.Conv2D(2, 3, 2, activation="relu")]
    keras.Sequential([*layers, keras.layers.Flatten(), keras.layers.Dense(3)]).save(
      "m.keras"
    )
    return "m.keras"
  torch = pytest.importorskip("torch")
  torch.manual_seed(0)
  nn = torch.nn
  model = nn.Sequential(
    nn.Conv2d(1, 2, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(98, 3)
  )
  torch.export.save(torch.export.export(model, (torch.zeros(1, 1, 16, 16),)), "m.pt2")
  return "m.pt2"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["keras", "torch"])
def test_every_fuzzers_cases_of_an_import_feed_retrain(photos, kind):
  flags = (photos, f"--model={saved_import(kind)}", "--epochs=1", "--eps=0.3")
  twinfuzz("train", *flags, "--workdir=twins")
  # An untrained model's gradient is small, and so are steps in proportion to it.
  longer = {
    "robot": {"step_size": 30, "variant": "code"},
    "adapt": BRIEF_FUZZERS["adapt"] | {"step_size": 30},
  }
  for name, settings in (BRIEF_FUZZERS | longer).items():
    fuzzer = (f"--fuzzer={name}", f"--fuzzer_args={json.dumps(settings)}")
    limits = ("--num_cases=8", "--coverage=nc,kmnc:10")
    twinfuzz("fuzz", "--from=twins", f"--workdir={name}", *fuzzer, *limits)
    twinfuzz("retrain", f"--workdir={name}", "--retrain_epochs=1")
    found = results(name)
    assert found["saved_models"]["retrained"]["cases"] == found["fuzz"]["cases"] > 0
    assert 0 < found["fuzz"]["coverage"]["kmnc:10"]["cases"] < 1
    page = pathlib.Path(name, "report.html").read_text()
    assert ("presumably" in page) == (name in ("cagfuzz", "deephunter"))
