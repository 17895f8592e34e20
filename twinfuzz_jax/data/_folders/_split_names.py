"""Tells from the name of a folder or a table which split it holds."""

import re
from collections.abc import Collection

TRAIN, TEST, VALIDATION = "train", "test", "validation"
_WORDS = {
  **dict.fromkeys(("train", "training"), TRAIN),
  **dict.fromkeys(("test", "testing"), TEST),
  **dict.fromkeys(("val", "valid", "validation", "validate", "eval"), VALIDATION),
}
_FILLER = (
  "images?|imgs?|pictures?|pics|photos?|jpe?gs?|pngs?|files|data(?:set)?|set|split|"
  "input|final|part|batch|labels?"
)
_JOINED = re.compile(f"({'|'.join(_WORDS)})({_FILLER})")


def words(name: str) -> list[str]:
  """The lower-case words of "seg_train", "trainLabels" or "trainset2", not digits."""
  spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
  found: list[str] = []
  for word in re.findall(r"[^\W\d_]+", spaced):
    joined = _JOINED.fullmatch(word)
    found += joined.groups() if joined else [word]
  return found


def mentioned(name: str) -> str | None:
  """The split that a name mentions, if it mentions exactly one."""
  splits = {_WORDS[word] for word in words(name) if word in _WORDS}
  return splits.pop() if len(splits) == 1 else None


def _subject(name: str) -> list[str]:
  """What a name says besides its split and words like "images"."""
  return [w for w in words(name) if w not in _WORDS and not re.fullmatch(_FILLER, w)]


def is_container(name: str) -> bool:
  """Whether a folder's name, like "images" or "train2", says nothing of a class."""
  return bool(words(name)) and not _subject(name)


def of_folders(names: Collection[str]) -> dict[str, str]:
  """The split of each of these sibling folders that is named like one.

  "train_images" is, and so are "seg_train" and "seg_test" together. "bullet_train"
  and "test_tube" are not.
  """
  splits = {name: split for name in names if (split := mentioned(name))}
  return {
    name: split
    for name, split in splits.items()
    if not _subject(name)
    or any(s != split and _subject(n) == _subject(name) for n, s in splits.items())
  }
