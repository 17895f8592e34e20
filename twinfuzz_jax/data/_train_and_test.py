"""Finds the training and the test split in one data set, or in two."""

import os
import pathlib

from twinfuzz_jax import _errors
from twinfuzz_jax.data import _classes, _first_release, _found
from twinfuzz_jax.data._folders import _split_names
from twinfuzz_jax.data._formats import _detect
from twinfuzz_jax.data._formats._detect import Name
from twinfuzz_jax.data._label_tables import _discover, _rows
from twinfuzz_jax.data._pictures import _picture_split


def _is_for_test(table: pathlib.Path, name: Name, test: Name) -> bool:
  """Whether a label table is about the second of two data sets."""
  if not (_detect.is_picture_folder(name) and _detect.is_picture_folder(test)):
    return _detect.is_picture_folder(test)
  real = pathlib.Path(os.path.realpath(table))
  inside = [real.is_relative_to(os.path.realpath(n)) for n in (name, test)]
  named = _discover.split_in_name(table) not in (None, _split_names.TRAIN)
  return named or (inside[1] and not inside[0])


def _stems(*parts: _found.Part | None) -> set[str]:
  files = (p.files or () for p in parts if isinstance(p, _picture_split.Pictures))
  return {pathlib.Path(file).stem for names in files for file in names}


def _read_sets(
  name: Name, test: Name | None, layout: str, domain: str | None, labels: Name | None
) -> list[_found.Found]:
  """Reads one data set or two, each with the label table that is meant for it."""
  names = [name] if test is None else [name, test]
  if _first_release.applies() or labels == _discover.NONE:
    return [_detect.read(n, layout, domain, _discover.NONE) for n in names]
  if labels is None:
    return [_detect.read(n, layout, domain) for n in names]
  table = pathlib.Path(labels).expanduser()
  if not any(map(_detect.is_picture_folder, names)):
    _detect.read(name, layout, domain)  # A misspelt path is the likelier mistake.
    raise _errors.InputError(
      f"`labels=` is for a folder of pictures, and {name} is not one. Leave it out."
    )
  if test is not None and _is_for_test(table, name, test):
    first = _detect.read(name, layout, domain)
    return [first, _detect.read(test, layout, domain, table)]
  first = _detect.read(name, layout, domain, table)
  if test is None:
    return [first]
  try:
    second = _detect.read(test, layout, domain)
  except _rows.NoLabelsError:  # The file that stopped it may be the chosen table.
    second = _detect.read(test, layout, domain, _discover.NONE)
  # One table may label both folders, if no name could mean a picture in either.
  part = second.train if second.test is None else second.test
  ours, theirs = _stems(first.train, first.test), _stems(second.train, second.test)
  if part and part.labels is None and theirs and ours.isdisjoint(theirs):
    second = _detect.read(test, layout, domain, table)
  return [first, second]


def find(
  name: Name,
  test: Name | None,
  layout: str,
  test_domain: str | None,
  labels: Name | None,
) -> tuple[list[_found.Part], list[_found.Found]]:
  """The training split, then the test split if there is one; and their sets."""
  sets = _read_sets(name, test, layout, test_domain, labels)
  if test_domain is not None and not any(found.has_domains for found in sets):
    raise _errors.InputError(
      f"{name} is not a tree of domain/class folders. Leave `test_domain=` out, or "
      "name the folder that holds the domains."
    )
  first, last = (
    [part for part in (found.train, found.test) if part is not None]
    for found in (sets[0], sets[-1])
  )
  ours, theirs = sets[0].class_names, sets[-1].class_names
  if ours and theirs and ours != theirs:
    raise _errors.InputError(
      f"{name} and {test} name different classes: {_classes.listed(ours)} against "
      f"{_classes.listed(theirs)}. Save both with the same classes, in the same order."
    )
  return first if test is None else [first[0], last[-1]], sets
