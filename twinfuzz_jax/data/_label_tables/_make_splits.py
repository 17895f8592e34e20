"""Makes the splits of pictures whose classes come from label tables."""

import collections
import pathlib
import posixpath
from collections.abc import Container, Mapping, Sequence

from twinfuzz_jax import _errors
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.data import _classes, _found
from twinfuzz_jax.data._folders._split_names import TEST, TRAIN, VALIDATION
from twinfuzz_jax.data._label_tables import _discover, _file_lookup, _parse
from twinfuzz_jax.data._pictures import _picture_split

Entries = dict[str, _parse.Entry]
_OTHER = "other"  # The split of labelled pictures that belong to none.


def _merge(tables: Sequence[_parse.Table], lookup: _file_lookup.Lookup) -> Entries:
  """Every labelled picture's entry, with its split where anything names one."""
  # With train.csv and val.csv, the tables divide the pictures, whatever the folders.
  divided = len({_discover.split_in_name(table.path) for table in tables} - {None}) > 1
  merged: Entries = {}
  for table in tables:
    own = _discover.split_in_name(table.path)
    for entry in table.entries:
      split = entry.split or (divided and own) or lookup.splits.get(entry.file) or own
      earlier = merged.get(entry.file, entry)
      if earlier.label != entry.label or len({earlier.split, split} - {None}) > 1:
        raise _errors.InputError(
          f"The rows for {entry.file} disagree on its class or split: {earlier.place} "
          f"says {earlier.label}, but {entry.place} says {entry.label}. Choose one "
          "table with `labels=`, or keep one row for each picture."
        )
      merged[entry.file] = earlier._replace(split=split or earlier.split)
  # Beside a training split, other pictures are no part of it, like GTSRB's Meta.
  rest = _OTHER if any(e.split == TRAIN for e in merged.values()) else TRAIN
  return {file: e._replace(split=e.split or rest) for file, e in merged.items()}


def check_against_folders(
  tables: Sequence[_parse.Table], folders: Mapping[str, str], splits: Container[str]
) -> None:
  """Refuses a table unless it gives each picture's folder, by its name or its index."""
  names = sorted(set(folders.values()), key=_classes.natural_order)
  known = _classes.match({str(e.label) for t in tables for e in t.entries}, names)
  places = {name: place for place, name in enumerate(names)}
  for table in tables:
    entries = [entry for entry in table.entries if entry.file in folders]
    divides = len({entry.split for entry in entries if entry.file not in splits}) > 1
    pairs = ((known.get(str(e.label), e.label), folders[e.file]) for e in entries)
    if divides or any(label != places[folder] for label, folder in pairs):
      raise _errors.InputError(
        f"{table.path} gives the pictures other {'splits' if divides else 'classes'} "
        f"than their folders do. Pass `labels={str(table.path)!r}` to go by the table, "
        "or `labels='none'` to go by the folders."
      )


def _add_class_folders(
  entries: Entries, folders: Mapping[str, str], lookup: _file_lookup.Lookup
) -> None:
  """Lets class folders label a split that no table covers, as in Tiny ImageNet."""
  covered = {lookup.splits.get(file) for file in entries}
  numbered = all(isinstance(entry.label, int) for entry in entries.values())
  numbered = numbered and all(name.isdecimal() for name in folders.values())
  for file, name in folders.items():
    split = lookup.splits.get(file)
    if split and split not in covered:
      entries[file] = _parse.Entry(file, int(name) if numbered else name, file, split)


def _split(
  root: pathlib.Path, split: str, files: list[str], entries: Entries
) -> _picture_split.Pictures:
  labels, names = _parse.numbered([entries[file].label for file in files])
  return _picture_split.of_files(
    root,
    files,
    labels,
    what=str(root / posixpath.commonpath([posixpath.dirname(f) for f in files])),
    slot=f"{split} by table",
    folders=names,
    places=[entries[file].place for file in files],
  )


def _class_names(tables: Sequence[_parse.Table], entries: Entries) -> tuple[str, ...]:
  """The classes in order, if the tables give both names and order."""
  names = {label: name for table in tables for label, name in table.names.items()}
  order = range(len(names)) if 0 in names else [n for n in names if isinstance(n, str)]
  whole = {entry.label for entry in entries.values()} <= names.keys() == set(order)
  return tuple(names[label] for label in order) if whole else ()


def read(
  root: pathlib.Path,
  tables: Sequence[_parse.Table],
  lookup: _file_lookup.Lookup,
  folders: Mapping[str, str],  # The class folder of each picture that lies in one.
  held_out: Container[str],
) -> _found.Found:
  """The splits that the tables label. `held_out` has the test domain's pictures."""
  entries = _merge(tables, lookup)
  _add_class_folders(entries, folders, lookup)
  for file, entry in entries.items() if held_out else ():
    entries[file] = entry._replace(split=TEST if file in held_out else TRAIN)
  sources = _classes.listed(str(table.path) for table in tables)
  _progress.log.info("The labels come from %s.", sources)
  files = collections.defaultdict[str | None, list[str]](list)
  for file in lookup.files:
    files[entries[file].split if file in entries else None].append(file)
  used = TRAIN, TEST if TEST in files else VALIDATION
  for split in (split for split in files if split not in used):
    why = "are outside the training and test splits" if split else "have no class"
    what = f"{len(files[split])} of the pictures in {root}, which {why}"
    _progress.log.warning("Leaving out %s: %s.", what, _classes.listed(files[split]))
  train, test = (
    _split(root, split, files[split], entries) if split in files else None
    for split in used
  )
  names = _class_names(tables, entries)
  return _found.Found(train, test, names, has_domains=bool(held_out))
