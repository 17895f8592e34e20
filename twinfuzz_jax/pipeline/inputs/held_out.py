"""Keeps the images that a model was trained on here out of its scores.

A saved model lists a hash of each set that it learnt from, and how much of it. That
tells which fifth of a lone split it never saw, and identifies no single image.
"""

import collections
import hashlib
from collections.abc import Mapping

from twinfuzz_jax import _errors, data, store

# These follow a set's hash. The model saw all of it; all but the fifth that the images'
# content chooses; or all but the fifth with the hash that comes next.
_ENTIRE, _BY_CONTENT, _WITHOUT = ":entire", ":by-content", ":without:"
# This one is followed by hashes of groups of its images, by which a set that was seen
# entirely is still known after a few images are added or removed.
_GROUPED, _GROUPS, _SMALLEST_GROUP = ":groups:", 32, 3
_SCORE_ALL = "To score images that it never saw, name them as --test_dataset."

Marks = Mapping[str, list[str]]  # By what to call each model: `models.trained_on`.


def _groups(split: data.Split) -> set[str]:
  """The images' content divides them. No hash is of so few that it would name one."""
  pixels, groups = split.decoded.pixels, collections.defaultdict(set)
  for row in split.indices:
    digest = hashlib.sha256(pixels[row].tobytes()).digest()
    groups[digest[0] % _GROUPS].add(digest)
  large = (sorted(group) for group in groups.values() if len(group) >= _SMALLEST_GROUP)
  return {hashlib.sha256(b"".join(group)).hexdigest()[:10] for group in large}


def marks_of(dataset: data.Dataset) -> list[str]:
  """For a model that has been trained on this data."""
  source = dataset.train.source
  if dataset.lone is None:
    groups = ",".join(sorted(_groups(dataset.train)))
    return [source, source + _ENTIRE, source + _GROUPED + groups]
  part = _WITHOUT + dataset.fifth if dataset.lots is None else _BY_CONTENT
  return [source, source + part]


def _less(fifth: data.Split) -> str:
  return fifth.source + _WITHOUT + fifth.with_labels(None).fingerprint()


def completed(marks: list[str], lone: data.Split | None) -> list[str]:
  """Release 0.1 noted a set's hash alone. Of a lone split it saw all but a fifth."""
  if lone is None or (lone := lone.as_named_in(marks)).source not in marks:
    return marks
  if any(mark.startswith(f"{lone.source}:") for mark in marks):
    return marks
  return [*marks, _less(lone.hold_out(data.HELD_OUT_SHARE)[1])]


def _by_position(marks: list[str]) -> list[str]:
  return [mark for mark in marks if _WITHOUT in mark]


def rule(models: Marks, directories: Mapping[str, store.SplitRule]) -> store.SplitRule:
  """How to divide a lone split, so that all of these keep their own fifth."""
  needs = {rule: name for name, rule in directories.items()}
  for name, marks in models.items():
    if _by_position(marks):
      needs["position"] = name
    if any(mark.endswith(_BY_CONTENT) for mark in marks):
      needs["content"] = name
  if len(needs) > 1:
    raise _errors.InputError(
      f"{needs['position']} holds out the fifth that an earlier release chose, and "
      f"{needs['content']} another, so the test images of each are training images of "
      "the other. Score them in separate new directories; or, to compare them, on a "
      "--test_dataset that neither has seen."
    )
  return next(iter(needs), "content")


def check_rebuilt(models: Marks, dataset: data.Dataset) -> None:
  """A fifth that was chosen by position is lost if any image or label changes."""
  fifth = dataset.held_out
  assert fifth is not None
  for name, marks in models.items():
    others = set(_by_position(marks)) - {_less(fifth)}
    if others and others != {_less(fifth.with_other_source())}:
      raise _errors.InputError(
        f"{name} was trained on a split that an earlier release made, and it cannot be "
        "rebuilt: these are other images or labels, or they are resized in another "
        "way. Any of them may have been trained on, so give the data as it was then. "
        + _SCORE_ALL
      )


def would_score_seen(marks: list[str], dataset: data.Dataset) -> bool:
  """Whether its test images served for training, and no fifth of them was kept out."""
  scored = dataset.whole or dataset.test
  entire = [mark.removesuffix(_ENTIRE) for mark in marks if mark.endswith(_ENTIRE)]
  sources = marks if dataset.lone is None else entire
  if scored.as_named_in(sources).source in sources:
    return True
  seen = {group for mark in marks for group in mark.partition(_GROUPED)[2].split(",")}
  return bool(seen - {""} and seen & _groups(scored))


def saw_all_but_a_fifth(marks: list[str]) -> bool:
  return any(_WITHOUT in mark or mark.endswith(_BY_CONTENT) for mark in marks)


def validation_of(dataset: data.Dataset, share: float) -> tuple[data.Split, data.Split]:
  """The training images less this share of them, and the share."""
  train = dataset.train
  if dataset.lots is None:
    return train.hold_out(share)
  # It takes the next lots after the fifth's, so it too is stable as images are added.
  lots, start = dataset.lots[train.indices], data.HELD_OUT_SHARE
  is_held = lots < start + share * (1 - start)
  if round(len(train) * share) and lots.min() < lots.max():
    is_held |= lots == lots.min()
  return train[~is_held], train[is_held]
