"""Turns flags into the calls that open a model or data, and explains their mistakes."""

import functools
from collections.abc import Sequence
from typing import Any

from twinfuzz_jax import _errors, data, models
from twinfuzz_jax.pipeline.settings import Settings


def check_flags(s: Settings, trains_twins: bool) -> None:
  if s.vulnerable and trains_twins:
    raise _errors.InputError(
      "With --vulnerable, --model must be the trained resistant twin. For a lone "
      "trained model, give it as --model."
    )
  if s.black_box and (s.model not in models.ARCHITECTURES or s.vulnerable):
    raise _errors.InputError("--black_box stands in place of --model. Give only one.")
  if s.fine_tune and s.model in models.ARCHITECTURES:
    raise _errors.InputError("--fine_tune needs a trained --model, such as hf:NAME.")
  if s.norm == "l2" and s.eps is None:
    raise _errors.InputError("--norm=l2 has no default budget. Give --eps.")
  if s.norm == "linf" and (s.eps or 0) > 1:
    raise _errors.InputError(
      f"--eps={s.eps:g} is more than the whole pixel range, [0, 1]. For {s.eps:g} "
      f"grey levels, write --eps={s.eps:g}/255."
    )


def model(
  name: str, s: Settings, hint: Sequence[int] | None, size: Sequence[int] | None
) -> models.Classifier:
  """`hint` is the likely shape of its images, and `size` is --image_size."""
  load = functools.partial(
    models.load,
    name,
    mean=s.mean,
    std=s.std,
    channel_order=s.channel_order,
    resize=s.resize,
    crop_fraction=s.crop_fraction,
    definition=s.definition,
  )
  try:
    return load(input_shape=hint)
  except _errors.InputError as error:
    if not (size and len(size) == 2 and hint and hint[2] == 3):
      raise
    raise _errors.InputError(
      f"{error} The images were taken to be in colour; for a model of grey ones, "
      f"give --image_size={size[0]}x{size[1]}x1."
    ) from error


def data_as_then(
  warnings: list[str], name: str, *more: Any, **settings: Any
) -> data.Dataset:
  """The data as release 0.1 read it, which the finished stages were made from."""
  then = data.load_as_first_release(name, *more, **settings)
  try:
    today = data.load(name, *more, **settings)
    pairs = ((then.train, today.train), (then.test, today.test))
    if all(old.fingerprint() == new.fingerprint() for old, new in pairs):
      return then
  except _errors.InputError:
    pass
  warnings.append(
    f"This directory keeps reading {name} as release 0.1 did, "
    "which missed some of its labels or splits. A new --workdir reads it correctly."
  )
  return then
