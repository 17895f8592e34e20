"""Finds the picture that a table's cell stands for."""

import bisect
import collections
import copy
import pathlib
import posixpath
import re
import unicodedata
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping

from twinfuzz_jax import _errors
from twinfuzz_jax.data._folders import _scan, _split_names
from twinfuzz_jax.data._label_tables import _rows
from twinfuzz_jax.data._pictures import _decode

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio adds it to a file name.


def has_suffix(cell: str) -> bool:
  """Whether a cell ends like a picture's name, or does so before a URL's query."""
  names = (cell.lower(), cell.lower().partition("?")[0])
  return any(name.endswith(_decode.SUFFIXES) for name in names)


def _parts(path: str) -> list[str]:
  path = unicodedata.normalize("NFC", path).casefold().replace("\\", "/")
  return [part for part in path.split("/") if part not in ("", ".")] or [""]


def _keys(name: str) -> list[str]:
  """A name; then its stem, as ids have it; then the number that "007" shares with 7."""
  stem = posixpath.splitext(name)[0] if has_suffix(name) else name
  value = _rows.number(stem)
  exact = value is not None and value.is_integer() and 0 <= value < 1e15
  return [name, f"{stem}/", *([f"/{value:.0f}"] if exact else [])]  # No name has a "/".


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
  """The pictures of a data set, by the ways in which a table may name them."""

  def __init__(self, root: pathlib.Path, top: _scan.Folder):
    self.files = list(top.all_files())  # As paths from `root`, in natural order.
    self.splits = _splits_of_files(top)
    self._root = _parts(str(root.resolve()))
    self._paths = set(self.files)
    self._folders = {self._root[-1], *(n for f in self.files for n in _parts(f)[:-1])}
    self._below = collections.defaultdict[str, list[str]](list)
    for file in self.files:
      parts = file.split("/")
      for depth in range(len(parts)):
        self._below["/".join(parts[:depth])].append(file)
    self._all = self._near = self._index(self.files)
    self._views: dict[tuple[str, str | None], Lookup] = {}
    self._beside, self._by_split = "", False

  def _outwards(self, file: str) -> list[str]:
    """A picture's folders, the innermost first."""
    return (self._root + _parts(file))[-2::-1]

  def _index(self, files: Iterable[str]) -> dict[str, list[str]]:
    """The pictures by each of their keys, in the order of `_outwards`."""
    index = collections.defaultdict[str, list[str]](list)
    for file in sorted(files, key=self._outwards):
      for key in _keys(_parts(file)[-1]):
        index[key].append(file)
    return index

  def seen_from(self, folder: str, split: str | None) -> "Lookup":
    """Only the pictures that a table in this folder, for this split, may mean.

    Splits often number their pictures alike, so 1.png alone is not enough.
    """
    while folder not in self._below:
      folder = posixpath.dirname(folder)
    if (folder, split) not in self._views:
      view = self._views[folder, split] = copy.copy(self)
      files, view._beside = self._below[folder], folder
      view._by_split = bool(split) and split in map(self.splits.get, files)
      if view._by_split:
        files = [file for file in files if self.splits.get(file, split) == split]
      view._near = self._all if files == self.files else self._index(files)
    return self._views[folder, split]

  def find(self, cells: Mapping[str, str]) -> dict[str, str]:
    """The picture that the cell in each place names, if there is one."""
    # If the table knows these folders, a missing cat/1.png is not dog/1.png.
    folders = {f for c in cells.values() for path in _readings(c) for f in path[-2:-1]}
    moved = folders.isdisjoint(self._folders)
    return {p: file for p, c in cells.items() if (file := self._find(c, p, moved))}

  def _find(self, cell: str, place: str, moved: bool) -> str | None:
    path = posixpath.normpath(cell.replace("\\", "/"))
    for exact in (posixpath.normpath(posixpath.join(self._beside, path)), path):
      if exact in self._paths and ("/" in exact or not self._by_split):
        return exact
    for *folders, name in _readings(cell):
      if files := next(filter(None, map(self._near.get, _keys(name))), None):
        # Of many namesakes, those that share most folders with the cell sort beside it.
        middle = bisect.bisect(files, folders[::-1], key=self._outwards)
        shared = {
          file: len(posixpath.commonprefix([folders[::-1], self._outwards(file)]))
          for file in files[max(middle - 3, 0) : middle + 3]
        }
        best = [file for file in shared if shared[file] == max(shared.values())]
        if folders and not (shared[best[0]] or moved):
          return None
        if len(best) > 1:
          raise _errors.InputError(
            f"{cell} on {place} could be any of {', '.join(best)}. Write the paths in "
            "full, or name the folder that the table is about and pass `labels=`."
          )
        return best[0]
    return None

  def knows(self, cell: str) -> bool:
    """Whether some picture has this name. Quicker than `find`."""
    return any(key in self._all for *_, name in _readings(cell) for key in _keys(name))
