"""Catches a typo among class indices before it decides the number of classes."""

from collections.abc import Callable

import numpy as np

from twinfuzz_jax import _errors
from twinfuzz_jax._runtime import _progress

# A few images for a large model have scattered labels, and that is no mistake.
_USUAL_CLASSES = 1001  # ImageNet, with a background class.
_MOST_CLASSES = 22_000  # ImageNet-21k.
_GAP = 10


def check_outliers(labels: np.ndarray, place: Callable[[int], str]) -> None:
  """Refuses a label far above all others, such as 99999 among 0 to 9.

  Args:
    labels: [N], class indices.
    place: Says where the label in a row was read.
  """
  values = np.unique(labels).astype(np.int64)
  if not len(values):
    return
  # Where a run of labels that nearly all occur is followed by a wide gap.
  dense = 2 * np.arange(1, len(values)) > values[:-1]
  gaps = np.flatnonzero(dense & (values[1:] + 1 >= _GAP * (values[:-1] + 1)))
  gaps = gaps[gaps > 0]
  if len(gaps):
    first = values[gaps[-1] + 1]
    others = f"far above the labels {values[0]} to {values[gaps[-1]]}"
  elif values[-1] >= max(_MOST_CLASSES, 100 * len(values)):
    first, others = values[-1], f"though only {len(values)} classes occur"
  else:
    return
  message = (
    f"The label in {place(int(np.argmax(labels == first)))} is {first}, {others}. "
    f"That would make {values[-1] + 1:,} classes. Correct it; or, if there are that "
    "many, list them all in `class_names=`."
  )
  if values[-1] >= _USUAL_CLASSES:
    raise _errors.InputError(message)
  _progress.log.warning("%s", message)
