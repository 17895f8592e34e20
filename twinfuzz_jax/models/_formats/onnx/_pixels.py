"""Reads what an ONNX file says of its pixels: their range and their colours' order."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from twinfuzz_jax import _errors
from twinfuzz_jax.models._formats.onnx import _class_names, _input
from twinfuzz_jax.models._formats.onnx._file import Call

_BYTES = {"mean": (0.0,), "std": (1 / 255,)}
# ONNX's own metadata for images, in lower case: the settings that each value means.
_STANDARD: dict[str, dict[str, dict[str, Any]]] = {
  "image.bitmappixelformat": {
    **{name: {} for name in ("gray8", "rgb8", "rgba8")},
    **{name: {"channel_order": "bgr"} for name in ("bgr8", "bgra8")},
  },
  "image.colorspacegamma": {"srgb": {}},
  "image.nominalpixelrange": {
    "normalized_0_1": {},
    "normalized_1_1": {"mean": (0.5,), "std": (0.5,)},
    "nominalrange_0_255": _BYTES,
    "nominalrange_16_235": {"mean": (-16 / 219,), "std": (1 / 219,)},
  },
}
_PREFIXES = ("", "image_", "input_", "norm_", "normalize_", "standardization_")
_ARITHMETIC = {"Add", "Div", "Mul", "Sub", "ImageScaler", "ai.onnx.ml.Scaler"}


def _standard(
  metadata: Mapping[str, str], channels: int, path: object
) -> dict[str, Any]:
  settings: dict[str, Any] = {}
  for key in _STANDARD.keys() & metadata.keys():
    meaning = _STANDARD[key].get(metadata[key].strip().lower())
    if meaning is None or ("channel_order" in meaning and channels != 3):
      raise _errors.InputError(
        f"The metadata of {path} has {key}={metadata[key]!r}, and images of {channels} "
        "channel(s) cannot be converted to that. Remove the entry from its "
        "metadata_props, and give images that are already in that form."
      )
    settings |= meaning
  return settings


def _standardisation(metadata: Mapping[str, str], channels: int) -> dict[str, Any]:
  """A pair of entries such as `mean` and `std`, for pixels up to 1 or up to 255."""
  for prefix in _PREFIXES:
    try:
      mean, std = (
        np.array(_class_names.parsed(metadata[prefix + key]), float).ravel()
        for key in ("mean", "std")
      )
    except (KeyError, TypeError, ValueError):
      continue
    both = np.concatenate([mean, std])
    if (
      {len(mean), len(std)} <= {1, channels}
      and np.isfinite(both).all()
      and min(std) > 0
    ):
      white = 255 if both.max() > 1 else 1
      return {
        "mean": tuple((mean / white).tolist()),
        "std": tuple((std / white).tolist()),
      }
  return {}


def settings(
  metadata: Mapping[str, str], calls: Sequence[Call], given: _input.Input, path: object
) -> dict[str, Any]:
  """Those of a classifier's `mean`, `std` and `channel_order` that the file states."""
  channels = given.image_shape[-1]
  standard = _standard(metadata, channels, path)
  if given.whole:  # Integers cannot lie between -1 and 1.
    return _BYTES | standard | (_BYTES if standard.get("std") == (0.5,) else {})
  steps = _input.before_layers(given.name, calls)
  first = next((step for step in steps if step.op in _ARITHMETIC), None)
  if first is None:  # Otherwise, `mean` and `std` may describe what the graph does.
    return _standardisation(metadata, channels) | standard
  # Core ML's pixels are bytes. A scale above one shows that these are not.
  on_bytes = first.op == "ImageScaler" and first.attributes.get("scale", 1) <= 1
  if on_bytes and "image.nominalpixelrange" not in metadata:
    return _BYTES | standard
  return standard
