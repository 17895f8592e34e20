"""Finds a label table's header, and which columns hold file names and classes."""

import collections
import pathlib
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from twinfuzz_jax import _errors
from twinfuzz_jax.data._folders import _split_names
from twinfuzz_jax.data._label_tables import _file_lookup, _rows

# Matched against a column's name in lower case, without spaces and punctuation.
_FILE_NAME = re.compile(
  r"(?:image|img|picture|photo|file|imagefile)s?(?:name|path|id|url)?s?|"
  r"paths?|fname|fn|url|name|idcode"
)
_CLASS_NAMES = (  # A column of an earlier kind wins.
  re.compile(
    r"(?:true|gt|class)?(?:label|class|category|target|classes|categories)s?"
    r"(?:name|id|index|idx|number)?|groundtruth"
  ),
  re.compile(r"choices?|diagnosis|dx|breed|species|level|tags?|type|y|gt|annotation"),
)
_SPLIT_NAME = re.compile(r"split|set|subset|dataset|usage|partition|phase")
_PROPERTY = re.compile(
  r"width|height|size|bytes|date|time|fold|index|id|unnamed0|caption|notes?|comments?|"
  r"author|licen[cs]e|source"
)


class Columns(NamedTuple):
  """A table's layout. Columns are counted from 0."""

  header: Mapping[int, str]  # Empty if it has none.
  rows: list[_rows.Row]  # Below the header.
  width: int
  file: int
  classes: list[int]  # Several if one-hot, or if each is named like the class.
  one_hot: bool
  split: int | None


def _key(cell: str) -> str:
  return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", cell).casefold())


def is_class_name(name: str) -> bool:
  return any(pattern.fullmatch(_key(name)) for pattern in _CLASS_NAMES)


def may_be_class(name: str) -> bool:
  return not (_PROPERTY.fullmatch(_key(name)) or _FILE_NAME.fullmatch(_key(name)))


def _file_name_rank(name: str) -> int:
  """A bare "id" may only number the rows, so it yields to a name like "image"."""
  return 2 if _FILE_NAME.fullmatch(_key(name)) else int(_key(name) == "id")


def _header(rows: Sequence[_rows.Row]) -> int | None:
  """The row with the most usual column names, above the first file name."""
  best, most = None, 1
  for place, (_, cells, _) in enumerate(rows[:50]):
    if any(map(_file_lookup.has_suffix, cells.values())):
      break
    # A class may be called "y" or "photo", but then it recurs in its column.
    others = [row.cells for row in rows[:2000] if row.cells != cells]
    usual = sum(
      all(other.get(column) != cell for other in others)
      for column, cell in cells.items()
      if is_class_name(cell) or _file_name_rank(cell)
    )
    if usual >= most and max(cells) > 0:  # A lone first cell is a title.
      best, most = place, usual
  return best


def _by_column(rows: Sequence[_rows.Row]) -> dict[int, list[str]]:
  columns = collections.defaultdict[int, list[str]](list)
  for row in rows:
    for column, cell in row.cells.items():
      columns[column].append(cell)
  return dict(sorted(columns.items()))


def _file_column(
  header: Mapping[int, str], rows: Sequence[_rows.Row], lookup: _file_lookup.Lookup
) -> int | None:
  """The column that names the pictures, if one does so better than all others."""
  # Row numbers and class indices can pass for the ids of numbered pictures.
  columns = _by_column(rows)
  ranks = {
    c: (any(map(_file_lookup.has_suffix, known)), _file_name_rank(name), len(known))
    for c, cells in columns.items()
    if not is_class_name(name := header.get(c, ""))
    and (known := list(filter(lookup.knows, set(cells))))
  }
  top = max(ranks.values(), default=None)
  best = [column for column, rank in ranks.items() if rank == top]
  return best[0] if len({tuple(columns[column]) for column in best}) == 1 else None


def _named_classes(
  header: Mapping[int, str], cells: Mapping[int, list[str]]
) -> tuple[list[int], bool]:
  """Which of the columns in `cells` give the class, and whether they are one-hot."""
  first, second = (
    [column for column in cells if pattern.fullmatch(_key(header[column]))]
    for pattern in _CLASS_NAMES
  )
  # Mostly zeros and ones: a few faulty cells must not hide a class.
  marks = {c: sum(_rows.number(cell) in (0, 1) for cell in cells[c]) for c in cells}
  hot = [column for column in cells if 4 * marks[column] >= 3 * len(cells[column])]
  # One of the classes may itself be called "tag" or "Y".
  if first or len(hot) < 2 or not set(second) <= set(hot):
    return first or second, False
  # Spreadsheets may leave zeros blank, even for a whole class.
  blank = [c for c in header if c not in cells and hot[0] < c < hot[-1]]
  return sorted(hot + blank), True


def find(
  path: pathlib.Path, rows: list[_rows.Row], lookup: _file_lookup.Lookup
) -> Columns:
  """The layout of a table. It has no `classes` if it only describes the pictures."""
  header: Mapping[int, str] = {}
  if (place := _header(rows)) is not None:
    (_, header, width), rows = rows[place], rows[place + 1 :]
  if (file := _file_column(header, rows, lookup)) is None:
    remedy = f'Give it one column "filename", with names such as {lookup.files[0]}.'
    raise _rows.NoLabelsError(f"{path} does not clearly name the pictures. {remedy}")
  # Titles and totals say nothing about what a column holds.
  data = [row for row in rows if lookup.knows(row.cells.get(file, ""))]
  cells = _by_column(data)
  splits = [c for c in cells if _SPLIT_NAME.fullmatch(_key(header.get(c, "")))]
  splits = [c for c in splits if any(map(_split_names.mentioned, set(cells[c])))]
  splits += [c for c in header if _key(header[c]) == "isvalid"]  # To be refused.
  if header:
    names = {c: n for c, n in header.items() if not _PROPERTY.fullmatch(_key(n))}
    names = {c: name for c, name in names.items() if c != file and c not in splits}
    rest = [column for column in names if column in cells]
    classes, one_hot = _named_classes(names, {c: cells[c] for c in rest})
  else:
    width = min((row.width for row in data if len(row.cells) > 1), default=1)
    rest = [column for column in cells if column != file and column < width]
    # Tiny ImageNet follows the class with the four numbers of a bounding box.
    if len(rest) == 5 and all(x.isdecimal() for c in rest[1:] for x in cells[c]):
      rest = rest[:1]
    # A first row that names no picture may be a header, of who knows what.
    top = next((row.cells.get(file, "") for row in rows if len(row.cells) > 1), "")
    is_data = lookup.knows(top) or _file_lookup.has_suffix(top) or top.isdecimal()
    classes, one_hot = rest if len(rest) == 1 and is_data else [], False
  words = [c for c in cells if c != file and _rows.number(cells[c][0]) is None]
  if (rest or set(words) - set(splits)) and not classes:
    raise (_errors.InputError if len(rest) == 1 else _rows.NoLabelsError)(
      f"{path} has no column that is clearly the class. Put that under the header "
      '"label", and the pictures under "filename".'
    )
  return Columns(header, rows, width, file, classes, one_hot, min(splits, default=None))
