"""The pixels that a hub model is given, against timm's and transformers' own."""

import json

import numpy as np
import pytest
from PIL import Image
from zoo_references import library

from twinfuzz_jax import _errors, _resize, data
from twinfuzz_jax.models._formats.hub import _preprocessing

SIZES = [(50, 50), (21, 34), (91, 40), *((40, width) for width in range(41, 49))]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
  folder, rng = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
  for i, size in enumerate(SIZES):
    Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)).save(
      folder / f"{i:02}.png"
    )
  return folder


def assert_same_inputs(pictures, steps, theirs):
  """`theirs` takes a picture to the network's `[C, H, W]` input."""
  files = sorted(pictures.iterdir())
  expected = np.stack([theirs(Image.open(file)) for file in files]).transpose(
    0, 2, 3, 1
  )
  dataset = data.load(pictures, image_size=expected.shape[1:3], resize=steps.resize)
  ours = (dataset.whole.images - steps.mean) / steps.std
  np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-5)
  return expected.shape[1:]


@pytest.mark.parametrize("size", [(32, 32), (24, 40)])
@pytest.mark.parametrize(
  "inputs",
  [
    {},
    {"crop_pct": None, "interpolation": None, "crop_mode": None},
    {"crop_pct": 0.95, "interpolation": "bilinear", "mean": [0.1, 0.2, 0.3]},
    *({"crop_mode": "squash", "crop_pct": share} for share in (1.0, 0.9, 0.8)),
    *({"interpolation": name} for name in ("nearest", "lanczos", "box", "hamming")),
  ],
  ids=str,
)
def test_pictures_are_prepared_as_in_timm(pictures, inputs, size):
  def in_timm(inputs):
    timm = library("timm").data
    stated = inputs | {"input_size": (3, *size)}
    return timm.create_transform(**timm.resolve_data_config(pretrained_cfg=stated))

  steps = _preprocessing.read_timm(inputs)
  shape = assert_same_inputs(pictures, steps, in_timm(inputs))
  written = _preprocessing.timm_settings(steps, shape)
  assert_same_inputs(pictures, steps, in_timm(written))


def cropping(size, crop, **more):
  return {"do_center_crop": True, "size": size, "crop_size": crop, **more}


@pytest.mark.slow
@pytest.mark.parametrize(
  "processor",
  [
    *(
      {"image_processor_type": f"{n}ImageProcessor"} for n in _preprocessing._PROCESSORS
    ),
    *({"size": 32, "resample": number} for number in range(6)),
    {"size": 32, "do_normalize": False, "rescale_factor": 1 / 127.5},
    {"size": 32, "do_rescale": False, "do_center_crop": None, "crop_size": None},
    {"image_processor_type": "DeiTImageProcessor", "do_center_crop": None},
    {"size": 32, "do_normalize": None},
    {"feature_extractor_type": "DeiTFeatureExtractor", "size": 39, "crop_size": 32},
    {"image_processor_type": "CLIPImageProcessor", "size": 39, "crop_size": 32},
    {"image_processor_type": "BitImageProcessorFast", "size": 32, "crop_size": 32},
    cropping(39, 32),
    cropping({"height": 30, "width": 50}, {"height": 24, "width": 40}),
    cropping({"shortest_edge": 39, "longest_edge": None}, 32),
    cropping({"shortest_edge": 29}, 28),  # 28 / (28 / 29) is under 29.
  ],
  ids=str,
)
def test_pictures_are_prepared_as_in_transformers(pictures, processor, tmp_path):
  def in_transformers(settings):
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    auto = library("transformers").AutoImageProcessor
    prepare = auto.from_pretrained(tmp_path, backend="pil")
    return lambda picture: prepare(picture).pixel_values[0]

  steps = _preprocessing.read_processor(processor)
  shape = assert_same_inputs(pictures, steps, in_transformers(processor))
  written = _preprocessing.processor_settings(steps, shape)
  assert_same_inputs(pictures, steps, in_transformers(written))


def test_a_processor_s_size_survives_its_division():
  for crop, size in ((c, s) for c in range(200, 230) for s in range(c, 300)):
    resize = _preprocessing.read_processor(cropping(size, crop)).resize
    assert _resize.before_crop(resize, (crop, crop)) == (size, size)


@pytest.mark.parametrize("inputs", [{"crop_mode": "border"}, {"crop_pct": 1.15}])
def test_timm_s_borders_are_refused(inputs):
  with pytest.raises(_errors.InputError, match=r"adds a border.*crop_pct is 1"):
    _preprocessing.read_timm(inputs)


@pytest.mark.parametrize(
  ("processor", "message"),
  [
    ({"image_processor_type": "ConvNextImageProcessor"}, "is a ConvNext"),
    ({"do_pad": True, "pad_size": 40}, "pads"),
    (cropping(40, 32, do_resize=False), "without resizing"),
    (cropping(30, 32), "resizes to"),
    (cropping([32, 48], 32), "resizes to"),
    (cropping({"shortest_edge": 40}, [24, 40]), "resizes to"),
    (cropping({"shortest_edge": 40, "longest_edge": 50}, 32), "longest_edge"),
  ],
)
def test_other_processors_are_refused(processor, message):
  with pytest.raises(_errors.InputError, match=f"{message}.*cannot be matched"):
    _preprocessing.read_processor(processor)
