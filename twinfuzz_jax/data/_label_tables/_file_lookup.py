"""Finds the picture that a table's cell stands for."""

import collections
import copy
import itertools
import pathlib
import posixpath
import re
import unicodedata
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from twinfuzz_jax.data._folders import _scan, _split_names
from twinfuzz_jax.data._label_tables import _csv
from twinfuzz_jax.data._pictures import _decode

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio adds it to a file name.


class Match(NamedTuple):
  files: list[str]  # More than one if the cell is ambiguous.
  moved: bool = False  # The cell names a folder that the picture is not in.


def has_suffix(cell: str) -> bool:
  """Whether a cell ends like a picture's name, or does so before a URL's query."""
  names = (cell.lower(), cell.lower().partition("?")[0])
  return any(name.endswith(_decode.SUFFIXES) for name in names)


def _parts(path: str) -> list[str]:
  path = unicodedata.normalize("NFC", path).casefold().replace("\\", "/")
  return [part for part in path.split("/") if part not in ("", ".")] or [""]


def _as_number(stem: str) -> list[str]:
  """The key that "007" shares with 7 and 7.0, into which a spreadsheet turns it."""
  value = _csv.number(stem)
  exact = value is not None and value.is_integer() and 0 <= value < 1e15
  return [f"/{value:.0f}"] if exact else []  # No file name has a slash.


def _loose_keys(name: str) -> list[str]:
  """Keys without the suffix, which ids lack and a conversion of format changes."""
  stem = posixpath.splitext(name)[0] if has_suffix(name) else name
  return [f"{stem}/", *_as_number(stem)]


def _readings(cell: str) -> Iterator[list[str]]:
  """The paths that a cell may mean, the most literal first."""
  yield _parts(cell)
  if not any(sign in cell for sign in "?%-"):
    return  # Spares large tables the work below, which would change nothing.
  address = cell.partition("?d=")[2] or cell.partition("?")[0]
  *folders, name = _parts(urllib.parse.unquote(address))
  yield [*folders, name]
  yield [*folders, _UPLOAD_PREFIX.sub("", name)]


def _splits_of_files(folder: _scan.Folder) -> dict[str, str]:
  """The split of each picture that lies under a folder named like one."""
  named = _split_names.of_folders(folder.folders)
  # Beside "bus" and "car", a lone "train" is a class.
  if len(named) == 1 and len(folder.folders) > 2:
    named = {name: split for name, split in named.items() if name.lower() != "train"}
  splits: dict[str, str] = {}
  for name, child in folder.folders.items():
    if name in named:
      splits.update(dict.fromkeys(child.all_files(), named[name]))
    elif len(folder.folders) == 1 or _split_names.is_container(name):
      splits.update(_splits_of_files(child))
  return splits


class Lookup:
  """The pictures of a data set, by the ways in which a table may name them.

  Attributes:
    files: Every picture's path from the data set's folder, in natural order.
    splits: The split of each picture whose folder names one.
  """

  def __init__(self, root: pathlib.Path, top: _scan.Folder):
    self.files = list(top.all_files())
    self.splits = _splits_of_files(top)
    self._root = _parts(str(root.resolve()))
    self._paths = set(self.files)
    self._folders = {name for file in self.files for name in _parts(file)[:-1]}
    self._by_key = collections.defaultdict[str, list[str]](list)
    for file in self.files:
      name = _parts(file)[-1]
      for key in (name, *_loose_keys(name)):
        self._by_key[key].append(file)
    self._known: dict[str, bool] = {}
    self._beside, self._split = "", ""

  def seen_from(self, folder: str, split: str | None) -> "Lookup":
    """Only the pictures that a table in this folder, for this split, may mean.

    Splits often number their pictures alike, so 1.png alone is not enough.
    """
    while folder and not any(file.startswith(f"{folder}/") for file in self.files):
      folder = posixpath.dirname(folder)
    view = copy.copy(self)
    view._beside = f"{folder}/" if folder else ""
    near = {s for file, s in self.splits.items() if file.startswith(view._beside)}
    view._split = split if split and split in near else ""
    return view

  def _candidates(self, name: str) -> list[str]:
    for key in (name, *_loose_keys(name)):
      if near := [
        file
        for file in self._by_key.get(key, ())
        if file.startswith(self._beside)
        and (not self._split or self.splits.get(file, self._split) == self._split)
      ]:
        return near
    return []

  def _shared_folders(self, folders: Sequence[str], file: str) -> int:
    """How many folders agree, counted from the picture outwards."""
    pairs = zip(folders[::-1], (self._root + _parts(file))[-2::-1], strict=False)
    return sum(itertools.takewhile(bool, (a == b for a, b in pairs)))

  def find(self, cell: str) -> Match:
    path = posixpath.normpath(cell.replace("\\", "/"))
    for exact in (posixpath.normpath(self._beside + path), path):
      if exact in self._paths and ("/" in exact or not self._split):
        return Match([exact])
    for *folders, name in _readings(cell):
      if files := self._candidates(name):
        shared = [self._shared_folders(folders, file) for file in files]
        most = max(shared)
        moved = bool(folders) and not most
        if moved and folders[-1] in self._folders:
          break  # A missing cat/1.png is not dog/1.png.
        return Match(
          [f for f, n in zip(files, shared, strict=True) if n == most], moved
        )
    return Match([])

  def knows(self, cell: str) -> bool:
    """Whether some picture has this name. Quicker than `find`."""
    if cell not in self._known:
      self._known[cell] = any(
        key in self._by_key for *_, name in _readings(cell) for key in _loose_keys(name)
      )
    return self._known[cell]
