"""How pictures are brought to a model's size. Models store it; readers apply it."""

import dataclasses
import math
from collections.abc import Sequence

from twinfuzz_jax import _errors

MODES = ("crop", "stretch")
INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "box", "hamming", "lanczos")
ROUNDINGS = ("nearest", "down")

Size = tuple[int, int]  # Height and width.


@dataclasses.dataclass(frozen=True)
class Resize:
  """Scales a picture to the wanted size over `crop_fraction`, and keeps the centre.

  Attributes:
    mode: "crop" keeps the aspect ratio, and "stretch" does not.
    crop_fraction: The share that is kept: of the shorter side under "crop", and of
      each side under "stretch".
    interpolation: The name of one of Pillow's filters.
    rounding: Of a margin that ends in half a pixel: to the "nearest" even number, as
      in timm and torchvision, or "down", as in transformers.
  """

  mode: str = "crop"
  crop_fraction: float = 1.0
  interpolation: str = "bilinear"
  rounding: str = "nearest"

  def __post_init__(self) -> None:
    if self.mode not in MODES:
      raise _errors.unknown("resize mode", self.mode, MODES)
    if self.interpolation not in INTERPOLATIONS:
      raise _errors.unknown("interpolation", self.interpolation, INTERPOLATIONS)
    if self.rounding not in ROUNDINGS:
      raise _errors.unknown("rounding", self.rounding, ROUNDINGS)
    _errors.check_number("`crop_fraction=`", self.crop_fraction, 0.01, 1)


def before_crop(resize: Resize, target: Sequence[int]) -> Size:
  """The size that a picture is stretched to, or must cover."""
  height, width = (math.floor(side / resize.crop_fraction) for side in target[:2])
  return height, width


def plan(
  resize: Resize, size: Sequence[int], target: Sequence[int]
) -> tuple[Size, Size]:
  """The size that a picture is scaled to, and the margins then cut at top and left."""
  (height, width), least = size[:2], before_crop(resize, target)
  if resize.mode == "stretch":
    scaled = least
  elif target[0] == target[1]:
    shorter = min(height, width)
    scaled = least[0] * height // shorter, least[0] * width // shorter
  else:
    ratio = min(height / least[0], width / least[1])
    scaled = round(height / ratio), round(width / ratio)
  top, left = (scaled[0] - target[0]) / 2, (scaled[1] - target[1]) / 2
  if resize.rounding == "down":
    return scaled, (math.floor(top), math.floor(left))
  return scaled, (round(top), round(left))


def is_basic(resize: Resize) -> bool:
  """Whether model folders of versions 1 and 2 can hold this."""
  return (
    (resize.mode == "crop" or resize.crop_fraction == 1)
    and resize.interpolation in ("bilinear", "bicubic")
    and resize.rounding == "nearest"
  )


def effect(
  resize: Resize, sizes: Sequence[Sequence[int]], target: Sequence[int]
) -> tuple[object, ...]:
  """Names what happens to pictures of these sizes, for the hash of a data set.

  Work directories hold that hash, so settings that change no pixel are left out.
  """
  kept = float(resize.crop_fraction)
  plain = Resize("crop" if kept < 1 else resize.mode, kept, resize.interpolation)
  fit = all(tuple(size[:2]) == tuple(target[:2]) for size in sizes)
  unscaled = fit and (kept == 1 or is_basic(plain))
  name = (() if unscaled else (plain.mode, plain.interpolation), kept)
  if all(plan(resize, size, target) == plan(plain, size, target) for size in sizes):
    return name
  return (*name, resize.mode, resize.rounding)
