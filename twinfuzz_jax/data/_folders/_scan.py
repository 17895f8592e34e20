"""Lists the pictures and tables under a folder, without opening any."""

import dataclasses
import functools
import os
import pathlib
from collections.abc import Iterator

from twinfuzz_jax import _errors
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.data import _classes, _first_release
from twinfuzz_jax.data._pictures import _decode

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


def _is_hidden(name: str) -> bool:
  return name[0] == "." or name in ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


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


def _ignore(names: list[str], folder: str) -> None:
  if names:
    why = "pipes, devices and loops of links cannot be read"
    _progress.log.warning("Ignoring %s in %s: %s.", _classes.listed(names), folder, why)


def scan(root: pathlib.Path) -> tuple[Folder, list[str]]:
  """The tree of pictures under `root`, and the other files."""
  real_root = pathlib.Path(os.path.realpath(root))
  others: list[str] = []
  visits = 0

  @functools.cache
  def listing(real: str) -> tuple[list[str], dict[str, str]]:
    """A folder's files, and the real path of each of its folders."""
    files, names, odd = entries(real)
    folders = {name: os.path.realpath(os.path.join(real, name)) for name in names}
    upward = [name for name in names if real_root.is_relative_to(folders[name])]
    _ignore(sorted(odd + upward), real)
    return files, {name: path for name, path in folders.items() if name not in upward}

  def leads_back(link: str, here: str) -> bool:
    """Whether a link closes a loop, which would put one class inside another."""
    seen, waiting = {link}, [link]
    while waiting and here not in seen:
      new = set(listing(waiting.pop())[1].values()) - seen
      seen.update(new)
      waiting.extend(new)
    return here in seen and not _first_release.applies()

  def visit(path: str, above: tuple[str, ...]) -> Folder:
    nonlocal visits
    visits += 1
    repeats = visits - 2 * listing.cache_info().currsize
    if repeats > _MAX_REPEATS or len(above) > _MAX_DEPTH:
      raise _errors.InputError(
        f"The folders under {root} are nested without end, or links lead to the same "
        f"ones over and over, as at {path}. Remove those links."
      )
    here, folder = above[-1], Folder(path, [], {})
    files, folders = listing(here)
    if path and "stages.json" in files:  # One of this package's work directories.
      return folder
    for name in sorted(files, key=_classes.natural_order):
      is_picture = name.lower().endswith(_decode.SUFFIXES)
      (folder.files if is_picture else others).append(path + name)
    for name in sorted(folders, key=_classes.natural_order):
      real = folders[name]
      if real in above or (os.path.dirname(real) != here and leads_back(real, here)):
        _ignore([name], here)
      else:
        child = visit(f"{path}{name}/", (*above, real))
        if child.files or child.folders:
          folder.folders[name] = child
        else:
          _progress.log.info("Ignoring %s, which holds no pictures.", root / child.path)
    return folder

  top = visit("", (str(real_root),))
  if unreadable := [name for name in others if name.lower().endswith(_UNREADABLE)]:
    raise _errors.InputError(
      f"{root / unreadable[0]} is in a format that cannot be read ({len(unreadable)} "
      "such files in all). Convert them to PNG or JPEG and remove the originals, or "
      "move them away."
    )
  return top, others
