"""Readers of array files: IDX folders and `.npz` archives."""

import gzip
import math
import pathlib
import struct
from typing import NamedTuple

import numpy as np

from twinfuzz_jax import _errors, _files
from twinfuzz_jax.data import _arrays, _dataset


class Found(NamedTuple):
  """What a reader found: at least one split."""

  train: _dataset.Split | None
  test: _dataset.Split | None
  class_names: tuple[str, ...] = ()


_NPZ_KEYS = {
  "train": [
    ("x_train", "y_train"),
    ("train_images", "train_labels"),
    ("x", "y"),
    ("images", "labels"),
  ],
  "test": [("x_test", "y_test"), ("test_images", "test_labels")],
}


def read_npz(path: pathlib.Path, layout: str) -> Found:
  arrays = {key.lower(): a for key, a in _files.read_arrays(path).items()}
  splits: dict[str, _dataset.Split] = {}
  for split, pairs in _NPZ_KEYS.items():
    for x, y in pairs:
      if x in arrays and split not in splits:
        splits[split] = _arrays.from_arrays(
          arrays.pop(x), arrays.pop(y, None), layout=layout, where=f"{path} ({x})"
        )
  names = arrays.pop("class_names", np.array([])).ravel()
  # Labels under another name must not pass for a set without labels.
  unlabelled = [s for s in splits.values() if s.labels is None]
  stray = any(a.shape[:1] == (len(s),) for s in unlabelled for a in arrays.values())
  halved = any(y in arrays for k in _NPZ_KEYS.keys() - splits for _, y in _NPZ_KEYS[k])
  if stray or halved or not splits:
    raise _errors.InputError(
      f"{path} holds arrays named {', '.join(arrays) or 'nothing'}, and lacks images "
      "or labels. Save it with Keras's keys: x_train, y_train, x_test and y_test."
    )
  class_names = tuple(n.decode() if isinstance(n, bytes) else str(n) for n in names)
  return Found(splits.get("train"), splits.get("test"), class_names)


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
      "of its own."
    )
  return next(iter(found.values()), None)


def read_idx(folder: pathlib.Path) -> Found | None:
  """Reads MNIST's four files, or fewer; None if the folder has none."""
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
  return None if splits == [None, None] else Found(splits[0], splits[1])
