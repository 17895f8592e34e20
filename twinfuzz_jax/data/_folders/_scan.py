"""Lists the pictures and tables under a folder, without opening any."""

import collections
import dataclasses
import os
import pathlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from twinfuzz_jax import _errors
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.data import _classes, _first_release
from twinfuzz_jax.data._pictures import _decode

TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
# Most text files are not tables, so only names like val_annotations.txt count.
_NAMED_LIKE_LABELS = re.compile(
  r"(?:(?:labels?|annotations?|train|test|val|valid|image|class|list)[_-]?)+"
  r"\.(?:txt|jsonl?|mat|parquet)|.*\.(?:xlsx?|ods)"
)
_UNREADABLE = (".heic", ".heif", ".jxl", ".dcm", ".dng", ".cr2", ".nef", ".svg")
_MAX_DEPTH = 100
_MAX_REPEATS = 10_000  # How often links may lead to a folder that was seen before.


@dataclasses.dataclass
class Folder:
  """A folder with pictures in it or below it. Paths start from the data set."""

  path: str
  files: list[str]
  folders: dict[str, "Folder"]

  def all_files(self) -> Iterator[str]:
    yield from self.files
    for folder in self.folders.values():
      yield from folder.all_files()

  def unwrapped(self) -> "Folder":
    """Steps through the lone outer folders that unpacking an archive leaves."""
    folder = self
    while not folder.files and len(folder.folders) == 1:
      (inner,) = folder.folders.values()
      if len(inner.folders) < 2 and inner.files:
        break
      folder = inner
    return folder


class _Listing(NamedTuple):
  depth: int  # By the shortest way from the data set's folder.
  files: list[str]
  folders: dict[str, str]  # Each one's real path, which has no links in it.


def _is_hidden(name: str) -> bool:
  return name[0] == "." or name in ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


def may_be_table(name: str) -> bool:
  name = name.lower()
  return name.endswith(TABLE_SUFFIXES) or bool(_NAMED_LIKE_LABELS.fullmatch(name))


def entries(folder: str | pathlib.Path) -> tuple[list[str], list[str], list[str]]:
  """The names of a folder's files, of its folders, and of what is neither.

  Opening a pipe or a device could wait for ever. A broken link counts as a file,
  so that whoever needs it reports it as missing.
  """
  files: list[str] = []
  folders: list[str] = []
  others: list[str] = []
  with _errors.reading(folder, "Check its permissions."), os.scandir(folder) as scan:
    for entry in scan:
      if _is_hidden(entry.name):
        continue
      try:
        plain = entry.is_file() or not os.path.exists(entry)
        kind = folders if entry.is_dir() else files if plain else others
      except PermissionError:
        raise
      except OSError:  # A link that leads only to itself.
        kind = others
      kind.append(entry.name)
  return files, folders, others


def _list_each_once(top: str) -> dict[str, _Listing]:
  """Every folder that can be reached from `top`, by its real path."""
  listings: dict[str, _Listing] = {}
  waiting = collections.deque([(top, 0)])
  while waiting:
    path, depth = waiting.popleft()
    if path in listings:
      continue
    files, names, others = entries(path)
    if others:
      _progress.log.warning(
        "Ignoring %s in %s: pipes, devices and loops of links cannot be read.",
        _classes.listed(sorted(others)),
        path,
      )
    folders = {name: os.path.realpath(os.path.join(path, name)) for name in names}
    for name, real in list(folders.items()):
      if pathlib.Path(top).is_relative_to(real):
        _ignore_link(path, [name])
        del folders[name]
    listings[path] = _Listing(depth, files, folders)
    waiting.extend((real, depth + 1) for real in folders.values())
  return listings


def _ignore_link(folder: str, names: list[str]) -> None:
  _progress.log.warning(
    "Ignoring %s in %s: such links lead round in a loop.",
    _classes.listed(sorted(names)),
    folder,
  )


def _cut_loops(listings: dict[str, _Listing]) -> None:
  """Drops the links that close a loop, which would put one class inside another."""
  place = {path: i for i, path in enumerate(listings)}
  steps = [(place[p], place[q]) for p in place for q in listings[p].folders.values()]
  if len(steps) < len(place):  # A plain tree.
    return
  from scipy import sparse

  ends = tuple(zip(*steps, strict=True))
  graph = sparse.coo_array(([1] * len(steps), ends), shape=(len(place),) * 2)
  # Folders share a group if each can be reached from the other.
  _, group = sparse.csgraph.connected_components(graph, connection="strong")
  for path, listing in listings.items():
    closing = [
      name
      for name, real in listing.folders.items()
      if group[place[real]] == group[place[path]]
      and listings[real].depth <= listing.depth
    ]
    if closing:
      _ignore_link(path, closing)
    for name in closing:
      del listing.folders[name]


def scan(root: pathlib.Path) -> tuple[Folder, list[str]]:
  """The tree of pictures under `root`, and the files that may be label tables."""
  real_root = os.path.realpath(root)
  listings = _list_each_once(real_root)
  if not _first_release.applies():
    _cut_loops(listings)
  tables: list[str] = []
  unreadable: list[str] = []
  visits_left = _MAX_REPEATS + 2 * sum(len(x.folders) for x in listings.values())

  def visit(path: str, above: tuple[str, ...]) -> Folder:
    nonlocal visits_left
    visits_left -= 1
    if visits_left < 0 or len(above) > _MAX_DEPTH:
      raise _errors.InputError(
        f"The folders under {root} are nested without end, or links lead to the same "
        f"ones over and over, as at {path}. Remove those links."
      )
    listing, folder = listings[above[-1]], Folder(path, [], {})
    for name in sorted(listing.files, key=_classes.natural_order):
      if name.lower().endswith(_decode.SUFFIXES):
        folder.files.append(path + name)
      elif name.lower().endswith(_UNREADABLE):
        unreadable.append(path + name)
      elif may_be_table(name):
        tables.append(path + name)
    for name in sorted(listing.folders, key=_classes.natural_order):
      if listing.folders[name] not in above:
        child = visit(f"{path}{name}/", (*above, listing.folders[name]))
        if child.files or child.folders:
          folder.folders[name] = child
        else:
          _progress.log.info("Ignoring %s, which holds no pictures.", root / child.path)
    return folder

  top = visit("", (real_root,))
  if unreadable:
    raise _errors.InputError(
      f"{root / unreadable[0]} is in a format that cannot be read ({len(unreadable)} "
      "such files in all). Convert them to PNG or JPEG and remove the originals, or "
      "move them away."
    )
  if not (top.files or top.folders):
    raise _errors.InputError(
      f"{root} holds no data set. Name a folder of pictures, IDX files, CIFAR batches "
      "or SVHN files, a prepared TFDS folder, or an .npz file. Unpack archives first."
    )
  return top, tables
