"""Reads one label table: a picture's file name and its class in each row."""

import collections
import pathlib
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from twinfuzz_jax import _errors
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.data import _arrays, _classes
from twinfuzz_jax.data._folders import _split_names
from twinfuzz_jax.data._label_tables import _columns, _file_lookup, _rows

Label = int | str  # A class index, or a class name.

# What spreadsheets, pandas and annotation tools write for "no value".
_MISSING = re.compile(r"|n/?a|nan|null|<na>|unlabell?ed|[-?]|#[A-Z/0]+[!?]?", re.I)
# A list or a record, as JSON has them; or junk, such as an open quote's further lines.
_NOT_A_NAME = re.compile(r"""[\[{]["'\[{]|\[[\d., ]*\]$|.*[\x00-\x08\n\x0e-\x1f]""")


class Entry(NamedTuple):
  """What a table says of one picture."""

  file: str
  label: Label
  place: str  # For messages: "line 7 of labels.csv".
  split: str | None = None


class Table(NamedTuple):
  path: pathlib.Path
  entries: list[Entry]
  names: dict[Label, str]  # Of the labels, where the table puts its classes in order.


def _spelling(name: str) -> str:
  """What "Cat", "cat" and "cat." share. The letters A and a stay two classes."""
  plain = _classes.plain(unicodedata.normalize("NFKC", name)).rstrip(".")
  return plain if len(plain) > 1 else name


def _several(counts: Mapping[str, int], column: str) -> list[str]:
  """The cells that list classes: numbers, tags, or names that also stand alone."""
  alone = {_spelling(cell): count for cell, count in counts.items()}
  lists = {}
  for cell in counts:
    for separator in (r"[,;|+&/]", r"[,;|\s]"):
      parts = [part.strip() for part in re.split(separator, cell) if part.strip()]
      rarest = min((alone.get(_spelling(part), 0) for part in parts), default=0)
      listing = column.lower() == "tags" or re.fullmatch(r"[\d,;|\s]+", cell)
      if len(set(parts)) > 1 and (rarest or listing):
        lists[cell] = bool(listing) or 2 * counts[cell] < rarest
  # Among many classes, a few are such names by chance: ImageNet has "ski mask".
  return [cell for cell, sure in lists.items() if sure or 50 * len(lists) > len(counts)]


def of_column(cells: dict[str, str], column: str) -> dict[str, Label]:
  """The labels by place, of the cells that have one."""
  cells = {place: cell for place, cell in cells.items() if not _MISSING.fullmatch(cell)}
  counts = collections.Counter(cells.values())
  places = {cell: place for place, cell in reversed(cells.items())}
  for cell in [*filter(_NOT_A_NAME.match, counts), *_several(counts, column)]:
    remedy = (
      "Give each picture one. If it is one name, join its words with underscores."
    )
    raise _rows.RowError(places[cell], f"has {cell[:80]!r}, not one class. {remedy}")
  values = {cell: _rows.number(cell) for cell in counts}
  words = sum(counts[cell] for cell in counts if values[cell] is None)
  # With many words, numbers are names too. A rare word is refused as a typo.
  if words <= (max(len(cells) // 50, 1) if len(cells) >= 5 else 0):
    for cell, value in values.items():
      if value is None or not (value.is_integer() and 0 <= value < _arrays.MAX_CLASSES):
        raise _rows.RowError(
          places[cell],
          f"has the class {cell!r}, in a column of numbers. Class indices are whole "
          f"numbers from 0 to {_arrays.MAX_CLASSES - 1}. Correct it, remove the row, "
          "or write every class as a name.",
        )
    return {place: int(float(cell)) for place, cell in cells.items()}
  usual: dict[str, str] = {}
  names = {
    cell: usual.setdefault(_spelling(cell), " ".join(cell.split()))
    for cell, _ in counts.most_common()
  }
  if other := [f"{c!r} as {n!r} ({places[c]})" for c, n in names.items() if c != n]:
    _progress.log.warning("Reading the class %s.", _classes.listed(other))
  return {place: names[cell] for place, cell in cells.items()}


def numbered(labels: Sequence[Label]) -> tuple[np.ndarray, tuple[str, ...]]:
  """Labels as numbers, and the names that they stand for unless they were indices."""
  if all(isinstance(label, int) for label in labels):
    return np.array(labels, np.int64), ()
  names = {name: i for i, name in enumerate(dict.fromkeys(map(str, labels)))}
  return np.array([names[str(label)] for label in labels], np.int64), tuple(names)


def _of_one_hot(place: str, row: _rows.Row, names: Mapping[int, str]) -> str:
  marks = {
    names[c]: x for c, x in row.cells.items() if c in names and _rows.number(x) != 0
  }
  if [_rows.number(cell) for cell in marks.values()] not in ([], [1]):
    remedy = 'Write 1 for one class and 0 for the rest, or add a column "label".'
    marked = _classes.listed(f"{cell!r} for {name}" for name, cell in marks.items())
    raise _rows.RowError(place, f"has {marked}. {remedy}")
  return "".join(marks)


def _labels(
  path: pathlib.Path, columns: _columns.Columns, rows: Mapping[str, _rows.Row]
) -> tuple[Mapping[str, Label], dict[Label, str]]:
  """The labels by place, and `Table.names`."""
  heads = {column: columns.header.get(column, "") for column in columns.classes}
  names: dict[Label, str] = {}
  if columns.one_hot or not heads:
    marks = {place: _of_one_hot(place, row, heads) for place, row in rows.items()}
    names = {name: name for name in heads.values() if not _MISSING.fullmatch(name)}
    return {place: name for place, name in marks.items() if name in names}, names
  # Beside a column of indices, another may give their names.
  versions = [
    of_column({place: row.cells.get(c, "") for place, row in rows.items()}, name)
    for c, name in heads.items()
  ]
  labels = min(versions, key=lambda v: isinstance(next(iter(v.values()), ""), str))
  for other in (version for version in versions if version != labels):
    pairs = {(labels.get(place), other.get(place)) for place in rows}
    names = {a: b for a, b in pairs if isinstance(a, int) and isinstance(b, str)}
    if not (names and len(pairs) == len(dict(pairs)) == len({b for _, b in pairs})):
      what = f"the columns {_classes.listed(heads.values())} could each be the class"
      raise _errors.InputError(f"In {path}, {what}. Remove all but one of them.")
  for name in heads.values() if path.suffix.lower() == ".parquet" else ():
    names.update(enumerate(_rows.class_names(path).get(name, ())))
  return labels, names


def read(path: pathlib.Path, lookup: _file_lookup.Lookup) -> Table:
  """Reads a table. Raises `NoLabelsError` if it is not clearly one of labels."""
  columns = _columns.find(path, _rows.read(path), lookup)
  unit = "row" if path.suffix.lower() == ".parquet" else "line"
  rows = {f"{unit} {row.line} of {path}": row for row in columns.rows}
  for place, row in rows.items():
    if columns.classes and max(row.cells) >= columns.width:
      remedy = "Give each picture one class, and quote names that hold the separator."
      raise _rows.RowError(place, f"has more than {columns.width} cells. {remedy}")
  cells = {place: row.cells.get(columns.file, "") for place, row in rows.items()}
  if not (files := lookup.find(cells)):
    remedy = f"Write their paths as in {lookup.files[0]}."
    raise _errors.InputError(f"{path} names pictures of other folders. {remedy}")
  if lost := [f"{cells[p]} ({unit} {rows[p].line})" for p in rows if p not in files]:
    what = f"{len(lost)} of the rows in {path}, for which there is no picture"
    _progress.log.warning("Ignoring %s: %s.", what, _classes.listed(lost))
  labels, names = _labels(path, columns, {place: rows[place] for place in files})
  entries = []
  for place, label in labels.items():
    cell = "" if columns.split is None else rows[place].cells.get(columns.split, "")
    if not (split := _split_names.mentioned(cell)) and columns.split is not None:
      raise _rows.RowError(place, f"has the split {cell!r}. Write train, test or val.")
    entries.append(Entry(files[place], label, place, split))
  return Table(path, entries, names)
