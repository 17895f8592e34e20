"""What makes a stage the same as an earlier one, and which inputs it trusts."""

import json
import pathlib
import shutil

import numpy as np
import pytest
from commands import BRIEF, SMALL, results, twinfuzz
from PIL import Image

from twinfuzz_jax import InputError, data, models

FAST = ("--attacks=fgsm", "--attack_size=20")


@pytest.fixture
def lone(twins, sample, tmp_path, monkeypatch):
  """A trained model, and one split that is also a file of cases."""
  monkeypatch.chdir(tmp_path)
  models.save(twins[0], "model")
  part = sample.test[:100]
  np.savez("set.npz", images=part.images, labels=part.labels)
  return "--model=model", "--dataset=set.npz"


def test_with_no_adversarial_examples_the_twins_are_one_model(tmp_path):
  flags = (*SMALL, *BRIEF, "--adversarial_fraction=0", f"--workdir={tmp_path}")
  said = twinfuzz("train", *flags).err
  assert "Copying the resistant model" in said and "Crafting" not in said
  weak, strong = (
    tmp_path / f"models/{n}/weights.npz" for n in ("vulnerable", "resistant")
  )
  np.testing.assert_equal(dict(np.load(weak)), dict(np.load(strong)))


def test_cases_that_are_the_data_keep_their_labels(lone, twins, sample):
  twinfuzz("evaluate", *lone, "--cases=set.npz", *FAST, "--workdir=w")
  right = twins[0](sample.test.images[:100]).argmax(1) == sample.test.labels[:100]
  assert results("w")["models"]["model"]["clean"] == pytest.approx(right.mean())
  twinfuzz("evaluate", "--workdir=w", "--attacks=fgsm", "--attack_size=10")
  assert [e["sizes"]["white_box"] for e in results("w")["evaluations"]] == [20, 10]


@pytest.mark.slow
def test_a_selection_is_told_by_its_kind_of_size_and_its_budget(lone, sample):
  np.savez("cases.npz", images=sample.train.images[:9], labels=sample.train.labels[:9])
  flags = ("retrain", *lone, "--cases=cases.npz", "--retrain_epochs=1", "--workdir=w")
  twinfuzz(*flags, "--select_size=1")
  assert "is 1.0 but was 1" in twinfuzz(*flags, "--select_size=1.0", code=2).err
  assert "--eps is 0.2" in twinfuzz(*flags, "--eps=0.2", code=2).err


@pytest.mark.slow
def test_a_corrected_label_leaves_the_held_out_fifth_as_it_is(lone):
  twinfuzz("retrain", *lone, "--cases=none", "--retrain_epochs=1", "--workdir=w")
  score = ("evaluate", "--model=w/models/control", "--dataset=set.npz", *FAST)
  assert "flatter" not in twinfuzz(*score, "--workdir=same").err
  arrays = dict(np.load("set.npz"))
  arrays["labels"][arrays["labels"].argmin()] = 9
  np.savez("set.npz", **arrays)
  assert "flatter" not in twinfuzz(*score, "--workdir=corrected").err
  same, corrected = (results(name)["data"]["test"] for name in ("same", "corrected"))
  assert same == corrected == len(data.load("set.npz").test) < len(arrays["labels"])


def test_pictures_that_a_model_learnt_are_known_by_either_hash(lone, twins, sample):
  for i, image in enumerate(np.uint8(255 * sample.test.images[:50, ..., 0])):
    (folder := pathlib.Path("photos", str(i % 10))).mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(folder / f"{i}.png")
  for on_demand in (False, True):
    source = data.load("photos", on_demand=on_demand).train.source
    models.save(twins[0], "model", trained_on=[source])
    flags = ("--dataset=photos", "--attacks=none", "--test_size=30")
    twinfuzz("evaluate", lone[0], *flags, f"--workdir={on_demand}")
    assert results(str(on_demand))["evaluations"][0]["sizes"]["clean"] == 10


def test_cases_in_another_class_order_are_refused(lone):
  flags = ("--fuzzer=none", "--seed_attack=none", "--num_cases=16")
  twinfuzz("fuzz", *lone, *flags, "--workdir=w")
  arrays = dict(np.load("w/cases.npz"))
  np.savez("other.npz", **arrays | {"labels": 9 - arrays["labels"]})
  assert "another order" in twinfuzz("retrain", *lone, "--cases=other.npz", code=2).err


def test_saving_never_replaces_another_tools_model(lone, twins, tmp_path):
  shutil.copytree("model", "theirs")
  (tmp_path / "theirs/model.json").write_text(json.dumps({"format": "layers-model"}))
  with pytest.raises(InputError, match="is not a model"):
    models.save(twins[1], "theirs")
  models.save(twins[1], "model")
