"""Reads one label table: a picture's file name and its class in each row."""

import collections
import pathlib
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from twinfuzz_jax import _errors
from twinfuzz_jax.data import _arrays, _classes
from twinfuzz_jax.data._label_tables import _columns, _csv, _file_lookup

Label = int | str  # A class index, or a class name.

# What spreadsheets, pandas and annotation tools write for "no value".
_MISSING = re.compile(r"|n/?a|nan|null|<na>|unlabell?ed|[-?]|#[A-Z/0]+[!?]?", re.I)


class Entry(NamedTuple):
  """What a table says of one picture."""

  label: Label
  place: str  # For messages: "line 7 of labels.csv".
  split: str | None = None


class Table(NamedTuple):
  path: pathlib.Path
  entries: dict[str, Entry]  # By picture.
  names: dict[int, str]  # The class names by index, where the table has both.
  order: tuple[str, ...]  # The class names, where its columns put them in order.
  notes: list[str]  # What to warn of, if the table is used.
  declared: bool = False  # Its header says that it holds classes.


def _of_one_hot(
  path: pathlib.Path, columns: _columns.Columns, row: _csv.Row
) -> str | None:
  marked = []
  for column in columns.classes:
    name, cell = columns.header[column], row.cells[column]
    if cell and _csv.number(cell) not in (0, 1):
      raise _errors.InputError(
        f"Line {row.line} of {path} has {cell!r} in the one-hot column {name}. Write "
        "0 or 1."
      )
    if _csv.number(cell):
      marked.append(name)
  if len(marked) > 1:
    raise _errors.InputError(
      f"Line {row.line} of {path} marks several classes: {_classes.listed(marked)}. "
      'Mark one in each row, or add a column "label" with the class.'
    )
  return marked[0] if marked and not _MISSING.fullmatch(marked[0]) else None


def _as_indices(path: pathlib.Path, cells: dict[int, str]) -> dict[int, Label] | None:
  """The class indices by line; None if the cells are class names."""
  values = {line: _csv.number(cell) for line, cell in cells.items()}
  texts = sum(value is None for value in values.values())
  # With many words, numbers are names too. A rare word is refused below as a typo.
  tolerated = max(len(cells) // 50, 1) if len(cells) >= 5 else 0
  if texts > tolerated:
    return None
  indices: dict[int, Label] = {}
  for line, value in values.items():
    if value is None or not (value.is_integer() and 0 <= value < _arrays.MAX_CLASSES):
      raise _errors.InputError(
        f"Line {line} of {path} has the class {cells[line]!r}, in a column of numbers. "
        f"Class indices are whole numbers from 0 to {_arrays.MAX_CLASSES - 1}. Correct "
        "it, remove the row, or write every class as a name."
      )
    indices[line] = int(value)
  return indices


def _spelling(name: str) -> str:
  """What "Cat", "cat" and "cat." share. The letters A and a stay two classes."""
  plain = _classes.plain(unicodedata.normalize("NFKC", name)).rstrip(".")
  return plain if len(plain) > 1 else name


def _of_column(
  path: pathlib.Path, rows: Sequence[_csv.Row], column: int, notes: list[str]
) -> dict[int, Label]:
  """The labels by line, of the rows that have one."""
  cells = {row.line: row.cells[column] for row in rows}
  cells = {line: cell for line, cell in cells.items() if not _MISSING.fullmatch(cell)}
  if (indices := _as_indices(path, cells)) is not None:
    return indices
  usual: dict[str, str] = {}
  for name, _ in collections.Counter(cells.values()).most_common():
    if re.match(r"""[\[{]["'\[{]|.*[\x00-\x08\x0e-\x1f]""", name):  # A list, or junk.
      line = next(line for line, cell in cells.items() if cell == name)
      raise _errors.InputError(
        f"Line {line} of {path} has the class {name!r}. Write one plain name."
      )
    usual.setdefault(_spelling(name), " ".join(name.split()))
  names = {cell: usual[_spelling(cell)] for cell in set(cells.values())}
  if respelled := [
    f"{cell!r} as {names[cell]!r} (line {line})"
    for line, cell in cells.items()
    if cell != names[cell]
  ]:
    notes.append(f"In {path}, reading the class {_classes.listed(respelled)}.")
  return {line: names[cell] for line, cell in cells.items()}


def _labels(
  path: pathlib.Path,
  columns: _columns.Columns,
  rows: Sequence[_csv.Row],
  notes: list[str],
) -> tuple[dict[int, Label], dict[int, str]]:
  """The labels by line, and the class names by index if the table has both."""
  if columns.one_hot:
    marks = {row.line: _of_one_hot(path, columns, row) for row in rows}
    return {line: name for line, name in marks.items() if name}, {}
  versions = [_of_column(path, rows, column, notes) for column in columns.classes]
  versions.sort(key=lambda labels: not isinstance(next(iter(labels.values()), ""), int))
  labels, names = versions[0], {}
  for other in versions[1:]:
    pairs = {(labels.get(row.line), other.get(row.line)) for row in rows}
    renames = len(pairs) == len(dict(pairs)) == len({b for _, b in pairs})
    named = {a: b for a, b in pairs if isinstance(a, int) and isinstance(b, str)}
    if not (other == labels or (renames and named)):
      raise _errors.InputError(
        f"In {path}, the columns "
        f"{_classes.listed(columns.header[c] for c in columns.classes)} could each be "
        "the class, and they disagree. Remove all but one of them."
      )
    names.update(named)
  return labels, names


def _pictures(
  path: pathlib.Path,
  columns: _columns.Columns,
  lookup: _file_lookup.Lookup,
  notes: list[str],
) -> list[tuple[_csv.Row, str]]:
  """Each row that has a picture, with that picture."""
  matches = [(row, lookup.find(row.cells[columns.file])) for row in columns.rows]
  # If a row names train/1.png, then the row for test/1.png is about another picture.
  certain = {file for _, match in matches if not match.moved for file in match.files}
  found, lost = [], []
  for row, (files, moved) in matches:
    cell = row.cells[columns.file]
    files = [file for file in files if not (moved and file in certain)]
    if len(files) > 1:
      raise _errors.InputError(
        f"{cell} on line {row.line} of {path} could be any of "
        f"{_classes.listed(files)}. Write the paths in full, or name the folder that "
        "the table is about as the data set, and the table with `labels=`."
      )
    if files:
      found.append((row, files[0]))
    else:
      lost.append(f"{cell or 'an empty name'} (line {row.line})")
  if not found:
    raise _columns.NoLabelsError(
      path,
      "names none of the pictures",
      f"Write their paths as in {lookup.files[0]}.",
      may_hold_labels=False,
    )
  if lost:
    notes.append(
      f"Ignoring {len(lost)} of the rows in {path}, for which there is no picture: "
      f"{_classes.listed(lost)}."
    )
  return found


def read(path: pathlib.Path, lookup: _file_lookup.Lookup) -> Table:
  """Reads a table. Raises `NoLabelsError` if it labels none of the pictures."""
  columns = _columns.find(path, _csv.read(path), lookup)
  notes: list[str] = []
  found = _pictures(path, columns, lookup, notes)
  labels, names = _labels(path, columns, [row for row, _ in found], notes)
  if not labels:
    raise _columns.NoLabelsError(
      path, "has no class in any row", "Fill them in.", may_hold_labels=False
    )
  entries: dict[str, Entry] = {}
  repeated = []
  for row, file in found:
    if row.line not in labels:
      continue
    entry = Entry(labels[row.line], f"line {row.line} of {path}")
    if columns.split is not None:
      cell = row.cells[columns.split]
      split = _columns.split_of(cell, columns.header[columns.split])
      if split is None:
        raise _errors.InputError(
          f"Line {row.line} of {path} has the split {cell!r}. Write train, test or val."
        )
      entry = entry._replace(split=split)
    earlier = entries.setdefault(file, entry)
    if (earlier.label, earlier.split) != (entry.label, entry.split):
      raise _errors.InputError(
        f"The rows for {file} disagree: {_said(earlier)}, but {_said(entry)}. Keep "
        "one row for each picture."
      )
    if earlier is not entry:
      repeated.append(f"{file} (line {row.line})")
  if repeated:
    notes.append(f"{path} repeats {_classes.listed(repeated)}; each counts once.")
  if not columns.names_its_classes and (name := columns.header[columns.classes[0]]):
    notes.append(
      f'Taking the column "{name}" of {path} for the class. If it is, call it "label" '
      "to say so; if not, pass `labels='none'`."
    )
  order = [columns.header[column] for column in columns.classes if columns.one_hot]
  order = [name for name in order if not _MISSING.fullmatch(name)]
  return Table(path, entries, names, tuple(order), notes, columns.names_its_classes)


def _said(entry: Entry) -> str:
  split = f" ({entry.split})" if entry.split else ""
  return f"{entry.place} says {entry.label}{split}"
