"""Readers of array files: IDX, CIFAR's batches and SVHN's `.mat`."""

import gzip
import math
import pathlib
import re
import struct
from collections.abc import Sequence

import numpy as np

from twinfuzz_jax import _errors, _files
from twinfuzz_jax.data import _arrays, _classes, _dataset
from twinfuzz_jax.data._found import Found


def _read_idx_file(path: pathlib.Path) -> np.ndarray:
  opener = gzip.open if path.suffix.lower() == ".gz" else open
  with _errors.reading(path), opener(path, "rb") as stream:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:3] != b"\0\0\x08" or not 1 <= magic[3] <= 4:
      raise ValueError("not an IDX file of bytes")
    sizes = stream.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
      raise ValueError("the header is cut short")
    shape = struct.unpack(f">{magic[3]}I", sizes)
    _files.check_unpacked(math.prod(shape), path)
    content = stream.read(math.prod(shape) + 1)
    if len(content) != math.prod(shape):
      raise ValueError(f"its size does not match the shape {shape} in its header")
    return np.frombuffer(content, np.uint8).reshape(shape)


def _idx_file(
  folder: pathlib.Path, splits: tuple[str, ...], kind: str
) -> pathlib.Path | None:
  found: dict[str, pathlib.Path] = {}
  for path in sorted(folder.iterdir(), reverse=True):  # Unpacked beats gzipped.
    name = path.name.lower().removesuffix(".gz").replace(".", "-")
    wanted = any(f"{split}-{kind}-idx" in name for split in splits)
    if wanted and name[0] != "-" and name.endswith("-ubyte") and path.is_file():
      found[name] = path
  if len(found) > 1:
    raise _errors.InputError(
      f"{folder} holds several sets: {', '.join(sorted(found))}. Put each in a folder "
      "of its own, and name one of those folders."
    )
  return next(iter(found.values()), None)


def read_idx(folder: pathlib.Path) -> Found:
  """Reads MNIST's four files, or fewer."""
  splits: list[_dataset.Split | None] = []
  for names in (("train",), ("t10k", "test")):
    x, y = (_idx_file(folder, names, kind) for kind in ("images", "labels"))
    if y and not x:
      raise _errors.InputError(
        f"{y} has no images beside it. Add {names[0]}-images-idx3-ubyte or its .gz."
      )
    labels = _read_idx_file(y) if y else None
    splits.append(
      _arrays.from_arrays(_read_idx_file(x), labels, where=str(x)) if x else None
    )
  if splits == [None, None]:
    raise _errors.InputError(
      f"The IDX files in {folder} belong to no split. Name them as MNIST does, such as "
      "train-images-idx3-ubyte.gz."
    )
  return Found(splits[0], splits[1])


CIFAR_FILE = re.compile(r"(data_batch_\d+|test_batch|train|test)\.bin", re.IGNORECASE)


def _read_batches(paths: Sequence[pathlib.Path], fine: bool) -> _dataset.Split:
  # A record is a label (CIFAR-100: coarse, then fine) and three 32 x 32 planes.
  start, classes = (2, 100) if fine else (1, 10)
  _files.check_unpacked(sum(path.stat().st_size for path in paths), paths[0].parent)
  batches = []
  for path in paths:
    with _errors.reading(path):
      content = np.fromfile(path, np.uint8)
      if not content.size or content.size % (start + 3072):
        raise ValueError(f"CIFAR-{classes} has records of {start + 3072} bytes")
      batches.append(content.reshape(-1, start + 3072))
      if batches[-1][:, start - 1].max() >= classes:
        raise ValueError(f"CIFAR-{classes} has labels below {classes}")
  records = np.concatenate(batches)
  images = records[:, start:].reshape(-1, 3, 32, 32)
  labels = records[:, start - 1]
  return _arrays.from_arrays(images, labels, layout="nchw", where=str(paths[0]))


def read_cifar(paths: Sequence[pathlib.Path]) -> Found:
  """Reads the binary version of CIFAR-10, or of CIFAR-100 with its fine labels."""
  paths = sorted(paths, key=lambda path: _classes.natural_order(path.name))
  fine = "batch" not in paths[0].name.lower()
  test = [path for path in paths if path.name.lower().startswith("test")]
  train = [path for path in paths if path not in test]
  listing = "fine_label_names.txt" if fine else "batches.meta.txt"
  return Found(
    _read_batches(train, fine) if train else None,
    _read_batches(test, fine) if test else None,
    _classes.read_names(paths[0].with_name(listing)),
  )


SVHN_FILE = re.compile(r"(train|test)_32x32\.mat", re.IGNORECASE)


def _read_mat(path: pathlib.Path) -> _dataset.Split:
  import scipy.io

  with _errors.reading(path), open(path, "rb") as stream:
    try:
      found = {name: (shape, kind) for name, shape, kind in scipy.io.whosmat(stream)}
      shape, kind = found.get("X", ((), ""))
      if len(shape) != 4 or kind != "uint8" or "y" not in found:
        raise _errors.InputError(
          f"{path} holds {found or 'nothing'}, not SVHN's cropped digits: X of uint8 "
          "(height, width, channels, count) and y. Name train_32x32.mat, or save the "
          "arrays as an .npz file."
        )
      _files.check_unpacked(math.prod(shape) + 8 * math.prod(found["y"][0]), path)
      arrays = scipy.io.loadmat(stream, variable_names=("X", "y"))
    except (
      scipy.io.matlab.MatReadError,
      NotImplementedError,
      IndexError,
      TypeError,
    ) as error:
      raise ValueError(str(error)) from error
  labels = _arrays.check_labels(arrays["y"].ravel(), shape[3], str(path))
  if labels.max(initial=0) > 10 or {0, 10} <= set(labels):
    raise _errors.InputError(
      f"The labels in {path} run from {labels.min()} to {labels.max()}; SVHN's run "
      "from 1 to 10, with 10 for the digit 0. Save other data as an .npz file."
    )
  images = arrays["X"].transpose(3, 0, 1, 2)
  return _arrays.from_arrays(images, labels % 10, where=str(path))


def read_svhn(paths: Sequence[pathlib.Path]) -> Found:
  splits = {path.name.lower().startswith("test"): _read_mat(path) for path in paths}
  return Found(splits.get(False), splits.get(True), _classes.indices(10))
