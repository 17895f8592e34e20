"""What every reader returns."""

import pathlib
from typing import NamedTuple

from twinfuzz_jax.data import _dataset
from twinfuzz_jax.data._pictures import _picture_split

Part = _dataset.Split | _picture_split.Pictures


class Found(NamedTuple):
  """What a reader found: at least one split."""

  train: Part | None
  test: Part | None
  class_names: tuple[str, ...] = ()  # By label. Class folders name their own.
  folder: pathlib.Path | None = None  # Where a list of wnids may lie.
  has_domains: bool = False
