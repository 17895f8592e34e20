"""Finds the splits, domains and classes in a folder of pictures."""

import collections
import dataclasses
import os
import pathlib
from collections.abc import Iterator, Sequence

from twinfuzz_jax import _errors, _progress
from twinfuzz_jax.data import _cache, _classes, _decode, _pictures, _readers

_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")  # The preferred first.
_UNREADABLE = (".heic", ".heif", ".jxl", ".dcm", ".dng", ".cr2", ".nef", ".svg")


@dataclasses.dataclass
class _Folder:
  """A folder with pictures in it or below it. Paths start from the data set."""

  path: str
  files: list[str]
  folders: dict[str, "_Folder"]

  def all_files(self) -> Iterator[str]:
    yield from self.files
    for folder in self.folders.values():
      yield from folder.all_files()


def _scan(
  root: pathlib.Path, path: str, above: tuple[str, ...], skipped: list[str]
) -> _Folder:
  folder = _Folder(path, [], {})
  real = os.path.realpath(root / path)
  if real in above:  # A link back up.
    return folder
  names = []
  with _errors.reading(root / path, "Check its permissions."), os.scandir(real) as scan:
    for entry in scan:
      if not _readers.is_hidden(entry.name):
        if entry.is_dir():
          names.append(entry.name)
        elif entry.name.lower().endswith(_decode.SUFFIXES):
          folder.files.append(path + entry.name)
        elif entry.name.lower().endswith(_UNREADABLE):
          skipped.append(path + entry.name)
  folder.files.sort(key=_classes.natural)
  for name in sorted(names, key=_classes.natural):
    child = _scan(root, f"{path}{name}/", (*above, real), skipped)
    if child.files or child.folders:
      folder.folders[name] = child
    else:
      _progress.log.info("Ignoring %s, which holds no pictures.", root / child.path)
  return folder


def _unwrap(folder: _Folder) -> _Folder:
  """Steps through the lone outer folders that unpacking an archive leaves."""
  while not folder.files and len(folder.folders) == 1:
    (inner,) = folder.folders.values()
    if len(inner.folders) < 2 and inner.files:
      break
    folder = inner
  return folder


def _check_loose(root: pathlib.Path, folder: _Folder) -> None:
  """Lets a cover picture pass beside the folders, but not half of the data."""
  if not (folder.files and folder.folders):
    return
  smallest = min(len(list(f.all_files())) for f in folder.folders.values())
  if len(folder.folders) < 2 or len(folder.files) > max(smallest // 2, 1):
    raise _errors.InputError(
      f"{root / folder.path} holds both pictures ({folder.files[0]}) and folders of "
      f"pictures ({_classes.listed(folder.folders)}). Move every picture into a class "
      "folder, or all into one folder for a set without labels."
    )
  _progress.log.warning(
    "Ignoring %s, outside the class folders.", _classes.listed(folder.files)
  )


def _split(root: pathlib.Path, parts: Sequence[_Folder]) -> _pictures.Pictures:
  """One split from folders that hold class folders, or from one that holds none."""
  files: list[str] = []
  labels: list[int] = []
  classes: dict[str, int] = {}
  # Domains may spell one class in two ways; within a folder, A and a are two.
  spellings = [{_classes.plain(name) for name in part.folders} for part in parts]
  exact = any(len(s) < len(p.folders) for s, p in zip(spellings, parts, strict=True))
  first: dict[str, str] = {}
  for part in parts:
    _check_loose(root, part)
    for name, folder in part.folders.items():
      name = first.setdefault(name if exact else _classes.plain(name), name)
      files.extend(folder.all_files())
      labels += [classes.setdefault(name, len(classes))] * (len(files) - len(labels))
  if not classes:
    files, labels = parts[0].files, [-1] * len(parts[0].files)

  def read() -> Iterator[_decode.Picture]:
    for file, label in zip(files, labels, strict=True):
      yield _decode.Picture(os.path.join(root, file), label)

  return _pictures.Pictures(
    what=str(root / os.path.commonpath([part.path for part in parts])),
    slot=(str(root.resolve()), [part.path for part in parts]),
    state=_cache.file_state(root, files),
    count=len(files),
    read=read,
    files=files,
    folders=tuple(classes),
  )


def _by_split(root: pathlib.Path, top: _Folder) -> _readers.Found | None:
  """Reads `train` and `test` folders; None if they are not that."""
  folders = {name.lower(): _unwrap(folder) for name, folder in top.folders.items()}
  trains = [folders[name] for name in _TRAIN if name in folders]
  tests = [folders[name] for name in _TEST if name in folders]
  if len(trains + tests) < min(len(folders), 2) or not trains + tests:
    # "train" may be a class of vehicles, unless it holds classes of its own.
    for folder in trains + tests:
      if len(folder.folders) > 1 and not folder.files:
        raise _errors.InputError(
          f"{root / folder.path} may be a split or one of the classes "
          f"{_classes.listed(top.folders)}. If a split, name that folder itself; if a "
          "class, put its pictures directly in it."
        )
    return None
  _check_loose(root, top)
  tests.sort(key=lambda folder: not folder.folders)  # Contests hide the test labels.
  if trains and tests and trains[0].folders and not tests[0].folders:
    raise _errors.InputError(
      f"{root / tests[0].path} has no class folders, so its pictures have no labels. "
      f"Sort them into classes, or name {root / trains[0].path} alone and a fifth of "
      "it is held out."
    )
  used = trains[:1] + tests[:1]
  for folder in folders.values():
    if not any(folder is other for other in used):
      _progress.log.info("Not using %s.", root / folder.path)
  train, test = (_split(root, f[:1]) if f else None for f in (trains, tests))
  return _readers.Found(train, test)


def _has_domains(top: _Folder) -> bool:
  """Whether the second level names the classes: the same names recur there."""
  names = collections.Counter(
    name
    for domain in top.folders.values()
    for name in {_classes.plain(name) for name in domain.folders}
  )
  nested = all(domain.folders for domain in top.folders.values())
  return nested and len(names) > 1 and max(names.values()) > 1


def _by_domain(root: pathlib.Path, top: _Folder, held: str | None) -> _readers.Found:
  domains = list(top.folders)
  if held is None:
    raise _errors.InputError(
      f"{root} looks like domain/class folders, with the domains "
      f"{_classes.listed(domains)}. Choose the one to test on with --test_domain, or "
      "name one domain's folder. If those are classes, put the pictures directly in "
      "them."
    )
  place = _classes.match([held], domains)
  if not place:
    raise _errors.unknown("--test_domain", held, domains)
  _check_loose(root, top)
  rest = list(top.folders.values())
  test = rest.pop(place[held])
  return _readers.Found(_split(root, rest), _split(root, [test]), has_domains=True)


def read(root: pathlib.Path, test_domain: str | None) -> _readers.Found:
  """Lists a folder of pictures, without opening any."""
  skipped: list[str] = []
  top = _unwrap(_scan(root, "", (), skipped))
  if skipped:
    raise _errors.InputError(
      f"{root / skipped[0]} is in a format that cannot be read ({len(skipped)} such "
      "files in all). Convert them to PNG or JPEG, or move them away."
    )
  if not (top.files or top.folders):
    raise _errors.InputError(
      f"{root} holds no data set. Name a folder of pictures, IDX files, CIFAR batches "
      "or SVHN files, a prepared TFDS folder, or an .npz file. Unpack archives first."
    )
  found = None if test_domain and _has_domains(top) else _by_split(root, top)
  if found is None and _has_domains(top):
    found = _by_domain(root, top, test_domain)
  found = found or _readers.Found(_split(root, [top]), None)
  return found._replace(folder=root / top.path)
