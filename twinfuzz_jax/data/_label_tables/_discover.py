"""Finds the label tables among a folder's files, and the files that may hide labels."""

import os
import pathlib
import posixpath
import re
from collections.abc import Mapping, Sequence

from twinfuzz_jax import _errors
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.data._folders import _split_names
from twinfuzz_jax.data._label_tables import _file_lookup, _parse, _rows

NONE = "none"  # In place of a table's path: ignore every table.
OR_NONE = "If it holds no labels of these pictures, pass `labels='none'`."
# A larger table is read only if it is named.
_MAX_BYTES, _MAX_TEXT_BYTES = 2**28, 2**24
# Most text files are not tables, so only names like val_annotations.txt are read.
_TEXT_TABLE = re.compile(
  r"(?:(?:labels?|annotations?|train|test|val|valid|image|class|list)[_-]?)+\.txt"
)
# A contest's sample submission has the form of labels, with made-up classes.
_NOT_LABELS = re.compile(r"submission|submit|predict(?:ed|ion)|preds")
_CLASS_IN_NAME = re.compile(r"([^\W\d_]+)\.\d+\.\w+")  # As in cat.12.jpg.
_LABEL_WORDS = re.compile(r"labels?|annotations?|anns?|targets|truth|gt|y")
_HARMLESS = re.compile(
  r"(?:readme|licen[cs]e|copying|notice|citation|changelog|(?:md5|sha\d*|check)sums?)"
  r"(?:[-_.].*)?|thumbs\.db|(?:cases\d*|breaking_points|weights)\.npz|"
  r".*\.(?:md|rst|html?|pdf|py|ipynb|sh|log|cfg|md5|sha\d+|aae|mov|mp4)"
)
# How this package's own tables and JSON files begin.
_OURS = re.compile(
  rb'case,source,label,|rank,index,score,prediction(?:,source)?\s|\{\s*"format_version'
)
_SEARCHED = 2**20  # Bytes.


def split_in_name(path: pathlib.Path) -> str | None:
  return _split_names.mentioned(path.stem)


def has_label_word(path: pathlib.Path) -> bool:
  return any(map(_LABEL_WORDS.fullmatch, _split_names.words(path.stem)))


def _start(path: pathlib.Path) -> bytes:
  with _errors.reading(path, OR_NONE), open(path, "rb") as stream:
    return stream.read(_SEARCHED)


def is_harmless(path: pathlib.Path) -> bool:
  """Whether it is plainly something else: prose, code, a film or an output of ours."""
  if path.suffix in (".csv", ".json") and path.is_file() and _OURS.match(_start(path)):
    return True
  return bool(_HARMLESS.fullmatch(path.name.lower()))


def read(
  root: pathlib.Path, path: pathlib.Path, lookup: _file_lookup.Lookup
) -> _parse.Table:
  """Reads a table as being about the pictures nearest to it."""
  folder = pathlib.Path(os.path.relpath(path.parent, root)).as_posix()
  return _parse.read(path, lookup.seen_from(folder, split_in_name(path)))


def discover(
  root: pathlib.Path, found: Sequence[str], lookup: _file_lookup.Lookup, needed: bool
) -> tuple[list[_parse.Table], dict[pathlib.Path, str]]:
  """The tables that label some pictures; and other files, each with why if known.

  A faulty row is an error. So is an unclear table that is named like labels, or is
  `needed` because the folders leave some split without classes.
  """
  tables, unread = [], {}
  for path in (root / name for name in found):
    if (made_up := _NOT_LABELS.search(path.stem.lower())) and not has_label_word(path):
      continue
    is_text = bool(_TEXT_TABLE.fullmatch(path.name.lower()))
    limit = _MAX_TEXT_BYTES if is_text else _MAX_BYTES
    try:
      if made_up or not (is_text or path.suffix.lower() in _rows.TABLES):
        unread[path] = ""
      elif path.is_file() and path.stat().st_size > limit:
        raise _errors.InputError(f"{path} is very large. Name it with `labels=`.")
      elif (table := read(root, path, lookup)).entries:
        tables.append(table)
    except _rows.NoLabelsError as error:
      unread[path] = str(error)
    except _errors.InputError as error:
      named = not is_text and (has_label_word(path) or split_in_name(path))
      if needed or named or isinstance(error, _rows.RowError):
        remedy = f"Or name another with `labels=`. {OR_NONE}"
        raise _errors.InputError(f"{error} {remedy}") from error
  return tables, unread


def _may_label(path: pathlib.Path, lookup: _file_lookup.Lookup, inside: bool) -> bool:
  """Whether a file may name the pictures, or list a label for each of them in order."""
  if inside and (has_label_word(path) or lookup.knows(path.stem)):  # 1.txt by 1.png.
    return True
  suffix = path.suffix.lower()
  start = _start(path) if path.is_file() and suffix not in _rows.BINARY else b"\0"
  if b"\0" in start or len(start) == _SEARCHED:  # It cannot be searched.
    return has_label_word(path) or suffix in _rows.MAY_HOLD_LABELS
  text = start.decode(errors="replace")
  phrases = set(re.split(r"""[\n\t,;|:"'<>=\[\]{}]""", text))
  words = {word for phrase in phrases for word in (phrase.strip(), *phrase.split())}
  # Such a list has a line or a comma for each picture, and perhaps a header.
  spare = [len(text.split(mark)) - len(lookup.files) for mark in "\n,"]
  named = (lookup.knows(w) or (inside and _file_lookup.has_suffix(w)) for w in words)
  return any(0 <= count <= 3 for count in spare) or any(named)


def check_unlabelled(
  root: pathlib.Path, unread: Mapping[pathlib.Path, str], lookup: _file_lookup.Lookup
) -> None:
  """Refuses to go on without labels while a file in or next to `root` may hold some."""
  own = pathlib.Path(os.path.abspath(root))
  # The folder above may hold anything, so only telling names count there. A folder
  # cannot be searched, so a label word in passing is not enough for one.
  near = [p for p in sorted(own.parent.glob("[!.]*")) if p != own]
  near = [p for p in near if not p.is_dir() or len(_split_names.words(p.name)) < 4]
  above = [p for p in near if split_in_name(p) or p.stem in ("metadata", own.name)]
  above = [*filter(has_label_word, near), *(p for p in above if p.suffix != ".npz")]
  for path in [*unread, *(path for path in above if not is_harmless(path))]:
    if _may_label(path, lookup, inside=path in unread):
      why = unread.get(path) or (
        f"{path} may hold labels for {root}. If it is a table in CSV, JSON lines or "
        f"Parquet, name it with `labels=`. Otherwise {_rows.SAVE_AS_CSV}"
      )
      raise _rows.NoLabelsError(f"{why} {OR_NONE}")


def from_file_names(
  root: pathlib.Path, lookup: _file_lookup.Lookup
) -> list[_parse.Table]:
  """Kaggle's Dogs vs. Cats has no table: its training pictures are like cat.0.jpg."""
  files = [f for f, split in lookup.splits.items() if split == _split_names.TRAIN]
  if not lookup.splits and _split_names.mentioned(root.name) == _split_names.TRAIN:
    files = lookup.files
  matches = [_CLASS_IN_NAME.fullmatch(posixpath.basename(file)) for file in files]
  pairs = zip(files, matches, strict=True)
  entries = [_parse.Entry(f, match[1], str(root / f)) for f, match in pairs if match]
  if len(entries) < len(files) or len({entry.label for entry in entries}) < 2:
    return []
  remedy = "To use the pictures without labels, pass `labels='none'`."
  _progress.log.warning("Taking the classes from names like %s. %s", files[0], remedy)
  return [_parse.Table(root, entries, {})]
