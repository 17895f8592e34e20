"""Splits a table into rows of cells: CSV, TSV, JSON lines or Parquet."""

import contextlib
import csv
import io
import json
import pathlib
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from twinfuzz_jax import _errors

_JSON_LINES = (".jsonl", ".ndjson")
TABLES = (".csv", ".tsv", ".tab", *_JSON_LINES, ".parquet")
# These formats may hold labels too, but are not read as tables.
_MARKUP = (".json", ".xml", ".yaml", ".yml")
BINARY = (
  *(".xls", ".xlsx", ".xlsm", ".xlsb", ".ods", ".numbers", ".feather", ".arrow"),
  *(".mat", ".npy", ".npz", ".pkl", ".pickle", ".db", ".sqlite", ".gz"),
)
MAY_HOLD_LABELS = (*TABLES, *_MARKUP, *BINARY, ".txt")
SAVE_AS_CSV = 'save the labels as CSV, with the header "filename,label".'
_MAX_ROWS = 20_000_000  # In Parquet, equal rows take almost no room.


class NoLabelsError(_errors.InputError):
  """The file may be something other than a table of these pictures' labels."""


class RowError(_errors.InputError):
  def __init__(self, place: str, what: str):  # As in "line 7 of labels.csv", "has ...".
    super().__init__(f"{place[0].upper()}{place[1:]} {what}")


class Row(NamedTuple):
  line: int  # Counted from 1, as an editor shows it.
  cells: dict[int, str]  # By column, counted from 0. Empty ones are left out.
  width: int  # With the empty ones.


def number(cell: str) -> float | None:
  """The value of "3", "3.0" or "3e0"; None for text."""
  form = r"[+-]?\d+(?:\.\d*)?(?:[eE][+-]?\d{1,2})?"
  return float(cell) if re.fullmatch(form, cell) else None


def as_cell(value: object) -> str:
  text = "" if value is None else str(value)
  return unicodedata.normalize("NFC", text).replace("\0", "").strip()


def _row(line: int, values: Iterable[tuple[int, object]], width: int) -> Row:
  return Row(line, {i: cell for i, value in values if (cell := as_cell(value))}, width)


def _of_csv(path: pathlib.Path, text: str) -> Iterator[Row]:
  lines = text.split("\n", 200)[:200]
  # On a tie the earlier wins: names hold commas, but no tabs.
  separator = max("\t;,", key=lambda s: sum(s in line for line in lines))
  if path.suffix.lower() == ".txt" and separator not in text:
    separator = " "  # Lists of "picture.jpg 3".
  # Strict reading finds open quotes, but would also refuse spaces after closed ones.
  stream = io.StringIO(re.sub(r'" +(?=[\t;,\n]|$)', '"', text))
  reader = csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=True)
  line = 1
  try:
    for cells in reader:
      yield _row(line, enumerate(cells), len(cells))
      line = reader.line_num + 1
  except csv.Error as error:
    what = f"cannot be split into cells ({error}). Close any open quote."
    raise RowError(f"line {line} of {path}", what) from error


def _json_lines(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
  for line, content in enumerate(text.split("\n"), 1):
    try:
      yield line, {**json.loads(content.strip() or "{}")}
    except (ValueError, TypeError, RecursionError) as error:
      raise ValueError(f"line {line} is not one JSON object") from error


def _of_records(records: Iterable[tuple[int, dict[str, Any]]]) -> list[Row]:
  """The records, below a header of their keys."""
  keys: dict[str, int] = {}
  rows = []
  for line, record in records:
    columns = [keys.setdefault(key, len(keys)) for key in record]
    rows.append(_row(line, zip(columns, record.values(), strict=True), len(keys)))
  return [row for row in (_row(0, enumerate(keys), len(keys)), *rows) if row.cells]


@contextlib.contextmanager
def parquet(path: pathlib.Path) -> Iterator[Any]:
  import pyarrow.parquet

  with _errors.reading(path), open(path, "rb") as stream:
    try:
      # The buffer keeps it from reading a whole group of rows at once.
      file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
      if file.metadata.num_rows > _MAX_ROWS:
        raise _errors.InputError(f"{path} has over {_MAX_ROWS:,} rows. Use fewer.")
      yield file
    except (pyarrow.ArrowException, LookupError, TypeError, AttributeError) as error:
      raise ValueError(str(error)) from error


def picture_columns(path: pathlib.Path) -> list[str]:
  """A Parquet file's columns of bytes, or of Hugging Face's `bytes` with `path`."""
  if path.suffix.lower() != ".parquet":
    return []
  with parquet(path) as file:
    return [field.name for field in file.schema_arrow if "binary" in str(field.type)]


def class_names(path: pathlib.Path) -> dict[str, tuple[str, ...]]:
  """A Parquet file's columns, each with its names if it is a ClassLabel."""
  with parquet(path) as file:
    notes = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = notes.get("info", {}).get("features", {})
    named = {n: f.get("names", ()) for n, f in features.items() if isinstance(f, dict)}
    return {n: tuple(map(str, named.get(n, ()))) for n in file.schema_arrow.names}


def read(path: pathlib.Path) -> list[Row]:
  """The rows that are not blank."""
  if not path.is_file():
    cause = "is not a plain file" if path.exists() else "does not exist"
    raise _errors.InputError(f"{path} {cause}. Name a table of labels.")
  if (suffix := path.suffix.lower()) in BINARY + _MARKUP:
    raise NoLabelsError(f"{path} is in a format that is not read: {SAVE_AS_CSV}")
  if picture_columns(path):
    raise NoLabelsError(
      f"{path} holds pictures of its own. To use them, name as the data set that file, "
      "or a folder with such files and no other pictures."
    )
  if suffix == ".parquet":
    with parquet(path) as file:
      return _of_records(enumerate(file.read().to_pylist(), 1))
  with _errors.reading(path, "Mend it, and save it in UTF-8."):
    text = path.read_text(encoding="utf-8-sig")
    if suffix in _JSON_LINES:
      return _of_records(_json_lines(text))
  return [row for row in _of_csv(path, text) if row.cells]
