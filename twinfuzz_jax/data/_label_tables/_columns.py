"""Finds a label table's header, and which columns hold file names and classes."""

import pathlib
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from twinfuzz_jax import _errors
from twinfuzz_jax.data import _classes
from twinfuzz_jax.data._folders import _split_names
from twinfuzz_jax.data._label_tables import _csv, _file_lookup

# Matched against a column's name in lower case, without spaces and punctuation.
_FILE_NAME = re.compile(
  r"(?:image|img|picture|photo|file|imagefile)s?(?:name|path|id|url)?s?|"
  r"paths?|fname|fn|url|name|idcode"
)
_CLASS_NAMES = (  # A column of the first kind wins over one of the second.
  re.compile(
    r"(?:true|gt|class)?(?:label|class|category|target|classes|categories)s?"
    r"(?:name|id|index|idx|number)?|groundtruth"
  ),
  re.compile(r"choices?|diagnosis|dx|breed|species|level|tags?|type|y|gt|annotation"),
)
_SPLIT_NAME = re.compile(r"split|set|subset|dataset|usage|partition|phase|isvalid")
# Pictures' properties, which must not be taken for classes for want of others.
_OTHER_NAME = re.compile(
  r"width|height|size|bytes|date|time|fold|index|id|unnamed0|caption|notes?|comments?|"
  r"author|licen[cs]e|source"
)
_HEADER_WITHIN = 50  # Rows.
_SAMPLE_ROWS = 2000


class NoLabelsError(_errors.InputError):
  """The file is no label table for these pictures, rather than a faulty one.

  Attributes:
    reason: The cause alone, to follow the file's name.
    may_hold_labels: Whether it names the pictures and has columns that may be classes.
  """

  def __init__(
    self, path: pathlib.Path, reason: str, remedy: str, may_hold_labels: bool
  ):
    super().__init__(f"{path} {reason}. {remedy}")
    self.reason, self.may_hold_labels = reason, may_hold_labels


class Columns(NamedTuple):
  """A table's layout. Columns are counted from 0."""

  header: list[str]  # Empty cells if it has none.
  rows: list[_csv.Row]  # Below the header.
  file: int
  classes: list[int]  # Several if one-hot, or if each is named like the class.
  one_hot: bool
  split: int | None

  @property
  def names_its_classes(self) -> bool:
    """Whether the header says that this is a table of classes."""
    return self.one_hot or _is_class_name(self.header[self.classes[0]])


def _key(cell: str) -> str:
  return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", cell).casefold())


def _is_class_name(cell: str) -> bool:
  return any(pattern.fullmatch(_key(cell)) for pattern in _CLASS_NAMES)


def _file_name_rank(cell: str) -> int:
  """A bare "id" may only number the rows, so it yields to a name like "image"."""
  return 2 if _FILE_NAME.fullmatch(_key(cell)) else int(_key(cell) == "id")


def _named_header(rows: Sequence[_csv.Row], lookup: _file_lookup.Lookup) -> int | None:
  """The row with the most usual column names, above the first file name."""
  best, most = None, 1
  for place, row in enumerate(rows[:_HEADER_WITHIN]):
    cells = list(filter(None, row.cells))
    if any(map(_file_lookup.has_suffix, cells)):
      break
    # A class may be called "y" or "photo", but then it recurs in its column.
    others = [r.cells for r in rows[:_SAMPLE_ROWS] if r.cells != row.cells]
    known = sum(
      not any(other[column] == cell for other in others)
      for column, cell in enumerate(row.cells)
      if _is_class_name(cell) or _file_name_rank(cell)
    )
    # Only a one-hot header, "id,0,1", may seem to name pictures.
    one_hot = len(cells) > 2 and any(map(_file_name_rank, cells))
    is_data = not one_hot and any(map(lookup.knows, cells))
    if known >= most and not is_data and (len(cells) > 1 or best is None):
      best, most = place, known
  if best is not None and sum(map(bool, rows[best].cells)) == 1:
    below = rows[best + 1 :]
    if any(sum(map(bool, row.cells)) > 1 for row in below):
      return None  # A title, such as "Labels".
  return best


def _unnamed_header(
  rows: Sequence[_csv.Row], file: int, lookup: _file_lookup.Lookup
) -> int | None:
  """The last row above the pictures, unless it is only a missing picture's."""
  first = next(i for i, row in enumerate(rows) if lookup.knows(row.cells[file]))
  below = {
    (i, cell) for row in rows[first:] for i, cell in enumerate(row.cells) if cell
  }
  for place in reversed(range(first)):
    cells = rows[place].cells
    is_data = (
      _file_lookup.has_suffix(cells[file])
      or _csv.number(cells[file]) is not None
      or not below.isdisjoint(enumerate(cells))
    )
    if not is_data and any(cells[:file] + cells[file + 1 :]):
      return place
  return None


def _file_column(
  path: pathlib.Path,
  header: Sequence[str],
  rows: Sequence[_csv.Row],
  lookup: _file_lookup.Lookup,
) -> int:
  known = {
    column: list(filter(lookup.knows, {row.cells[column] for row in rows}))
    for column, name in enumerate(header)
    if not _is_class_name(name)
  }
  most = max(map(len, known.values()), default=0)
  if not most:
    raise NoLabelsError(
      path,
      "names none of the pictures",
      f"Give it a column of their file names, such as {lookup.files[0]}.",
      may_hold_labels=False,
    )
  # Row numbers and class indices can pass for the ids of numbered pictures.
  ranks = {
    column: (
      any(map(_file_lookup.has_suffix, cells)),
      _file_name_rank(header[column]),
      len(cells),
    )
    for column, cells in known.items()
    if 2 * len(cells) >= most or any(map(_file_lookup.has_suffix, cells))
  }
  best = [column for column, rank in ranks.items() if rank == max(ranks.values())]
  if len({tuple(row.cells[column] for row in rows) for column in best}) > 1:
    raise _errors.InputError(
      f"In {path}, columns {_classes.listed(str(c + 1) for c in best)} could each "
      'name the pictures. Add a header that calls only the right one "filename".'
    )
  return best[0]


def split_of(cell: str, column_name: str) -> str | None:
  """The split that a cell of the split column names."""
  if _key(column_name) == "isvalid":
    valid, train = _split_names.VALIDATION, _split_names.TRAIN
    return {"true": valid, "1": valid, "false": train, "0": train}.get(cell.lower())
  return _split_names.mentioned(cell)


def _is_one_hot(cells: Sequence[str]) -> bool:
  """Mostly zeros and ones: a few faulty cells must not hide a class."""
  values = [_csv.number(cell) for cell in cells if cell]
  return bool(values) and 4 * sum(v in (0, 1) for v in values) >= 3 * len(values)


def _class_columns(
  header: Sequence[str], cells: dict[int, list[str]]
) -> tuple[list[int], bool]:
  """Which of the columns in `cells` give the class, and whether they are one-hot."""
  first, second = (
    [column for column in cells if pattern.fullmatch(_key(header[column]))]
    for pattern in _CLASS_NAMES
  )
  rest = [c for c in cells if not _OTHER_NAME.fullmatch(_key(header[c]))]
  hot = [column for column in rest if header[column] and _is_one_hot(cells[column])]
  # One of the classes may itself be called "tag" or "Y".
  if not first and len(hot) > 1 and set(second) <= set(hot):
    return hot, True
  if first or second:
    return first or second, False
  if any(header):
    rest = [column for column in rest if header[column]]  # Not pandas's row numbers.
  elif len(rest) > 1:
    # Tiny ImageNet follows the class with the numbers of a bounding box.
    rest = [c for c in rest if all(_csv.number(x) is None for x in cells[c])]
  return (rest if len(rest) == 1 else []), False


def find(
  path: pathlib.Path, rows: list[_csv.Row], lookup: _file_lookup.Lookup
) -> Columns:
  """The layout of a table. Raises `NoLabelsError` if it labels none of the pictures."""
  header = [""] * len(rows[0].cells) if rows else []
  place = _named_header(rows, lookup)
  if place is None:
    place = _unnamed_header(rows, _file_column(path, header, rows, lookup), lookup)
  if place is not None:
    header, rows = rows[place].cells, rows[place + 1 :]
  file = _file_column(path, header, rows, lookup)
  # Titles and totals say nothing about what a column holds.
  data = [row.cells for row in rows if lookup.knows(row.cells[file])]
  cells = {
    column: [row[column] for row in data]
    for column in range(len(header))
    if column != file and any(row[column] for row in data)
  }
  splits = [
    column
    for column, values in cells.items()
    if _SPLIT_NAME.fullmatch(_key(header[column]))
    and any(split_of(value, header[column]) for value in set(values))
  ]
  cells = {column: values for column, values in cells.items() if column not in splits}
  classes, one_hot = _class_columns(header, cells)
  if not classes:
    raise NoLabelsError(
      path,
      "has no column that is clearly the class",
      'Fill in such a column, under the header "label".',
      may_hold_labels=any(not _OTHER_NAME.fullmatch(_key(header[c])) for c in cells),
    )
  if one_hot:  # Spreadsheets may leave zeros blank, even for a whole class.
    last = max(classes)
    blank = [c for c in range(min(classes), last) if header[c] and c not in cells]
    classes = sorted({*classes, *blank} - {file, *splits})
  return Columns(header, rows, file, classes, one_hot, splits[0] if splits else None)
