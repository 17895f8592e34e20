"""Checks arrays of images and labels once, as they enter."""

from collections.abc import Sequence

import numpy as np

from twinfuzz_jax import _errors
from twinfuzz_jax.data import _dataset

MAX_CLASSES = 100_000
LAYOUTS = ("nhwc", "nchw")


def from_arrays(
  images: np.ndarray,
  labels: np.ndarray | None = None,
  *,
  layout: str = "nhwc",
  names: Sequence[str] | None = None,
  where: str = "the arrays",
) -> _dataset.Split:
  """A split over arrays.

  Args:
    images: `[N, H, W, C]` or `[N, H, W]`: integers from 0 to 255, uint16, or
      floats in [0, 1].
    labels: Class indices, as a row or a column, or one-hot rows.
    layout: "nchw" if channels come first.
    names: Each image's file.
    where: What to call the arrays in a message.

  Example:
    >>> data.from_arrays(np.zeros((4, 8, 8), np.uint8), np.array([0, 1, 1, 0]))
    Split(4 images of shape (8, 8, 1))
  """
  pixels = _check_range(_check_shape(np.asanyarray(images), layout, where), where)
  if labels is not None:
    labels = check_labels(np.asarray(labels), len(pixels), where)
  indices = np.arange(len(pixels), dtype=np.int64)
  return _dataset.Split(_dataset.Stored(pixels, names), indices, labels)


def _check_shape(images: np.ndarray, layout: str, where: str) -> np.ndarray:
  if layout not in LAYOUTS:
    raise _errors.unknown("layout", layout, LAYOUTS)
  given = images.shape
  if images.ndim == 3:
    images = images[..., None]
  elif images.ndim == 4 and layout == "nchw":
    images = images.transpose(0, 2, 3, 1)
  if images.ndim != 4 or 0 in given[1:]:
    raise _errors.InputError(
      f"The images in {where} have shape {given}; expected (count, height, width, "
      "channels) or (count, height, width). Save them in one of those shapes."
    )
  if images.shape[3] > 4:
    other = "nchw" if layout == "nhwc" else "nhwc"
    remedy = f"If they are stored as {other}, pass `layout={other!r}`"
    if min(given[1], given[3]) > 4:
      remedy = "Save at most four of the channels"
    raise _errors.InputError(
      f"The images in {where} have shape {given}, which read as {layout} gives "
      f"{images.shape[3]} channels; expected 1 to 4. {remedy}."
    )
  return images


def _check_range(images: np.ndarray, where: str) -> np.ndarray:
  if images.dtype.kind not in "buif":
    raise _errors.InputError(
      f"The images in {where} are {images.dtype}, not numbers. Save their pixels as "
      "uint8."
    )
  if images.dtype.kind == "b" or not images.size:
    return images.astype(np.float32)
  ends = np.array([(b.min(), b.max()) for b in _dataset.blocks(images)], np.float64)
  low, high = ends.min(), ends.max()
  if not np.isfinite(ends).all():
    raise _errors.InputError(
      f"The images in {where} hold NaN or infinity. Remove or repair those images."
    )
  found = f"The pixels in {where} are {images.dtype} from {low:.4g} to {high:.4g}"
  if images.dtype.kind == "f":
    if low < -1e-6 or high > 1 + 1e-6:
      remedy = f"Divide them by {255 if high <= 255 else 'the value of white'}"
      remedy = "Undo the standardisation" if low < 0 else remedy
      raise _errors.InputError(f"{found}; floats must lie in [0, 1]. {remedy}.")
    return images if low >= 0 and high <= 1 else np.clip(images, 0, 1)
  if high == 1 and low >= 0:
    raise _errors.InputError(
      f"{found}, which as bytes is almost black. If 1 means white, save them as floats."
    )
  if images.dtype.type is np.uint16 and high > 255:
    return images
  if low < 0 or high > 255:
    raise _errors.InputError(
      f"{found}; integers must lie in 0 to 255. Save them as uint8 or uint16, or as "
      "floats in [0, 1]."
    )
  return images.astype(np.uint8, copy=False)


def check_labels(labels: np.ndarray, count: int, where: str) -> np.ndarray:
  """Labels in any usual form, as `[count]` int32."""
  if labels.dtype.kind not in "buif":
    raise _errors.InputError(
      f"The labels in {where} are {labels.dtype}. Save class indices, with the names "
      "in `class_names`."
    )
  if labels.ndim not in (1, 2) or len(labels) != count:
    raise _errors.InputError(
      f"There are {count} images in {where}, but labels of shape {labels.shape}. "
      "Give one label per image."
    )
  if labels.ndim == 2 and labels.shape[1] == 1:
    labels = labels[:, 0]
  elif labels.ndim == 2:
    if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
      raise _errors.InputError(
        f"The labels in {where} have shape {labels.shape} but are not one-hot. Give "
        "each image exactly one class."
      )
    labels = labels.argmax(1)
  values = labels.astype(np.float64)
  bad = ~((values >= 0) & (values < MAX_CLASSES) & (values == np.floor(values)))
  if bad.any():
    raise _errors.InputError(
      f"Label {labels[bad][0]} of image {bad.argmax()} in {where} is out of range. "
      f"Labels must be whole numbers from 0 to {MAX_CLASSES - 1}."
    )
  return labels.astype(np.int32)
