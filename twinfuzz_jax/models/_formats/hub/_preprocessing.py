"""How timm and transformers prepare a picture: read from their files, and written."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from twinfuzz_jax import _errors, _resize

Settings = dict[str, Any]

# By Pillow's number for each, which transformers stores.
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
_TIMM_DEFAULTS: Settings = {
  "interpolation": "bicubic",
  "crop_pct": 0.875,
  "crop_mode": "center",
  "mean": [0.485, 0.456, 0.406],
  "std": [0.229, 0.224, 0.225],
}
_VIT = {
  **dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True),
  "do_center_crop": False,
  "size": {"height": 224, "width": 224},
  "default_to_square": True,  # Else a lone number is the shorter side.
  "resample": _FILTERS.index("bilinear"),
  "rescale_factor": 1 / 255,
  "image_mean": 0.5,
  "image_std": 0.5,
}
_BEIT = _VIT | {"resample": _FILTERS.index("bicubic"), "crop_size": 224}
_CLIP = _BEIT | {
  "do_center_crop": True,
  "size": {"shortest_edge": 224},
  "default_to_square": False,
  "image_mean": [0.48145466, 0.4578275, 0.40821073],
  "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# The processors that do no more than resize, crop and normalise, and their defaults.
_PROCESSORS = {
  "ViT": _VIT,
  "DeiT": _BEIT | {"do_center_crop": True, "size": {"height": 256, "width": 256}},
  "Beit": _BEIT,
  "Siglip": _BEIT | {"default_to_square": False},
  "Bit": _CLIP,
  "CLIP": _CLIP,
}


class Preprocessing(NamedTuple):
  mean: tuple[float, ...]
  std: tuple[float, ...]
  resize: _resize.Resize


def _unmatched(what: str, change: str) -> _errors.InputError:
  return _errors.InputError(
    f"Its preprocessing {what}, which cannot be matched here. Prepare the pictures "
    "with its own library, up to the model's size, and save them. Then name a local "
    f"copy of the model in whose {change}."
  )


def _floats(values: Any, scale: float = 1.0) -> tuple[float, ...]:
  values = values if isinstance(values, list) else [values]
  return tuple(float(v) / scale for v in values)


def _per_channel(values: Sequence[float], shape: Sequence[int]) -> list[float]:
  return list(values) * (shape[2] // len(values))


def read_timm(inputs: Mapping[str, Any]) -> Preprocessing:
  given = {key: inputs.get(key) or usual for key, usual in _TIMM_DEFAULTS.items()}
  if given["crop_mode"] == "border" or given["crop_pct"] > 1:
    raise _unmatched(
      f"adds a border (crop_mode {given['crop_mode']}, crop_pct {given['crop_pct']})",
      'config.json crop_mode is "center" and crop_pct is 1',
    )
  mode = "stretch" if given["crop_mode"] == "squash" else "crop"
  resize = _resize.Resize(mode, given["crop_pct"], given["interpolation"])
  return Preprocessing(_floats(given["mean"]), _floats(given["std"]), resize)


def timm_settings(steps: Preprocessing, shape: Sequence[int]) -> Settings:
  return {
    "mean": _per_channel(steps.mean, shape),
    "std": _per_channel(steps.std, shape),
    "crop_mode": "center" if steps.resize.mode == "crop" else "squash",
    "crop_pct": steps.resize.crop_fraction,
    "interpolation": steps.resize.interpolation,
  }


def _unmatched_processor(what: str) -> _errors.InputError:
  return _unmatched(
    what,
    'preprocessor_config.json image_processor_type is "ViTImageProcessor", and '
    "do_center_crop and do_pad are false",
  )


def _with_defaults(processor: Mapping[str, Any]) -> Settings:
  # A null turns a step off, and elsewhere says nothing.
  given = {k: v for k, v in processor.items() if v is not None or k.startswith("do_")}
  kind = given.get("image_processor_type", given.get("feature_extractor_type", "ViT"))
  family = kind.partition("ImageProcessor")[0].removesuffix("FeatureExtractor")
  if family not in _PROCESSORS:
    raise _unmatched_processor(f"is a {kind}")
  if given.get("do_pad") and "pad_size" in given:
    raise _unmatched_processor("pads to a pad_size")
  return _PROCESSORS[family] | given


def _sides(size: Any, square: bool = True) -> Settings:
  """Any of the ways in which transformers states a size, as the newest."""
  if isinstance(size, int):
    size = [size, size] if square else {"shortest_edge": size}
  if isinstance(size, list):
    return dict(zip(("height", "width"), size, strict=True))
  return {key: side for key, side in size.items() if side}


def _cropping(settings: Settings, interpolation: str) -> _resize.Resize:
  if not settings["do_resize"]:
    raise _unmatched_processor("crops without resizing")
  size = _sides(settings["size"], settings["default_to_square"])
  crop = _sides(settings["crop_size"])
  target = crop["height"], crop["width"]
  refusal = _unmatched_processor(f"resizes to {size} and crops to {crop}")
  if size.keys() == {"height", "width"}:
    mode, scaled = "stretch", (size["height"], size["width"])
  elif size.keys() == {"shortest_edge"} and target[0] == target[1]:
    mode, scaled = "crop", (size["shortest_edge"],) * 2
  else:
    raise refusal
  share = min(target[0] / scaled[0], target[1] / scaled[1], 1.0)
  # Dividing by the share may fall a hair short of the whole number that it came from.
  for fraction in (share, math.nextafter(share, 0)):
    resize = _resize.Resize(mode, fraction, interpolation, "down")
    if _resize.before_crop(resize, target) == scaled:
      return resize
  raise refusal


def read_processor(processor: Mapping[str, Any]) -> Preprocessing:
  settings = _with_defaults(processor)
  factor = settings["rescale_factor"] if settings["do_rescale"] else 1
  scale = round(255.0 * factor, 9)
  mean, std = settings["image_mean"], settings["image_std"]
  if not settings["do_normalize"]:
    mean, std = 0.0, 1.0
  interpolation = dict(enumerate(_FILTERS))[settings["resample"]]
  # Without a crop, the model runs only where the result is a stretch to its own size.
  resize = _resize.Resize("stretch", 1.0, interpolation)
  if settings["do_center_crop"]:
    resize = _cropping(settings, interpolation)
  return Preprocessing(_floats(mean, scale), _floats(std, scale), resize)


def processor_settings(steps: Preprocessing, shape: Sequence[int]) -> Settings:
  resize, scaled = steps.resize, _resize.before_crop(steps.resize, shape)
  settings = {
    "image_processor_type": "ViTImageProcessor",
    "image_mean": _per_channel(steps.mean, shape),
    "image_std": _per_channel(steps.std, shape),
    "resample": _FILTERS.index(resize.interpolation),
    "size": _sides(list(scaled)),
  }
  if resize.mode == "crop":
    settings["size"] = {"shortest_edge": min(scaled)}
  if resize.mode == "crop" or resize.crop_fraction < 1:
    settings.update(do_center_crop=True, crop_size=_sides(list(shape[:2])))
  return settings
