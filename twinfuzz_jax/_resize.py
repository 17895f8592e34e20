"""How pictures are brought to a model's size. Models store it; readers apply it."""

import dataclasses

from twinfuzz_jax import _errors

MODES = ("crop", "stretch")
INTERPOLATIONS = ("bilinear", "bicubic")


@dataclasses.dataclass(frozen=True)
class Resize:
  """Either keep the aspect ratio and cut out the centre, or stretch to fit.

  Attributes:
    crop_fraction: The share of the shorter side that "crop" keeps.
  """

  mode: str = "crop"
  crop_fraction: float = 1.0
  interpolation: str = "bilinear"

  def __post_init__(self) -> None:
    if self.mode not in MODES:
      raise _errors.unknown("resize mode", self.mode, MODES)
    if self.interpolation not in INTERPOLATIONS:
      raise _errors.unknown("interpolation", self.interpolation, INTERPOLATIONS)
    if not 0 < self.crop_fraction <= 1:
      raise _errors.InputError(
        f"crop_fraction must lie in (0, 1], not {self.crop_fraction}."
      )
