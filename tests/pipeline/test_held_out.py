"""A model is never scored on pictures that it was trained on here."""

import pathlib
import shlex
import shutil

import numpy as np
import pytest
import threshold
from commands import results, twinfuzz
from PIL import Image

from twinfuzz_jax import data, models


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)


def onnx_model():
  onnx = pytest.importorskip("onnx")
  helper, weights = onnx.helper, np.tile([-0.1, 0.1], (64, 1))
  graph = helper.make_graph(
    [
      helper.make_node("Flatten", ["x"], ["h"]),
      helper.make_node("Gemm", ["h", "w", "b"], ["y"]),
    ],
    "test",
    [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["N", 1, 8, 8])],
    [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["N", 2])],
    [
      onnx.numpy_helper.from_array(np.float32(array), name)
      for name, array in (("w", weights), ("b", [3.2, -3.2]))
    ],
  )
  opsets = [helper.make_opsetid("", 18)]
  onnx.save(helper.make_model(graph, opset_imports=opsets), "v1.onnx")
  return "--model=v1.onnx"


def scored(*flags):
  shutil.rmtree("w", ignore_errors=True)
  twinfuzz("evaluate", *flags, "--attacks=none", "--workdir=w")
  return results("w")["models"]["model"]["sizes"]["clean"]


def test_a_copied_file_is_scored_on_the_fifth_even_after_pictures_are_added():
  photos, original = threshold.pictures(100)[0], onnx_model()
  fifth = len(data.load("photos").test)
  brief = ("--threats=contrast", "--harden_epochs=1")
  twinfuzz("harden", original, photos, *brief, "--workdir=mended")
  shutil.copy("mended/models/hardened/model.onnx", "shipped.onnx")
  assert scored(original, photos) == 100
  assert scored("--model=shipped.onnx", photos) == fifth

  Image.fromarray(np.full((8, 8), 3, np.uint8)).save("photos/dark/new.png")
  assert scored("--model=shipped.onnx", photos) == len(data.load("photos").test)
  assert scored("--model=shipped.onnx", "--test_dataset=photos") == 101
  assert not any("png" in mark for mark in models.trained_on("shipped.onnx"))


def test_a_scan_takes_the_fifth_first():
  flags = (threshold.model(0.5), *threshold.pictures(100), "--threats=low_light")
  fifth = data.load("photos").test
  limit = f"--test_size={len(fifth)}"
  twinfuzz("scan", *flags, limit, "--level=5", "--workdir=w")
  rows = pathlib.Path("w/breaking_points.csv").read_text().splitlines()[1:]
  held_out = {fifth.stored.names[i] for i in fifth.indices}
  assert rows and {row.split(",")[1] for row in rows} <= held_out


def test_a_class_without_test_images_is_named():
  photos = threshold.pictures(60)
  dataset = data.load("photos")
  name = dataset.train.stored.names[dataset.train.indices[0]]
  pathlib.Path("photos/rare").mkdir()
  pathlib.Path("photos", name).rename("photos/rare/0.png")
  trained = models.create("lenet1", (28, 28, 1), ("dark", "light", "rare"))
  models.save(trained, "ours", trained_on=["earlier:by-content"])
  said = twinfuzz("evaluate", "--model=ours", photos[0], "--attacks=none").err
  assert "has no image of" in said and "rare" in said


def test_an_empty_side_stops_only_what_needs_it():
  photos = threshold.pictures(60)[0]
  test = data.load("photos").test
  for row in test.indices:
    pathlib.Path("photos", test.stored.names[row]).unlink()
  assert not data.load("photos").test
  assert scored(onnx_model(), photos) == 60 - len(test)
  said = twinfuzz("run", "--model=lenet1", "--image_size=28", photos, code=2).err
  assert "nothing to test on" in said


BRIEF = ("--threats=contrast", "--harden_epochs=1", "--workdir=mended")
MENDED = "--model=mended/models/hardened"


def refusal(*flags):
  return twinfuzz("evaluate", MENDED, *flags, "--attacks=none", code=2).err


def test_a_set_that_was_learnt_entirely_is_known_after_small_changes():
  photos, other = threshold.pictures(200)[0], threshold.pictures(21, "other")[0]
  twinfuzz("harden", onnx_model(), photos, "--test_dataset=other", *BRIEF)
  pathlib.Path("photos/dark/0000.png").unlink()
  Image.fromarray(np.full((8, 8), 3, np.uint8)).save("photos/dark/new.png")
  assert "on these very images" in refusal(photos)
  assert scored(MENDED, other) == 21
  assert scored(MENDED, "--test_dataset=photos") == 200


def test_a_learnt_folder_is_known_as_another_sets_test_split():
  threshold.pictures(20, "set/train")
  twinfuzz("harden", onnx_model(), threshold.pictures(60, "set/test")[0], *BRIEF)
  assert "on these very images" in refusal("--dataset=set")


def test_all_of_a_set_is_scored_once_when_asked_in_its_own_directory():
  twinfuzz("harden", onnx_model(), threshold.pictures(60)[0], *BRIEF)
  flags = ("evaluate", "--workdir=mended", "--attacks=none")
  for more, images in (
    (["--test_dataset=photos"], 60),
    ([], len(data.load("photos").test)),
  ):
    assert ("flatter" in twinfuzz(*flags, *more).err) == bool(more)
    assert results("mended")["models"]["hardened"]["sizes"]["clean"] == images


def test_the_remedy_of_a_scan_of_all_images_holds_some_out():
  threshold.pictures(20)
  flags = (onnx_model(), "--test_dataset=photos", "--threats=contrast")
  remedy = (
    twinfuzz("scan", *flags).out.split("To mend it: twinfuzz ")[1].splitlines()[0]
  )
  twinfuzz(*shlex.split(remedy), "--harden_epochs=1")
