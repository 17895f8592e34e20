"""Makes the splits of pictures whose classes come from label tables."""

import collections
import pathlib
import posixpath
from collections.abc import Mapping, Sequence

import numpy as np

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
  by_table: dict[str, str] = {}
  for table in tables:
    own = _discover.split_in_name(table.path)
    for file, entry in table.entries.items():
      entry = entry._replace(split=entry.split or (own if divided else None))
      earlier = merged.setdefault(file, entry)
      splits = {earlier.split, entry.split} - {None}
      if earlier.label != entry.label or len(splits) > 1:
        raise _errors.InputError(
          f"The tables disagree on the {'split' if len(splits) > 1 else 'class'} of "
          f"{file}: see {earlier.place} and {entry.place}. Choose one table with "
          "`labels=`, or keep one row for each picture."
        )
      if entry.split:
        merged[file] = entry
      if own:
        by_table[file] = own
  named = {
    file: entry.split or lookup.splits.get(file) or by_table.get(file)
    for file, entry in merged.items()
  }
  # Beside a training split, other pictures are no part of it, like GTSRB's Meta.
  rest = _OTHER if TRAIN in named.values() else TRAIN
  return {file: e._replace(split=named[file] or rest) for file, e in merged.items()}


def agrees(table: _parse.Table, folders: Mapping[str, str]) -> bool:
  """Whether a table says what the class folders say, perhaps by other names."""
  pairs = {(folders[f], e.label) for f, e in table.entries.items() if f in folders}
  names = sorted(set(folders.values()))
  known = _classes.match({str(label) for _, label in pairs}, names)
  swapped = any(
    names[known[str(label)]] != name for name, label in pairs if str(label) in known
  )
  one_to_one = len(pairs) == len(dict(pairs)) == len({label for _, label in pairs})
  return one_to_one and not swapped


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
      entries[file] = _parse.Entry(int(name) if numbered else name, file, split)


def _split(
  root: pathlib.Path, split: str, files: list[str], entries: Entries
) -> _picture_split.Pictures:
  labels = [entries[file].label for file in files]
  names: tuple[str, ...] = ()
  if not all(isinstance(label, int) for label in labels):
    names = tuple(dict.fromkeys(map(str, labels)))
    places = {name: place for place, name in enumerate(names)}
    labels = [places[str(label)] for label in labels]
  return _picture_split.of_files(
    root,
    files,
    np.array(labels, np.int64),
    what=str(root / posixpath.commonpath([posixpath.dirname(f) for f in files])),
    slot=f"{split} by table",
    folders=names,
    places=[entries[file].place for file in files],
  )


def _class_names(tables: Sequence[_parse.Table], entries: Entries) -> tuple[str, ...]:
  """The classes in order, if the tables give both names and order."""
  if all(table.order for table in tables):
    order = tuple(dict.fromkeys(name for table in tables for name in table.order))
    return order if {e.label for e in entries.values()} <= set(order) else ()
  names = {index: name for table in tables for index, name in table.names.items()}
  whole = names.keys() == set(range(len(names)))
  whole = whole and {e.label for e in entries.values()} <= names.keys()
  return tuple(names[index] for index in sorted(names)) if whole else ()


def _hold_out_domain(entries: Entries, domain: str) -> Entries:
  """Makes a test split of the pictures under the folder that `domain` names."""
  outer = posixpath.commonpath([posixpath.dirname(file) for file in entries])
  domains = {f: f[len(outer) :].lstrip("/").rpartition("/")[0] for f in entries}
  domains = {file: path.partition("/")[0] for file, path in domains.items()}
  names = sorted(set(domains.values()) - {""}, key=_classes.natural_order)
  if len(names) < 2:
    raise _errors.InputError(
      "The labelled pictures lie in no domain folders. Leave `test_domain=` out."
    )
  place = _classes.match([domain], names)
  if not place:
    raise _errors.unknown("`test_domain=`", domain, names)
  held = names[place[domain]]
  return {
    file: entry._replace(split=TEST if domains[file] == held else TRAIN)
    for file, entry in entries.items()
  }


def read(
  root: pathlib.Path,
  tables: Sequence[_parse.Table],
  lookup: _file_lookup.Lookup,
  folders: Mapping[str, str],
  test_domain: str | None,
) -> _found.Found:
  """The splits that these tables label.

  Args:
    folders: The class folder of each picture that lies in one.
  """
  entries = _merge(tables, lookup)
  _add_class_folders(entries, folders, lookup)
  if test_domain is not None:
    entries = _hold_out_domain(entries, test_domain)
  sources = _classes.listed(str(table.path) for table in tables)
  _progress.log.info("The labels come from %s.", sources)
  for note in (note for table in tables for note in table.notes):
    _progress.log.warning("%s", note)
  files = collections.defaultdict[str | None, list[str]](list)
  for file in lookup.files:
    files[entries[file].split if file in entries else None].append(file)
  if unlabelled := files.pop(None, []):
    _progress.log.warning(
      "Leaving out %d of the pictures in %s, which have no class in %s: %s.",
      len(unlabelled),
      root,
      sources,
      _classes.listed(unlabelled),
    )
  used = TRAIN, TEST if TEST in files else VALIDATION
  for split in sorted(map(str, files.keys() - used)):
    _progress.log.warning(
      "Not using the %s pictures in %s, outside its training and test splits: %s.",
      split,
      root,
      _classes.listed(files[split]),
    )
  train, test = (
    _split(root, split, files[split], entries) if split in files else None
    for split in used
  )
  names = _class_names(tables, entries)
  return _found.Found(train, test, names, has_domains=test_domain is not None)
