"""A written-back file says what it was trained on, wherever it is copied."""

import json
import shutil
import zipfile

import jax
import numpy as np
import pytest
from zoo_references import assert_close

from twinfuzz_jax import _errors, models
from twinfuzz_jax.models._formats.hub import _hub
from twinfuzz_jax.models._formats.keras import _keras_files
from twinfuzz_jax.models._zoo import _builtin

SHAPE = (4, 4, 1)
IMAGES = np.random.default_rng(0).random((2, *SHAPE), np.float32)
SOURCES = ["0123abcd", "files:4567:é" + "x" * 200]


def keras_library():
  with _keras_files.jax_backend():
    return pytest.importorskip("keras", minversion="3")


def keras_model(*first):
  keras = keras_library()
  dense = keras.layers.Dense(3, kernel_initializer="identity")
  return keras.Sequential([keras.Input(SHAPE), *first, keras.layers.Flatten(), dense])


def with_lambda():
  return keras_model(keras_library().layers.Lambda(lambda x: 2 * x))


def onnx_file(path):
  onnx = pytest.importorskip("onnx")
  helper, kernel = onnx.helper, np.eye(16, 3, dtype=np.float32)
  graph = helper.make_graph(
    [
      helper.make_node("Flatten", ["x"], ["h"]),
      helper.make_node("MatMul", ["h", "w"], ["y"]),
    ],
    "test",
    [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["N", 1, 4, 4])],
    [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["N", 3])],
    [onnx.numpy_helper.from_array(kernel, "w")],
  )
  opsets = [helper.make_opsetid("", 18)]
  model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
  helper.set_model_props(model, {"author": "someone"})
  onnx.save(model, path)


def torch_file(path):
  torch = pytest.importorskip("torch")
  module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 3)).eval()
  torch.export.save(torch.export.export(module, (torch.zeros(2, 1, 4, 4),)), path)


def in_keras(path):
  if path.suffix == ".h5":
    with pytest.importorskip("h5py").File(path) as file:
      text = file.attrs["twinfuzz_jax"]
  else:
    with zipfile.ZipFile(path) as archive:
      text = json.loads(archive.read("metadata.json"))["twinfuzz_jax"]
  return keras_library().saving.load_model(path, compile=False)(IMAGES), text


def in_onnx(path):
  pytest.importorskip("onnx").checker.check_model(path)  # It refuses a repeated key.
  session = pytest.importorskip("onnxruntime").InferenceSession(path)
  metadata = session.get_modelmeta().custom_metadata_map
  assert metadata["author"] == "someone"
  (logits,) = session.run(None, {"x": IMAGES.transpose(0, 3, 1, 2)})
  return logits, metadata["twinfuzz_jax"]


def in_torch(path):
  torch, extra = pytest.importorskip("torch"), {"twinfuzz_jax": ""}
  module = torch.export.load(path, extra_files=extra).module()
  logits = module(torch.tensor(IMAGES.transpose(0, 3, 1, 2)))
  return logits.detach().numpy(), extra["twinfuzz_jax"]


# By suffix: what writes such a file, and what gives its logits and mark in its own way.
FILES = {
  "keras": (lambda path: keras_model().save(path), in_keras),
  "h5": (lambda path: keras_model().save(path), in_keras),
  "onnx": (onnx_file, in_onnx),
  "pt2": (torch_file, in_torch),
}


@pytest.fixture(scope="module", params=FILES)
def saved(request, tmp_path_factory):
  """A model, and its written-back file in a folder that was saved with `SOURCES`."""
  folder, suffix = tmp_path_factory.mktemp("mark"), request.param
  FILES[suffix][0](folder / f"mine.{suffix}")
  model = models.load(folder / f"mine.{suffix}")
  assert models.trained_on(folder / f"mine.{suffix}") == []
  models.save(model, folder / "out", trained_on=iter(SOURCES))
  return model, folder / f"out/model.{suffix}"


def test_a_copy_keeps_its_mark_and_its_fingerprint(saved, tmp_path):
  model, file = saved
  assert models.trained_on(shutil.copy(file, tmp_path / "no suffix")) == SOURCES
  models.save(model, tmp_path / "plain")
  assert models.trained_on(tmp_path / "plain" / file.name) == []
  names = (file, file.parent, tmp_path / "plain" / file.name, tmp_path / "plain")
  assert len({models.fingerprint(models.load(name)) for name in names}) == 1


def test_a_new_mark_replaces_the_old_and_the_framework_reads_it(saved, tmp_path):
  model, file = saved
  marked = models.load(file)
  models.save(marked, tmp_path / "new", trained_on=["other"])
  logits, text = FILES[file.suffix[1:]][1](tmp_path / "new" / file.name)
  assert json.loads(text) == ["other"]
  assert_close(np.asarray(logits), model(IMAGES))
  models.save(marked, tmp_path / "none")
  assert models.trained_on(tmp_path / "none" / file.name) == []


def test_a_damaged_file_gives_nothing_or_is_named(saved, tmp_path):
  content, path = saved[1].read_bytes(), tmp_path / "damaged"
  cuts = np.linspace(0, len(content) - 1, 40, dtype=int)
  noise = np.random.default_rng(0).bytes(500)
  for damaged in [content[:n] + end for n in cuts for end in (b"", noise)]:
    path.write_bytes(damaged)
    try:
      assert models.trained_on(path) in ([], SOURCES)
    except _errors.InputError as error:
      assert str(path) in str(error)


def test_weights_alone_are_marked_too(tmp_path):
  model = models.load(f"{__name__}:with_lambda")
  models.save(model, tmp_path / "keras", trained_on=SOURCES)
  copy = shutil.copy(tmp_path / "keras/model.weights.h5", tmp_path / "v2.weights.h5")
  assert models.trained_on(copy) == SOURCES
  again = with_lambda()
  again.load_weights(copy)
  assert_close(np.asarray(again(IMAGES)), model(IMAGES))

  torch_file(tmp_path / "mine.pt2")
  model = models.load(tmp_path / "mine.pt2")
  models.save(model, tmp_path / "torch", trained_on=SOURCES)
  copy = shutil.copy(tmp_path / "torch/state_dict.safetensors", tmp_path / "v2")
  assert models.trained_on(copy) == SOURCES
  with pytest.importorskip("safetensors").safe_open(copy, "np") as file:
    assert json.loads(file.metadata()["twinfuzz_jax"]) == SOURCES
    np.testing.assert_array_equal(file.get_tensor("1.bias"), model.params["1.bias"])


def test_a_hub_folder_is_known_without_its_description(tmp_path, monkeypatch):
  hub = pytest.importorskip("huggingface_hub")
  sizes = ("patch_size", "hidden_size", "intermediate_size", "image_size")
  config = {"model_type": "vit", "num_attention_heads": 1, "num_hidden_layers": 1}
  files = {
    "config.json": config | dict.fromkeys(sizes, 4),
    "preprocessor_config.json": {"size": 4},
  }
  network = _hub._network(files, "")
  weights = (_builtin.draw_weights(shapes, 0) for shapes in network.builtin.shapes())
  model = models.Classifier(*weights, network, *_hub._card(network, ""))
  models.save(model, tmp_path, trained_on=SOURCES)
  for name in ("model.json", "weights.npz"):
    (tmp_path / name).unlink()
  monkeypatch.setattr(hub, "hf_hub_download", lambda _, name: str(tmp_path / name))
  for name in (tmp_path, f"hf:{tmp_path}", "hf:me/uploaded"):
    assert models.trained_on(name) == SOURCES
    assert models.fingerprint(models.load(name)) == models.fingerprint(model)


def test_a_description_speaks_only_of_its_own_files(tmp_path):
  onnx_file(tmp_path / "mine.onnx")
  model, folder = models.load(tmp_path / "mine.onnx"), tmp_path / "old"
  other = jax.tree.map(lambda weights: 2 * weights, model)
  models.save(other, folder)  # Without marks, as the first releases wrote it.
  description = json.loads((folder / "model.json").read_text())
  (folder / "model.json").write_text(json.dumps(description | {"trained_on": ["old"]}))
  (tmp_path / "link.onnx").symlink_to(folder / "model.onnx")
  copy = shutil.copy(folder / "model.onnx", folder / "v2.onnx")
  for name in (folder, folder / "model.onnx", copy, tmp_path / "link.onnx"):
    assert models.trained_on(name) == ["old"]
  assert models.trained_on(shutil.copy(tmp_path / "mine.onnx", folder)) == []
  models.save(model, tmp_path / "new", trained_on=SOURCES)
  assert models.trained_on(shutil.copy(tmp_path / "new/model.onnx", folder)) == SOURCES


@pytest.mark.parametrize(
  "foreign",
  [
    "<html>",
    '{"format": "layers-model", "trained_on": ["ImageNet"]}',
    '{"format_version": 1, "source": "camera", "trained_on": ["ImageNet"]}',
    '{"format_version": 99}',
  ],
)
def test_another_tool_s_description_is_ignored(foreign, tmp_path):
  onnx_file(tmp_path / "model.onnx")
  (tmp_path / "model.json").write_text(foreign)
  for name in (tmp_path, tmp_path / "model.onnx", tmp_path / "gone.onnx", "lenet1"):
    assert models.trained_on(name) == []


@pytest.mark.parametrize("text", ["", "{}", "[1]", "[" * 10**5], ids=len)
def test_a_mark_of_another_form_is_an_error(text, tmp_path):
  save = pytest.importorskip("safetensors.numpy").save_file
  save({"w": np.zeros(1)}, tmp_path / "m", metadata={"twinfuzz_jax": text})
  with pytest.raises(_errors.InputError, match="m: it is truncated, damaged"):
    models.trained_on(tmp_path / "m")
