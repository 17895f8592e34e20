import dataclasses
import json
import shutil
import sys
import warnings

import jax
import numpy as np
import pytest
from PIL import Image
from zoo_references import assert_close, images_for, library, torch_logits

from twinfuzz_jax import _errors, _resize, models
from twinfuzz_jax.models import _finetune
from twinfuzz_jax.models._formats.hub import _hub, _libraries
from twinfuzz_jax.models._zoo import _builtin

safetensors_numpy = pytest.importorskip("safetensors.numpy")

PETS = ("cat", "dog, small", "émeu")
VIT = {
  "model_type": "vit",
  "image_size": 8,
  "patch_size": 4,
  "hidden_size": 12,
  "num_attention_heads": 3,
  "intermediate_size": 20,
  "num_hidden_layers": 2,
}
RESNET = {
  "architecture": "resnet18",
  "num_classes": 1000,
  "pretrained_cfg": {
    "tag": "a1_in1k",
    "input_size": [3, 32, 32],
    "interpolation": "bicubic",
    "crop_pct": 0.95,
    "mean": [0.4, 0.5, 0.6],
    "std": [0.2, 0.3, 0.4],
  },
}
FLAT = {"architecture": "resnet18", **RESNET["pretrained_cfg"]}  # As in older files.


def write_checkpoint(folder, files):
  """A folder with random weights, made without the reference libraries."""
  network = _hub._network(files, folder)
  network.save(folder, *(_builtin.draw_weights(s, 0) for s in network.builtin.shapes()))
  return folder


def edit(path, **changes):
  path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def shake(module):
  """Moves every tensor, so that no bias or statistic is neutral."""
  torch = pytest.importorskip("torch")
  torch.manual_seed(0)
  for tensor in module.state_dict().values():
    if tensor.is_floating_point():
      tensor += 0.3 * torch.rand_like(tensor) / max(tensor[0].numel() / 50, 1)
  return module


def retrained(classifier):
  def move(a):
    noise = np.random.default_rng(a.size).random(a.shape, np.float32)
    return np.asarray(a) * (0.9 + 0.2 * noise)

  return jax.tree.map(move, classifier)


@pytest.fixture
def vit(tmp_path):
  files = {"config.json": dict(VIT), "preprocessor_config.json": {"size": 8}}
  return write_checkpoint(tmp_path / "vit", files)


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
  return write_checkpoint(tmp_path_factory.mktemp("resnet"), {"config.json": RESNET})


@pytest.fixture
def fake_hub(monkeypatch):
  """Repositories by name, served from local folders."""
  hub = pytest.importorskip("huggingface_hub")
  folders = {}

  def download(repository, name):
    if repository not in folders:
      raise hub.errors.LocalEntryNotFoundError("no connection")
    if not (folders[repository] / name).exists():
      raise hub.errors.EntryNotFoundError(name)
    return str(folders[repository] / name)

  monkeypatch.setattr(hub, "hf_hub_download", download)
  monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_: None)
  return folders


def in_timm(folder, images):
  module = library("timm").create_model(f"local-dir:{folder}", pretrained=True)
  settings = module.pretrained_cfg
  assert tuple(settings["input_size"][1:]) == images.shape[1:3]
  return torch_logits(module, images, settings["mean"], settings["std"])


def in_transformers(folder, images):
  transformers = library("transformers")
  module, report = transformers.ViTForImageClassification.from_pretrained(
    folder, output_loading_info=True
  )
  assert not any(report.values())
  processor = transformers.AutoImageProcessor.from_pretrained(folder)
  return torch_logits(module, images, processor.image_mean, processor.image_std)


def check_write_back(classifier, shape, folder, reference):
  tuned = _finetune.with_new_classes(classifier, PETS, input_shape=shape)
  tuned = retrained(tuned)
  models.save(tuned, folder)
  images = images_for(tuned)
  assert_close(tuned(images), reference(folder, images))
  for again in (models.load(folder), _hub.load(folder)):
    assert jax.tree.structure(again) == jax.tree.structure(tuned)
    np.testing.assert_array_equal(again(images), tuned(images))


@pytest.mark.slow
def test_a_vit_from_transformers_comes_in_and_goes_back(tmp_path):
  transformers = library("transformers")
  settings = {k: v for k, v in VIT.items() if k != "model_type"}
  config = transformers.ViTConfig(**settings, num_labels=5)
  shake(transformers.ViTForImageClassification(config)).save_pretrained(tmp_path)
  processor = {
    "image_processor_type": "ViTImageProcessor",
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.2, 0.3, 0.4],
  }
  (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
  classifier = _hub.load(tmp_path)
  images = images_for(classifier)
  assert_close(classifier(images), in_transformers(tmp_path, images))
  check_write_back(classifier, (12, 16, 3), tmp_path / "out", in_transformers)
  labels = transformers.AutoConfig.from_pretrained(tmp_path / "out").id2label
  assert tuple(labels.values()) == PETS


def test_a_resnet_from_timm_comes_in_and_goes_back(tmp_path):
  timm = library("timm")
  module = shake(timm.create_model("resnet18", num_classes=5))
  module.pretrained_cfg["input_size"] = (3, 40, 40)
  timm.models._hub.save_for_hf(module, tmp_path, safe_serialization=True)
  classifier = _hub.load(tmp_path)
  assert classifier.class_names == tuple("01234")
  images = images_for(classifier)
  assert_close(classifier(images), in_timm(tmp_path, images))
  check_write_back(classifier, (33, 33, 3), tmp_path / "out", in_timm)


@pytest.mark.slow
@pytest.mark.parametrize(
  "name",
  ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "google/vit-base-patch16-224"],
)
def test_published_models_match_their_libraries(name, tmp_path):
  is_timm = name.startswith("timm")
  reference = library("timm" if is_timm else "transformers")
  try:
    for file in ("config.json", "model.safetensors"):
      _hub._download(name, file)
  except _errors.InputError as error:
    pytest.skip(str(error))
  classifier = _hub.load(name)
  assert classifier.input_shape == (224, 224, 3)
  assert classifier.class_names[:3] == ("tench", "goldfish", "great white shark")
  assert len(set(classifier.class_names)) == 1000

  # Each library prepares the picture itself, which checks our preprocessing too.
  coarse = np.random.default_rng(0).integers(0, 256, (6, 6, 3), np.uint8)
  picture = Image.fromarray(coarse).resize((300, 300), Image.Resampling.BICUBIC)
  if is_timm:
    module = reference.create_model(f"hf-hub:{name}", pretrained=True)
    settings = reference.data.resolve_model_data_config(module)
    inputs = reference.data.create_transform(**settings)(picture)[None]
  else:
    module = reference.ViTForImageClassification.from_pretrained(name)
    processor = reference.AutoImageProcessor.from_pretrained(name)
    inputs = processor(picture, return_tensors="pt").pixel_values
  inputs = inputs.numpy().transpose(0, 2, 3, 1)
  resize = classifier.resize
  side = int(224 / resize.crop_fraction)
  start = round((side - 224) / 2)
  scaled = picture.resize((side, side), Image.Resampling[resize.interpolation.upper()])
  pixels = np.asarray(scaled)[start : start + 224, start : start + 224] / 255
  images = (inputs * classifier.std + classifier.mean).astype(np.float32)
  np.testing.assert_allclose(images[0], pixels, atol=1.01 / 255)

  logits = classifier(images)
  assert_close(logits, torch_logits(module, inputs))
  models.save(classifier, tmp_path)
  assert_close(logits, (in_timm if is_timm else in_transformers)(tmp_path, images))


def test_position_embeddings_are_resampled_as_in_pytorch(vit):
  torch = pytest.importorskip("torch")
  old = _hub.load(vit)
  new = _finetune.with_new_classes(old, 3, input_shape=(12, 20, 3))
  before, after = (np.array(m.params["positions"][0]) for m in (old, new))
  grid = torch.tensor(before[1:].T.reshape(1, 12, 2, 2))
  grid = torch.nn.functional.interpolate(grid, (3, 5), mode="bicubic", antialias=True)
  assert_close(after[1:], grid.numpy().reshape(12, 15).T)
  np.testing.assert_array_equal(after[0], before[0])
  with pytest.raises(_errors.InputError, match=r"patches of 4 pixels.*multiple"):
    _finetune.with_new_classes(old, 3, input_shape=(10, 10, 3))


@pytest.mark.parametrize(
  "resize",
  [
    _resize.Resize("crop", 0.8, "bicubic"),
    _resize.Resize("stretch"),
    _resize.Resize("stretch", 0.8, "lanczos"),
  ],
)
def test_changed_preprocessing_reaches_the_write_back(vit, resnet, tmp_path, resize):
  edit(vit / "config.json", torch_dtype="float16")
  numbered = shutil.copytree(resnet, tmp_path / "resnet")
  edit(numbered / "config.json", label_names=[f"class {i}" for i in range(1000)])
  for folder in (vit, numbered):
    changed = _hub.load(folder).replace(mean=(0.1,), std=(0.2, 0.3, 0.4), resize=resize)
    models.save(_hub.synced(changed), tmp_path / "out")
    again = _hub.load(tmp_path / "out")
    assert (again.mean, again.std) == ((0.1,) * 3, changed.std)
    rounding = "down" if folder == vit and resize.crop_fraction < 1 else "nearest"
    assert again.resize == dataclasses.replace(resize, rounding=rounding)
    assert "float16" not in (tmp_path / "out/config.json").read_text()


@pytest.mark.slow
def test_transformers_crops_as_the_write_back_says(vit, tmp_path):
  changed = _hub.load(vit).replace(resize=_resize.Resize("crop", 0.5, "bicubic"))
  models.save(_hub.synced(changed), tmp_path / "out")
  processors = library("transformers").AutoImageProcessor
  pixels = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)
  inputs = processors.from_pretrained(tmp_path / "out")(Image.fromarray(pixels))
  centre = pixels[4:12, 8:16].transpose(2, 0, 1) / 127.5 - 1
  assert_close(np.asarray(inputs.pixel_values[0]), centre)


def test_a_processor_without_scaling_is_folded_into_mean_and_std(vit):
  edit(vit / "preprocessor_config.json", do_rescale=False, image_mean=51, image_std=255)
  classifier = _hub.load(vit)
  assert (classifier.mean, classifier.std) == ((0.2,), (1.0,))
  (vit / "preprocessor_config.json").unlink()
  with pytest.warns(UserWarning, match="`mean=`"):
    assert _hub.load(vit).mean == (0.5,)


@pytest.mark.parametrize("dtype", [np.float16, jax.numpy.bfloat16])
def test_half_precision_weights_become_float32(vit, dtype):
  exact = _hub.load(vit)
  path = vit / "model.safetensors"
  tensors = {k: v.astype(dtype) for k, v in safetensors_numpy.load_file(path).items()}
  safetensors_numpy.save_file(tensors, path)
  for key, value in _hub.load(vit).params.items():
    assert value.dtype == np.float32
    np.testing.assert_allclose(value, exact.params[key], rtol=1e-2, atol=1e-6)


def test_imagenet_labels_are_shortened_and_stay_distinct():
  labels = ["tench, Tinca tinca", "crane", "maillot, tank suit", "crane"]
  expected = ("tench", "crane (1)", "maillot", "crane (3)")
  assert _libraries.short_names(labels) == expected


def test_timm_models_borrow_imagenet_names(fake_hub, resnet, tmp_path):
  fake_hub["timm/net"] = resnet
  with pytest.warns(UserWarning, match="numbered"):
    assert _hub.load("timm/net").class_names[:2] == ("0", "1")
  labels = {i: f"thing {i}, synonym" for i in range(1000)} | {0: "tench, fish"}
  (tmp_path / "config.json").write_text(json.dumps({"id2label": labels}))
  fake_hub["google/vit-base-patch16-224"] = tmp_path
  named = _hub.load("timm/net")
  assert named.class_names[:2] == ("tench", "thing 1")
  with pytest.warns(UserWarning, match="numbered"):
    _hub.load(resnet)  # A folder downloads nothing.
  models.save(named, tmp_path / "out")
  with warnings.catch_warnings(action="error", category=UserWarning):
    assert _hub.load(tmp_path / "out").network == named.network


@pytest.mark.parametrize(
  ("config", "expected"),
  [
    (RESNET | {"label_names": {"1": "cat", "0": "dog", "2": "ant"}}, "dog cat ant"),
    (RESNET | {"label_names": {"2": "ant", "0": "dog"}}, "dog 1 ant"),
    (FLAT | {"labels": ["dog", "cat", "ant"]}, "dog cat ant"),
  ],
)
def test_timm_s_class_names_are_read_in_each_form(config, expected):
  def in_timm(config):
    parsed = library("timm").models._hub._parse_model_cfg(json.loads(config), {})[0]
    info = library("timm").data.CustomDatasetInfo(parsed["label_names"])
    return tuple(
      info.index_to_label_name(i) if info.has_label(i) else str(i) for i in range(3)
    )

  config = config | {"num_classes": 3}
  network = _hub._network({"config.json": config}, "")
  card = _hub._card(network, "")
  assert card.class_names == tuple(expected.split()) == in_timm(json.dumps(config))
  renamed = _hub.described(network, card._replace(class_names=PETS))
  assert in_timm(json.dumps(json.loads(renamed.files)["config.json"])) == PETS


def test_refused_preprocessing_has_a_remedy_and_spares_a_model_folder(vit, tmp_path):
  model = models.load(vit)
  models.save(model, tmp_path / "out")
  for folder in (vit, tmp_path / "out"):
    edit(folder / "preprocessor_config.json", do_center_crop=True, crop_size=12)
  assert models.load(tmp_path / "out").resize == model.resize
  models.save(models.load(tmp_path / "out"), tmp_path / "again")
  assert _hub.load(tmp_path / "again").resize == model.resize
  with pytest.raises(_errors.InputError, match=r"vit: Its .*do_center_crop and do_pad"):
    models.load(vit)
  edit(vit / "preprocessor_config.json", do_center_crop=False)
  assert models.load(vit).resize == model.resize


def test_a_folder_needs_no_hub_client(vit, monkeypatch):
  monkeypatch.setitem(sys.modules, "huggingface_hub", None)
  assert _hub.load(vit).source_format == "hub"
  with pytest.raises(_errors.InputError, match="pip install huggingface_hub safet"):
    _hub.load("timm/net")
  monkeypatch.setitem(sys.modules, "safetensors", None)
  with pytest.raises(_errors.InputError, match="needs safetensors"):
    _hub.load(vit)


def test_missing_repositories_and_files_are_named(fake_hub, vit):
  with pytest.raises(_errors.InputError, match=r"me/vit from the hub \(no connection"):
    _hub.load("me/vit")
  fake_hub["me/vit"] = vit
  assert _hub.load("me/vit").network == _hub.load(vit).network
  (vit / "model.safetensors").rename(vit / "pytorch_model.bin")
  for name in ("me/vit", vit):
    with pytest.raises(_errors.InputError, match=r"no model\.safetensors\. Pickled"):
      _hub.load(name)
  (vit / "config.json").unlink()
  with pytest.raises(_errors.InputError, match=r"me/vit has no config\.json"):
    _hub.load("me/vit")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize(
  "damage", [lambda b: b[:-9], lambda _: b"<html>Sign in</html>"]
)
def test_damaged_files_are_named(vit, name, damage):
  (vit / name).write_bytes(damage((vit / name).read_bytes()))
  with pytest.raises(_errors.InputError, match=f"{name}: it is truncated"):
    _hub.load(vit)


@pytest.mark.parametrize(
  ("changes", "message"),
  [
    ({"model_type": "swin"}, "(?s)is a swin.*torch.export"),
    ({"architectures": ["ViTModel"]}, "is a ViTModel"),
    ({"hidden_act": "relu"}, "sets hidden_act"),
    ({"architecture": "resnet50d"}, "is a resnet50d"),
    (RESNET | {"model_args": {"output_stride": 8}}, "sets output_stride"),
    (RESNET | {"global_pool": "max"}, "pools by 'max'"),
    (RESNET | {"num_classes": 0}, "no classifier head"),
    (RESNET | {"label_names": {"1000": "one too many"}}, "not those of 1000 classes"),
    ({"num_hidden_layers": 10**9}, "over 256 layers"),
    ({"num_attention_heads": 5}, "does not describe"),
    ({"hidden_size": None}, "does not describe"),
    ({"num_hidden_layers": 3}, "lacks 16 tensors"),
    ({"num_hidden_layers": 1}, "16 more tensors"),
    ({"intermediate_size": 24}, "intermediate.dense.* unexpected shape"),
  ],
)
def test_other_models_are_refused_with_the_cause(vit, changes, message):
  edit(vit / "config.json", **changes)
  with pytest.raises(_errors.InputError, match=message):
    _hub.load(vit)
