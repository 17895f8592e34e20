"""ONNX's Resize and Upsample, as a matrix along each axis."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from twinfuzz_jax.models._formats._program import _resampling
from twinfuzz_jax.models._formats.onnx._builder import Builder, Value, ints, known

_ROUNDINGS: dict[str, Callable[..., np.ndarray]] = {
  "ceil": np.ceil,
  "floor": np.floor,
  "round_prefer_ceil": lambda places: np.floor(places + 0.5),
  "round_prefer_floor": lambda places: np.ceil(places - 0.5),
}


def _places(size: int, index: np.ndarray, scale: float, convention: str) -> np.ndarray:
  """Where each pixel of a resized axis lies on the original."""
  count = len(index)
  centres = (index + 0.5) / scale - 0.5
  return {
    "align_corners": index * (size - 1) / max(count - 1, 1),
    "asymmetric": index / scale,
    "half_pixel": centres,
    "half_pixel_symmetric": centres + (size - count / scale) / 2,
    "pytorch_half_pixel": centres * (count > 1),
    "tf_half_pixel_for_nn": centres + 0.5,
  }[convention]


def _targets(
  old: Sequence[int], scales: Any, counts: Sequence[int], policy: str
) -> list[tuple[int, float]]:
  """The new length of each axis, and its scale."""
  if not counts:
    # In float32, as the file's scales are: in float64, 320 * 0.7f is under 224.
    factors = known(scales).astype(np.float32)
    return [
      (int(np.float32(n) * factor), float(factor))
      for n, factor in zip(old, factors, strict=True)
    ]
  ratios = [count / n for n, count in zip(old, counts, strict=True)]
  if policy == "stretch":
    return list(zip(counts, ratios, strict=True))
  ratio = min(ratios) if policy == "not_larger" else max(ratios)
  return [(int(n * ratio + 0.5), ratio) for n in old]


def resize(
  b: Builder,
  x: Value,
  roi: Any = None,
  scales: Any = None,
  sizes: Any = None,
  *,
  mode: Literal["nearest", "linear", "bilinear", "cubic"] = "nearest",
  coordinate_transformation_mode: Literal[
    "align_corners",
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
  ] = "half_pixel",
  nearest_mode: Literal[
    "ceil", "floor", "round_prefer_ceil", "round_prefer_floor"
  ] = "round_prefer_floor",
  cubic_coeff_a: float = -0.75,
  exclude_outside: int = 0,
  antialias: int = 0,
  axes: Sequence[int] = (),
  keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
  extrapolation_value: float = 0,  # Only for tf_crop_and_resize, which is refused.
) -> Value:
  if b.opset < 11:  # Until then, as Upsample: the scales came second, without options.
    scales = roi if scales is None else scales
    coordinate_transformation_mode = "asymmetric"
  shape = b.shape(x)
  axes = axes or range(len(shape))
  old = [shape[axis] for axis in axes]
  targets = _targets(old, scales, ints(sizes), keep_aspect_ratio_policy)
  for axis, size, (count, scale) in zip(axes, old, targets, strict=True):
    if scale == 1:
      continue
    if count < 1:
      raise ValueError(f"it leaves no pixel of {size}")
    b.spend(8 * count * (size + 64))  # The matrix, and what it is made from.
    # On a tie between two pixels, the float32 of the file's scale decides.
    by_scale = mode == "nearest" and not ints(sizes)
    index = np.arange(count, dtype=np.float32 if by_scale else float)
    places = _places(size, index, scale, coordinate_transformation_mode)
    if mode == "nearest":
      if b.opset < 11:  # The standard left this open; onnxruntime does so.
        nearest_mode = "ceil" if scale < 1 else "floor"
      if not by_scale:  # Rounding errors must not move a place that lies on a tie.
        places = places.round(5)
      places = _ROUNDINGS[nearest_mode](places.astype(float)).clip(0, size - 1)
    weights = _resampling.matrix(
      size,
      places,
      cubic=cubic_coeff_a if mode == "cubic" else None,
      stretch=max(1 / scale, 1) if antialias and mode != "nearest" else 1,
      repeat_edges=not exclude_outside,
    )
    x = b("resample", x, dim=axis, weights=weights)
  return x
