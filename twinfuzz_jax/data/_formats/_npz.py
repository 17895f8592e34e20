"""Reads an `.npz` file, whichever usual names its arrays have."""

import pathlib
import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from twinfuzz_jax import _errors, _files
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.data import _arrays, _classes, _dataset, _first_release, _found
from twinfuzz_jax.data._label_tables import _discover, _rows

# Of several spellings in one file, these win, in this order.
_PREFERRED = {
  "train": {
    "x_train": "y_train",
    "train_images": "train_labels",
    "x": "y",
    "images": "labels",
  },
  "test": {"x_test": "y_test", "test_images": "test_labels"},
  "validation": {},
}
_SPLITS = {
  "train": "train|training|trn",
  "test": "test|testing|tst",
  "validation": "val|valid|validation|dev|eval",
  "unnamed": "",
}
_IMAGES = "xs?|images?|imgs?|data|inputs?|features|pixels"
_LABELS = "ys?|labels?|lbls?|targets?"


class _Pair(NamedTuple):
  """The keys of one split."""

  images: str
  labels: str | None


def _spellings(keys: Collection[str], kind: str, split: str) -> list[str]:
  """The keys that name this kind of array for this split, in either word order."""
  if _first_release.applies():
    return []
  word = f"(?:{_SPLITS[split]})(?:set)?"
  pattern = re.compile(f"{word}(?:{kind})|(?:{kind}){word}")
  return [key for key in keys if pattern.fullmatch(re.sub(r"[\W_]", "", key))]


def _pair(keys: Collection[str], split: str) -> _Pair | None:
  preferred = _PREFERRED[split]
  groups = ("train", "unnamed") if split == "train" else (split,)
  found = [(x, group) for group in groups for x in _spellings(keys, _IMAGES, group)]
  images = [x for x in preferred if x in keys] + [x for x, _ in found]
  if not images:
    return None
  x = images[0]
  if preferred.get(x) in keys:
    return _Pair(x, preferred[x])
  labels = _spellings(keys, _LABELS, dict(found).get(x, split))
  return _Pair(x, labels[0] if labels else None)


def _choose(keys: Collection[str]) -> tuple[_Pair | None, _Pair | None]:
  """The training split, and the test split or else the validation split."""
  train, test, validation = (_pair(keys, split) for split in _PREFERRED)
  needs_labels = bool(train and train.labels)
  if validation is None or (train and needs_labels != bool(validation.labels)):
    return train, test
  # Contests hide the test labels.
  hidden = test is not None and needs_labels and not test.labels
  return train, validation if test is None or hidden else test


def read(path: pathlib.Path, layout: str, expect_labels: bool) -> _found.Found:
  arrays = _files.read_arrays(path)
  spelled = {key.lower(): key for key in arrays}
  train, test = pairs = _choose(spelled)

  def take(pair: _Pair | None) -> _dataset.Split | None:
    if pair is None:
      return None
    images = arrays.pop(spelled[pair.images])
    labels = arrays.pop(spelled[pair.labels]) if pair.labels else None
    where = f"{path} ({spelled[pair.images]})"
    return _arrays.from_arrays(images, labels, layout=layout, where=where)

  splits = [take(pair) for pair in pairs]
  names = arrays.pop(spelled.get("class_names", ""), np.array([])).ravel()
  # Labels under another name must not pass for a set without labels.
  unlabelled = {(len(s),) for s in splits if s is not None and s.labels is None}
  unread_labels = any(a.shape[:1] in unlabelled and a.ndim < 3 for a in arrays.values())
  labels_without_images = any(
    key.lower() in _PREFERRED[split].values()
    for split, pair in (("train", train), ("test", test))
    if pair is None
    for key in arrays
  )
  if unread_labels or labels_without_images or not any(pairs):
    raise _errors.InputError(
      f"{path} holds arrays named {', '.join(arrays) or 'nothing'}, and lacks images "
      "or labels. Save it with Keras's keys: x_train, y_train, x_test and y_test."
    )
  if expect_labels and not any(pair and pair.labels for pair in pairs):
    for other in filter(_discover.has_label_word, sorted(path.parent.glob("[!.]*"))):
      if other != path and other.suffix.lower() in _rows.MAY_HOLD_LABELS:
        remedy = f"Save them in it, as y. {_discover.OR_NONE}"
        raise _errors.InputError(f"{other} may hold labels for {path}. {remedy}")
  if train and test and test.images not in _PREFERRED["test"]:
    _progress.log.info("Testing on %s of %s.", spelled[test.images], path)
  if arrays:
    _progress.log.warning(
      "Not using %s in %s. It reads %s; names of classes belong in class_names.",
      _classes.listed(arrays),
      path,
      ", ".join(spelled[key] for pair in pairs if pair for key in pair if key),
    )
  class_names = tuple(n.decode() if isinstance(n, bytes) else str(n) for n in names)
  return _found.Found(splits[0], splits[1], class_names)
