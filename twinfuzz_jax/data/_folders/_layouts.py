"""Finds the splits, domains and classes in a folder of pictures."""

import collections
import os
import pathlib
from collections.abc import Sequence

import numpy as np

from twinfuzz_jax import _errors
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.data import _classes, _first_release, _found
from twinfuzz_jax.data._folders import _split_names
from twinfuzz_jax.data._folders._scan import Folder
from twinfuzz_jax.data._label_tables import _discover, _file_lookup, _make_splits, _rows
from twinfuzz_jax.data._pictures import _picture_split

_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")  # The preferred first.


def _check_loose(root: pathlib.Path, folder: Folder) -> None:
  """Ignores a few pictures beside the class folders, such as a cover; refuses many."""
  if not (folder.files and folder.folders):
    return
  smallest = min(len(list(f.all_files())) for f in folder.folders.values())
  if len(folder.folders) < 2 or len(folder.files) > max(smallest // 2, 1):
    raise _errors.InputError(
      f"{root / folder.path} holds both pictures ({folder.files[0]}) and folders of "
      f"pictures ({_classes.listed(folder.folders)}). Move every picture into a class "
      "folder, or all into one folder for a set without labels."
    )
  _progress.log.warning(
    "Ignoring %s, outside the class folders.", _classes.listed(folder.files)
  )


def _check_classes(root: pathlib.Path, folder: Folder) -> None:
  """Warns, or refuses, if the class folders look like splits or like a copy."""
  names = folder.folders
  for name, child in names.items():
    again = (child.unwrapped().folders.keys() - {name}) & names.keys()
    if len(again) > 1 and len(again) == len(names) - 1:
      raise _errors.InputError(
        f"{root / child.path} holds the class folders beside it once more, so it is "
        "no class. Name that folder itself, or move it away."
      )
  mentions = [name for name in names if _split_names.mentioned(name)]
  odd = list(_split_names.of_folders(names))
  if 2 * len(mentions) >= len(names):
    odd = mentions
  if odd and len(names) > 1:
    _progress.log.warning(
      "Taking %s in %s for classes, though named like splits. If they are splits, "
      "name one as the data set, and another with `test=`.",
      _classes.listed(odd),
      root / folder.path,
    )


def _split(root: pathlib.Path, parts: Sequence[Folder]) -> _picture_split.Pictures:
  """One split from folders that hold class folders, or from one that holds none."""
  files: list[str] = []
  labels: list[int] = []
  classes: dict[str, int] = {}
  # Domains may spell one class in two ways; within a folder, A and a are two.
  spellings = [{_classes.plain(name) for name in part.folders} for part in parts]
  exact = any(len(s) < len(p.folders) for s, p in zip(spellings, parts, strict=True))
  first: dict[str, str] = {}
  for part in parts:
    _check_loose(root, part)
    if not _first_release.applies():
      _check_classes(root, part)
    for name, folder in part.folders.items():
      name = first.setdefault(name if exact else _classes.plain(name), name)
      files.extend(folder.all_files())
      labels += [classes.setdefault(name, len(classes))] * (len(files) - len(labels))
  return _picture_split.of_files(
    root,
    files if classes else parts[0].files,
    np.array(labels, np.int64) if classes else None,
    what=str(root / os.path.commonpath([part.path for part in parts])),
    slot=[part.path for part in parts],
    folders=tuple(classes),
  )


def _contents(split: Folder, top: Folder) -> Folder:
  """The folder that holds a split's class folders, or its unlabelled pictures."""
  folder = split.unwrapped()
  if _first_release.applies() or folder.files or len(folder.folders) != 1:
    return folder
  ((name, inner),) = folder.folders.items()
  if any(len(f.folders) > 1 and name in f.folders for f in top.folders.values()):
    return folder
  # As in test/images and seg_pred/seg_pred, where the inner folder is no class.
  repeated = name in split.path.split("/")
  return inner if repeated or _split_names.is_container(name) else folder


def _split_folders(top: Folder) -> tuple[list[Folder], list[Folder]]:
  """The contents of the training folders and the test folders, the preferred first."""
  plain = {name.lower(): name for name in top.folders}
  trains, tests = ([plain[n] for n in names if n in plain] for names in (_TRAIN, _TEST))
  if not _first_release.applies():
    named = _split_names.of_folders(top.folders)
    if len(top.folders) > 2 * len(named) + 1:
      # Among many folders, one that holds only pictures is a class like the others.
      named = {n: split for n, split in named.items() if top.folders[n].folders}
    for names, split in (
      (trains, _split_names.TRAIN),
      (tests, _split_names.TEST),
      (tests, _split_names.VALIDATION),
    ):
      names += [n for n in named if named[n] == split and n not in names]
  return (
    [_contents(top.folders[name], top) for name in trains],
    [_contents(top.folders[name], top) for name in tests],
  )


def _by_split(root: pathlib.Path, top: Folder) -> _found.Found | None:
  """Reads `train` and `test` folders; None if they are not that."""
  trains, tests = _split_folders(top)
  if len(trains + tests) < min(len(top.folders), 2) or not trains + tests:
    # "train" may be a class of vehicles, unless it holds classes of its own.
    for folder in trains + tests:
      if len(folder.folders) > 1 and not folder.files:
        raise _errors.InputError(
          f"{root / folder.path} may be a split or one of the classes "
          f"{_classes.listed(top.folders)}. If a split, name that folder itself; if a "
          "class, put its pictures directly in it."
        )
    return None
  _check_loose(root, top)
  tests.sort(key=lambda folder: not folder.folders)  # Contests hide the test labels.
  if trains and tests and trains[0].folders and not tests[0].folders:
    raise _errors.InputError(
      f"{root / tests[0].path} has no class folders, so its pictures have no labels. "
      f"Sort them into classes, or name {root / trains[0].path} alone and a fifth of "
      "it is held out."
    )
  used = trains[:1] + tests[:1]
  for folder in top.folders.values():
    if not any(other.path.startswith(folder.path) for other in used):
      _progress.log.warning("Not using the pictures in %s.", root / folder.path)
  train, test = (_split(root, f[:1]) if f else None for f in (trains, tests))
  return _found.Found(train, test)


def _has_domains(top: Folder) -> bool:
  """Whether the second level names the classes: the same names recur there."""
  names = collections.Counter(
    name
    for domain in top.folders.values()
    for name in {_classes.plain(name) for name in domain.folders}
  )
  nested = all(domain.folders for domain in top.folders.values())
  return nested and len(names) > 1 and max(names.values()) > 1


def _domain(top: Folder, name: str) -> Folder:
  if not (place := _classes.match([name], list(top.folders))):
    raise _errors.unknown("`test_domain=`", name, top.folders)
  return list(top.folders.values())[place[name]]


def _by_domain(root: pathlib.Path, top: Folder, held: str | None) -> _found.Found:
  domains = list(top.folders)
  if held is None:
    raise _errors.InputError(
      f"{root} looks like domain/class folders, with the domains "
      f"{_classes.listed(domains)}. Choose the one to test on with `test_domain=`, or "
      "name one domain's folder. If those are classes, put the pictures directly in "
      "them."
    )
  test = _domain(top, held)
  _check_loose(root, top)
  rest = [folder for folder in top.folders.values() if folder is not test]
  return _found.Found(_split(root, rest), _split(root, [test]), has_domains=True)


def _with_domains_unwrapped(top: Folder) -> Folder:
  """Office-31 has domain/images/class, whose domains must not pass for classes."""
  if _first_release.applies() or _has_domains(top):
    return top
  folders = {name: folder.unwrapped() for name, folder in top.folders.items()}
  unwrapped = Folder(top.path, top.files, folders)
  return unwrapped if _has_domains(unwrapped) else top


def _by_folders(
  root: pathlib.Path, top: Folder, test_domain: str | None
) -> _found.Found:
  domains = _with_domains_unwrapped(top)
  found = None if test_domain and _has_domains(domains) else _by_split(root, top)
  if found is None and _has_domains(domains):
    found = _by_domain(root, domains, test_domain)
  return found or _found.Found(_split(root, [top]), None)


def _class_folders(top: Folder) -> tuple[dict[str, str], bool]:
  """Each picture's class folder, and whether those label every split that is needed."""
  trains, tests = _split_folders(top)
  domains = _with_domains_unwrapped(top)
  if len(trains + tests) >= min(len(top.folders), 2) and trains + tests:
    groups = [group for group in (trains, tests) if group]
  else:
    groups = [list(domains.folders.values()) if _has_domains(domains) else [top]]

  def has_classes(part: Folder) -> bool:
    few_loose = len(part.files) <= len(list(part.all_files())) // 2
    named = not all(map(_split_names.is_container, part.folders))
    return named and few_loose and (len(part.folders) > 1 or part is not top)

  classes = {
    file: name
    for group in groups
    for part in filter(has_classes, group)
    for name, folder in part.folders.items()
    for file in folder.all_files()
  }
  return classes, all(any(map(has_classes, group)) for group in groups)


def _by_tables(
  root: pathlib.Path,
  top: Folder,
  others: Sequence[str],
  chosen: pathlib.Path | None,
  test_domain: str | None,
) -> _found.Found | None:
  """Reads the pictures by their label tables; None if the folders are to be read."""
  classes, complete = _class_folders(top)
  others = [name for name in others if not _discover.is_harmless(root / name)]
  if complete and not (others or chosen):
    return None
  lookup = _file_lookup.Lookup(root, top)
  if chosen:
    tables = [_discover.read(root, chosen, lookup)]
    if not tables[0].entries:
      raise _errors.InputError(f'{chosen} has no classes. Fill in a column "label".')
  else:
    tables, unread = _discover.discover(root, others, lookup, needed=not complete)
    if complete:
      _make_splits.check_against_folders(tables, classes, lookup.splits)
      tables = []
    elif not classes:
      tables = tables or _discover.from_file_names(root, lookup)
      if not tables:
        _discover.check_unlabelled(root, unread, lookup)
  used = {os.path.realpath(table.path) for table in tables}
  unused = [name for name in others if name.lower().endswith(_rows.MAY_HOLD_LABELS)]
  unused = [name for name in unused if not name.endswith(_classes.SYNSET_FILES)]
  if unused := [name for name in unused if os.path.realpath(root / name) not in used]:
    what = f"{_classes.listed(unused)} in {root}"
    _progress.log.warning("Not using %s. `labels=` names a table of labels.", what)
  if not tables:
    return None
  held = _domain(top, test_domain).all_files() if test_domain and top.folders else ()
  return _make_splits.read(root, tables, lookup, classes, set(held))


def read(
  root: pathlib.Path,
  tree: Folder,
  others: Sequence[str],
  test_domain: str | None,
  labels: pathlib.Path | str | None,
) -> _found.Found:
  """Reads what `_scan.scan` listed. With `labels` None, it looks for tables."""
  top, found = tree.unwrapped(), None
  if labels != _discover.NONE:
    chosen = None if labels is None else pathlib.Path(labels)
    found = _by_tables(root, top, others, chosen, test_domain)
  found = found or _by_folders(root, top, test_domain)
  return found._replace(folder=root / top.path)
