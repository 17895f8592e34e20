"""Notices a model that was not given the preprocessing that it needs.

Such a model seldom fails outright. It loses a few points, and every score looks real.
"""

import os
from typing import NamedTuple

import numpy as np
from scipy import special

from twinfuzz_jax import _errors, data, evaluation, models
from twinfuzz_jax.pipeline.inputs import _fit
from twinfuzz_jax.pipeline.settings import Settings

_MULTIPLY_ADDS = 10**12  # For one look at the images: about ten seconds on a CPU.
_FEWEST, _MOST, _BLOCK = 32, 1000, 64  # Images.
_SIGNIFICANCE = 0.025


class _Usual(NamedTuple):
  flags: str
  mean: tuple[float, ...]
  std: tuple[float, ...]
  is_bgr: bool = False

  def apply(self, split: data.Split) -> data.Split:
    """Outside the model, which would compile anew for each."""
    images = split.take(slice(None))[..., :: -1 if self.is_bgr else 1]
    pixels = (images - np.array(self.mean, "f")) / np.array(self.std, "f")
    return data.Split(data.Stored(pixels), np.arange(len(split)), split.labels)


def _standardised(mean: tuple[float, ...], std: tuple[float, ...]) -> _Usual:
  means, stds = (",".join(map(str, values)) for values in (mean, std))
  return _Usual(f"--mean={means} --std={stds}", mean, std)


_BYTES = _Usual("--std=1/255", (0,), (1 / 255,))
_CENTRED = _standardised((0.5,), (0.5,))
_IMAGENET = _standardised((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_MNIST = _standardised((0.1307,), (0.3081,))
_CAFFE = _Usual(
  "--channel_order=bgr --mean=103.939/255,116.779/255,123.68/255 --std=1/255",
  (103.939 / 255, 116.779 / 255, 123.68 / 255),
  (1 / 255,),
  is_bgr=True,
)
_BY_CHANNELS = {1: (_MNIST,), 3: (_IMAGENET, _CAFFE)}


def is_unstated(model: models.Classifier, name: str, flags: Settings) -> bool:
  """Whether neither flags nor file give a preprocessing. A model's folder does."""
  is_plain = not any(model.mean) and set(model.std) == {1}
  return is_plain and not (flags.mean or flags.std or os.path.isdir(name))


def _is_beyond_chance(gained: int, lost: int) -> bool:
  """By a sign test."""
  return bool(gained and special.bdtr(lost, lost + gained, 0.5) < _SIGNIFICANCE)


def _clear_gain(
  judge: evaluation.Judge, usual: _Usual, wrong: data.Split, right: data.Split
) -> int:
  """How many more images it gets right, or 0 if chance explains that."""

  def right_in(part: data.Split, start: int) -> np.ndarray:
    block = usual.apply(part[start : start + _BLOCK])
    return judge(block)[0] == block.labels

  gained = sum(int(right_in(wrong, i).sum()) for i in range(0, len(wrong), _BLOCK))
  lost = 0
  for start in range(0, len(right), _BLOCK):  # A wrong guess is ruled out early.
    if _is_beyond_chance(gained, lost):
      lost += int((~right_in(right, start)).sum())
  return gained - lost if _is_beyond_chance(gained, lost) else 0


def check(
  model: models.Classifier, name: str, images: data.Split, chunk_size: int | None
) -> None:
  """Stops if a usual preprocessing suits the model better than pixels in [0, 1]."""
  affordable = _MULTIPLY_ADDS // max(model.multiply_adds, 1)
  part = images.first(int(np.clip(affordable, _FEWEST, _MOST)))
  judge = evaluation.judge_by(model, chunk_size)
  is_right = judge(part)[0] == part.labels
  usual = (_BYTES, _CENTRED, *_BY_CHANNELS.get(part.image_shape[-1], ()))
  gains = {
    each: _clear_gain(judge, each, part[~is_right], part[is_right])
    for each in usual
    if not (each.is_bgr and model.channel_order == "bgr")
  }
  # Guessing beats a model whose classes are in the wrong order, and is no remedy.
  before = int(is_right.sum())
  better = [
    each
    for each in sorted(filter(gains.get, gains), key=lambda each: -gains[each])
    if not _fit.is_near_chance((before + gains[each]) / len(part), model)
  ]
  if not better:
    return
  options = "; ".join(f"{before + gains[each]:,} with {each.flags}" for each in better)
  raise _errors.InputError(
    f"{name} seems to need a preprocessing that it was not given. Of {len(part):,} "
    f"images it gets {before:,} right with pixels in [0, 1], but {options}. Give the "
    "flags that match its training, or --mean=0 --std=1 if it does take [0, 1]."
  )
