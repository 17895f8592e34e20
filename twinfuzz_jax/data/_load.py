"""Opens a data set from whatever names it."""

import os
import pathlib

from twinfuzz_jax import _errors
from twinfuzz_jax.data import _dataset, _readers

SAMPLE = "sample"
_SAMPLE_FILE = pathlib.Path(__file__).with_name("fashion_mnist_sample.npz")
_TEST_SHARE = 0.2

Name = str | os.PathLike[str]


def _read(name: Name, layout: str) -> _readers.Found:
  if name == SAMPLE:
    return _readers.read_npz(_SAMPLE_FILE, "nhwc")
  path = pathlib.Path(name).expanduser()
  if not path.exists():
    raise _errors.InputError(
      f"The data set {path} does not exist. Name a folder of IDX files or an .npz file."
    )
  found = _readers.read_idx(path) if path.is_dir() else _readers.read_npz(path, layout)
  if found is None:
    raise _errors.InputError(
      f"{path} holds no IDX files, such as train-images-idx3-ubyte.gz. Name the folder "
      "that does, or an .npz file."
    )
  return found


def _class_names(
  names: tuple[str, ...], train: _dataset.Split, test: _dataset.Split, where: Name
) -> tuple[str, ...]:
  if train.labels is None and test.labels is None:
    return names
  if train.labels is None or test.labels is None:
    raise _errors.InputError(
      f"In {where}, the {'training' if train.labels is None else 'test'} split has no "
      "labels and the other has. Add the missing labels, or remove both."
    )
  names = names or tuple(map(str, range(train.labels.max() + 1)))
  for kind, labels in (("training", train.labels), ("test", test.labels)):
    if labels.max() >= len(names):
      raise _errors.InputError(
        f"The {kind} split of {where} has the label {labels.max()}, out of range for "
        f"its {len(names)} classes (0 to {len(names) - 1}). Correct the labels, or "
        "list every class in `class_names`."
      )
  return names


def load(
  name: Name = SAMPLE,
  test: Name | None = None,
  *,
  train_size: int | None = None,
  test_size: int | None = None,
  layout: str = "nhwc",
) -> _dataset.Dataset:
  """Opens a data set. Of a lone split, a fixed fifth is held out as the test split.

  Args:
    name: A folder of IDX files, an `.npz` file with Keras's keys, or "sample"
      for the bundled part of Fashion-MNIST.
    test: Another data set, whose test split (or only split) replaces this one's.
    train_size: Use only the first so many training images; see `Split.first`.
    test_size: Likewise for the test split.
    layout: "nchw" for arrays whose channels come first.
  """
  train_split, test_split, names = _read(name, layout)
  if train_split is None:
    train_split, test_split = test_split, None
  assert train_split is not None
  if test is not None:
    other = _read(test, layout)
    test_split = other.train if other.test is None else other.test
    if names and other.class_names and names != other.class_names:
      raise _errors.InputError(
        f"{name} and {test} name different classes: {names[:5]} against "
        f"{other.class_names[:5]}. Use the same classes, in the same order."
      )
    assert test_split is not None
    if test_split.source == train_split.source:
      raise _errors.InputError(
        f"{test} holds the training images themselves. Leave --test_dataset out, and "
        "a fifth is held out."
      )
    names = names or other.class_names
  whole = train_split if test_split is None else None
  if test_split is None:
    train_split, test_split = train_split.hold_out(_TEST_SHARE)
  if not (len(train_split) and len(test_split)):
    raise _errors.InputError(
      f"{name} has too few images: {len(train_split)} to train on and "
      f"{len(test_split)} to test on. Add images."
    )
  if train_split.image_shape != test_split.image_shape:
    raise _errors.InputError(
      f"The training images of {name} have shape {train_split.image_shape}, but the "
      f"test images {test_split.image_shape}. Bring both to one shape."
    )
  return _dataset.Dataset(
    train_split.first(train_size),
    test_split.first(test_size),
    _class_names(names, train_split if whole is None else whole, test_split, name),
    None if whole is None else whole.first(test_size),
  )
