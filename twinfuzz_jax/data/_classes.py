"""Decides which label each class gets: the user's order, the model's, or natural."""

import collections
import pathlib
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from twinfuzz_jax import _errors
from twinfuzz_jax._runtime import _progress

_WNID = re.compile(r"(n\d{8})(?:[\s:,]+(.*))?", re.IGNORECASE)
SYNSET_FILES = ("LOC_synset_mapping.txt", "classes.txt", "synset_words.txt")
_IMAGENET_CLASSES = 1000


class Order(NamedTuple):
  names: tuple[str, ...]  # By label.
  labels: Mapping[str, int]  # Of the classes as the data set calls them.
  guessed: bool = False  # Nothing but the natural order of the names decided it.


def natural_order(name: str) -> tuple[list[str | int], str]:
  """A sort key that ignores letter case and puts 2 before 10."""
  parts = re.split(r"(\d+)", unicodedata.normalize("NFC", name).casefold())
  return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def indices(count: int) -> tuple[str, ...]:
  return tuple(map(str, range(count)))


def listed(names: Iterable[str]) -> str:
  names = list(names)
  more = f" and {len(names) - 10} more" if len(names) > 10 else ""
  return ", ".join(names[:10]) + more


def plain(name: str) -> str:
  """A name without what differs between spellings of it."""
  name = unicodedata.normalize("NFC", name).casefold().strip()
  return str(int(name)) if name.isdecimal() else re.sub(r"[\s_]+", " ", name)


def _short(name: str) -> list[str]:
  """What else "n01440764 tench, Tinca tinca" goes by: its wnid and "tench"."""
  wnid = _WNID.fullmatch(name)
  words = (wnid[2] or "") if wnid else name
  return [plain(words.partition(",")[0]), *([plain(wnid[1])] if wnid else [])]


def match(found: Iterable[str], names: Sequence[str]) -> dict[str, int]:
  """The place in `names` of each found class that fits exactly one of them."""
  exact: dict[str, list[int]] = collections.defaultdict(list)
  loose: dict[str, list[int]] = collections.defaultdict(list)
  short: dict[str, list[int]] = collections.defaultdict(list)
  for label, name in enumerate(names):
    exact[name].append(label)
    loose[plain(name)].append(label)
    for key in set(_short(name)):
      short[key].append(label)
  fits = {f: exact[f] or loose[plain(f)] or short[plain(f)] for f in found}
  return {name: labels[0] for name, labels in fits.items() if len(labels) == 1}


def follow(found: Sequence[str], names: Sequence[str], whose: str) -> Order:
  """The order of `names`, which must cover every class of the folders or tables."""
  labels = match(found, names)
  if missing := [name for name in found if name not in labels]:
    missing = list(dict.fromkeys(missing))
    raise _errors.InputError(
      f"The table labels or class folders {listed(missing)} match none, or several, "
      f"of {whose} ({listed(names)}). Rename them, or list every class once in "
      "`class_names=`."
    )
  return Order(tuple(names), labels)


def read_names(path: pathlib.Path) -> tuple[str, ...]:
  """The class names in a text file, one a line; none if it does not exist."""
  if not path.is_file():
    return ()
  with _errors.reading(path, "Save it as UTF-8 text."):
    lines = path.read_text(encoding="utf-8-sig").splitlines()
  return tuple(filter(None, map(str.strip, lines)))


def read_synsets(folder: pathlib.Path) -> dict[str, str]:
  """Each wnid's readable name, from a list in `folder` or up to four above it."""
  folder = folder.absolute()
  for above in [folder, *folder.parents][:5]:
    for path in filter(pathlib.Path.is_file, (above / n for n in SYNSET_FILES)):
      with _errors.reading(path, "Save it as UTF-8 text."):
        lines = path.read_text(encoding="utf-8-sig").splitlines()
      rows = [row for line in lines if (row := _WNID.fullmatch(line.strip()))]
      if unparsed := [
        f"{line.strip()[:40]!r} (line {number})"
        for number, line in enumerate(lines, 1)
        if line.strip() and not _WNID.fullmatch(line.strip())
      ]:
        _progress.log.warning(
          "Ignoring %d of the lines in %s, which are not like `n01440764 tench`: %s. "
          "A class that is missed moves the labels of those after it.",
          len(unparsed),
          path,
          listed(unparsed),
        )
      if rows:
        names = {
          row[1].lower(): (row[2] or row[1]).partition(",")[0].replace("_", " ")
          for row in rows
        }
        imagenet = len(names) == _IMAGENET_CLASSES
        return dict(sorted(names.items())) if imagenet else names
  return {}


def warn_of_list(folder: pathlib.Path, names: Sequence[str]) -> None:
  """Names a classes.txt that is not read, unless it says what `names` does."""
  path = folder / "classes.txt"
  if path.is_file():
    with _errors.reading(path, "Check its permissions."):
      lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    if [plain(line) for line in lines if line.strip()] != list(map(plain, names)):
      _progress.log.warning(
        "Not using %s, which is read only for ImageNet's wnids. If it has one class "
        "name a line, pass it as `class_names=`.",
        path,
      )


def are_wnids(names: Sequence[str]) -> bool:
  return bool(names) and all(re.fullmatch(r"[nN]\d{8}", name) for name in names)


def _of_wnids(
  found: Sequence[str], model: Sequence[str], synsets: Mapping[str, str]
) -> Order:
  present = sorted({name.lower() for name in found})
  covered = synsets.keys() >= set(present)
  named = bool(model) and tuple(model) != indices(len(model))
  if len(labels := match(found, model)) == len(found):
    return Order(tuple(synsets.get(name.lower(), name) for name in model), labels)
  if covered and len(model) in (0, len(synsets)):
    wnids = list(synsets)
  elif len(model) == _IMAGENET_CLASSES != len(present):
    raise _errors.InputError(
      f"There are folders for {len(present)} wnids, and the model has "
      f"{len(model)} classes, so their labels are unknown. Put ImageNet's "
      "LOC_synset_mapping.txt, or a classes.txt with a line `wnid name` for every "
      "class, beside the folders; or list all wnids in `class_names=`."
    )
  else:
    wnids = present
  names = tuple(synsets.get(wnid, wnid) for wnid in wnids)
  if named and len(model) == len(wnids) == _IMAGENET_CLASSES:
    names = tuple(model)
  elif named and covered:
    labels = match((synsets[wnid] for wnid in present), model)
    if len(labels) == len(present):
      return Order(tuple(model), {f: labels[synsets[f.lower()]] for f in found})
  return Order(names, match(found, wnids))


def of_folders(
  train: Sequence[str],
  test: Sequence[str],
  model: Sequence[str],
  synsets: Mapping[str, str],
  from_table: bool = False,
) -> Order:
  """The order of class folders, or of a table's names, if the user has given none."""
  found = sorted({*train, *test}, key=natural_order)
  if are_wnids(found):
    return _of_wnids(found, model, synsets)
  labels = match(found, model)
  if len(labels) == len(found):
    return Order(tuple(model), labels, guessed=tuple(model) == indices(len(model)))
  if labels and tuple(model) != indices(len(model)):
    _progress.log.warning(
      "The model's classes do not single out %s, so its order is not used. If these "
      "are its classes, rename the folders or give their order in `class_names=`.",
      listed(name for name in found if name not in labels),
    )
  names = sorted(train or test, key=natural_order)
  if len(names) == 1 and from_table:
    raise _errors.InputError(
      f"The label table has only one class, {names[0]}. Label the other pictures, or "
      "list all classes in `class_names=`."
    )
  if len(names) == 1:
    raise _errors.InputError(
      f"There is only one class folder, {names[0]}. Name that folder itself to use its "
      "pictures without labels, or list all classes in `class_names=`."
    )
  return follow(found, names, "the training classes")._replace(guessed=True)


def of_arrays(
  stored: Sequence[str], model: Sequence[str], synsets: Mapping[str, str]
) -> Order:
  """The order of classes that a file numbers and names: its own, or the model's."""
  if are_wnids(stored) and list(stored) == sorted(stored):
    return _of_wnids(stored, model, synsets)
  labels = match(stored, model) if tuple(model) != indices(len(model)) else {}
  if len(set(labels.values())) == len(stored):
    return Order(tuple(model), labels)
  return Order(tuple(stored), {})
