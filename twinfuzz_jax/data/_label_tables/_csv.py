"""Splits a CSV or TSV file into rows of cells, however a spreadsheet saved it."""

import collections
import csv
import io
import itertools
import pathlib
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from twinfuzz_jax import _errors

_SEPARATORS = "\t;,|"  # On a tie the earlier wins: names hold commas, but no tabs.
_SAMPLE_ROWS = 200


class Row(NamedTuple):
  line: int  # Counted from 1, as an editor shows it.
  cells: list[str]


def number(cell: str) -> float | None:
  """The value of "3", "3.0", "3,0" or "3e0"; None for text."""
  # Three digits after a comma may be thousands, so they stay text.
  form = r"[+-]?\d+(?:\.\d*|,\d\d?)?(?:[eE][+-]?\d{1,2})?"
  return float(cell.replace(",", ".")) if re.fullmatch(form, cell) else None


def _split(text: str, separator: str) -> Iterator[Row]:
  reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
  line = 1
  for cells in reader:
    cells = [cell.replace("\0", "").strip() for cell in cells]
    if any(cells):
      yield Row(line, cells)
    line = reader.line_num + 1


def _regularity(text: str, separator: str) -> int:
  """How many of the first rows this separator cuts into equally many cells."""
  try:
    rows = list(itertools.islice(_split(text, separator), _SAMPLE_ROWS))
  except csv.Error:
    return 0
  widths = collections.Counter(len(row.cells) for row in rows if len(row.cells) > 1)
  regular = max(widths.values(), default=0)
  return regular if 4 * regular > len(rows) else 0


def read(path: pathlib.Path) -> list[Row]:
  """The rows that are not blank, all padded to one width."""
  if not path.is_file():
    cause = "is not a plain file" if path.exists() else "does not exist"
    raise _errors.InputError(f"{path} {cause}. Name a CSV or TSV file.")
  with _errors.reading(path, "Save it as CSV in UTF-8."):
    text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
  separator = max(_SEPARATORS, key=lambda s: _regularity(text, s))
  if path.suffix.lower() == ".txt" and not _regularity(text, separator):
    separator = " "  # Lists of "picture.jpg 3".
  try:
    rows = list(_split(text, separator))
  except csv.Error as error:
    raise _errors.InputError(
      f"Cannot split {path} into cells ({error}). Close any open quote, and save it "
      "as CSV again."
    ) from error
  width = max((len(row.cells) for row in rows), default=0)
  for row in rows:
    row.cells.extend([""] * (width - len(row.cells)))
  return rows
