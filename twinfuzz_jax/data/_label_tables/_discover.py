"""Chooses among the tables in a folder of pictures, and says which are not used."""

import os
import pathlib
import posixpath
import re
from collections.abc import Iterable, Sequence

from twinfuzz_jax import _errors
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.data import _classes
from twinfuzz_jax.data._folders import _scan, _split_names
from twinfuzz_jax.data._label_tables import _columns, _file_lookup, _parse

NONE = "none"  # In place of a table's path: ignore every table.
_OR_NONE = "To ignore every table, pass `labels='none'`."
_MAX_BYTES = 2**28  # A larger file is read only if it is asked for.
_MAX_TEXT_BYTES = 2**24
# A contest's sample submission has the form of labels, with made-up classes.
_NOT_LABELS = re.compile(r"submission|submit|predictions?|preds")
_LABEL_WORDS = {"label", "labels", "classes", "annotations", "truth", "gt"}
_CLASS_IN_NAME = re.compile(r"([^\W\d_]+)\.\d+\.\w+")  # As in cat.12.jpg.


def split_in_name(path: pathlib.Path) -> str | None:
  return _split_names.mentioned(path.stem)


def is_named_like_labels(path: pathlib.Path) -> bool:
  named = _LABEL_WORDS.intersection(_split_names.words(path.stem))
  is_table = path.name.lower().endswith(_scan.TABLE_SUFFIXES)
  return is_table and (bool(named) or split_in_name(path) == _split_names.TRAIN)


def _read(
  root: pathlib.Path, path: pathlib.Path, lookup: _file_lookup.Lookup
) -> _parse.Table:
  """Reads a table as being about the pictures nearest to it, or else about any."""
  folder = pathlib.Path(os.path.relpath(path.parent, root)).as_posix()
  folder = "" if folder == "." or folder.startswith("..") else folder
  split = split_in_name(path)
  # Validation pictures are often kept among the training pictures.
  if split == _split_names.VALIDATION and split not in lookup.splits.values():
    split = _split_names.TRAIN
  try:
    return _parse.read(path, lookup.seen_from(folder, split))
  except _columns.NoLabelsError as error:
    if error.may_hold_labels or not (split and lookup.splits):
      raise
    return _parse.read(path, lookup.seen_from(folder, None))


def _why_unread(path: pathlib.Path) -> str | None:
  """Why a file is not even opened, if it is not."""
  suffix = path.suffix.lower()
  if any(map(_NOT_LABELS.search, _split_names.words(path.stem))):
    return "is named like predictions"
  if suffix not in (*_scan.TABLE_SUFFIXES, ".txt"):
    return "is not CSV or TSV"
  limit = _MAX_TEXT_BYTES if suffix == ".txt" else _MAX_BYTES
  return "is very large" if path.is_file() and path.stat().st_size > limit else None


def warn_unused(reasons: dict[pathlib.Path, str]) -> None:
  if reasons:
    _progress.log.warning(
      "Not using %s. If the labels are there, name that file, saved as CSV, with "
      "`labels=`.",
      _classes.listed(f"{path} (it {reason})" for path, reason in reasons.items()),
    )


def named(
  root: pathlib.Path,
  path: pathlib.Path,
  found: Iterable[str],
  lookup: _file_lookup.Lookup,
) -> _parse.Table:
  """The table that the user chose."""
  table = _read(root, path, lookup)
  others = [root / name for name in found]
  others = [p for p in others if os.path.realpath(p) != os.path.realpath(path)]
  if others:
    _progress.log.warning(
      "Using %s, and not %s.", path, _classes.listed(map(str, others))
    )
  return table


def discover(
  root: pathlib.Path, found: Sequence[str], lookup: _file_lookup.Lookup, needed: bool
) -> tuple[list[_parse.Table], dict[pathlib.Path, str]]:
  """The tables that label some pictures, and why each other one does not.

  Args:
    found: The files that may be tables, as paths from `root`.
    needed: Whether the folders give no classes. A faulty table is then an error,
      because scores without its labels would look right and be wrong.
  """
  tables: list[_parse.Table] = []
  unused: dict[pathlib.Path, str] = {}
  unclear: list[_errors.InputError] = []
  for path in (root / name for name in found):
    if reason := _why_unread(path):
      unused[path] = reason
      continue
    try:
      tables.append(_read(root, path, lookup))
    except _columns.NoLabelsError as error:
      unused[path] = error.reason
      if error.may_hold_labels or is_named_like_labels(path):
        unclear.append(error)
    except _errors.InputError as error:
      if needed:
        raise _errors.InputError(
          f"{error} If that file holds no labels, move it away, name another with "
          "`labels=`, or pass `labels='none'`."
        ) from error
      unused[path] = f"cannot be read as labels: {error}"
  if needed and unclear and not tables:
    raise _errors.InputError(f"{unclear[0]} {_OR_NONE}") from unclear[0]
  return tables, unused


def from_file_names(
  root: pathlib.Path, lookup: _file_lookup.Lookup
) -> list[_parse.Table]:
  """Kaggle's Dogs vs. Cats has no table: its training pictures are like cat.0.jpg."""
  files = [f for f, split in lookup.splits.items() if split == _split_names.TRAIN]
  if not lookup.splits and _split_names.mentioned(root.name) == _split_names.TRAIN:
    files = lookup.files
  entries = {}
  for file in files:
    match = _CLASS_IN_NAME.fullmatch(posixpath.basename(file))
    if match is None:
      return []
    entries[file] = _parse.Entry(match[1], str(root / file))
  if len({entry.label for entry in entries.values()}) < 2:
    return []
  note = (
    f"Taking the classes in {root} from file names such as {files[0]}. To use the "
    "pictures without labels, pass `labels='none'`."
  )
  return [_parse.Table(root, entries, {}, (), [note])]


def warn_of_tables_above(root: pathlib.Path) -> None:
  """Names the labels that lie next to a folder of unlabelled pictures.

  They are not read unasked: the folder above may hold anything.
  """
  above = pathlib.Path(os.path.abspath(root)).parent
  if os.access(above, os.R_OK):
    paths = (above / name for name in sorted(_scan.entries(above)[0]))
    warn_unused({p: f"lies outside {root}" for p in paths if is_named_like_labels(p)})
