"""Reads pictures that are embedded in Parquet files, as Hugging Face serves them."""

import collections
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from twinfuzz_jax import _errors
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.data import _classes, _found
from twinfuzz_jax.data._folders._split_names import TEST, TRAIN, VALIDATION, mentioned
from twinfuzz_jax.data._label_tables import _columns, _parse, _rows
from twinfuzz_jax.data._pictures import _cache, _decode, _picture_split

# What tells a split's shards apart, as in train-00001-of-00004 or train/0001.
_SHARD = re.compile(r"(?:[-_./]?(?:\d+-of-|\d{5})[^/]*|[-_./]?\d*\.parquet)$", re.I)


def _values(paths: Sequence[pathlib.Path], column: str) -> Iterator[tuple[str, Any]]:
  for path in paths:
    with _rows.parquet(path) as file:
      batches = file.iter_batches(64, columns=[column])
      values = (value for batch in batches for value in batch[column].to_pylist())
      yield from ((f"row {row} of {path}", v) for row, v in enumerate(values, 1))


def _split(
  root: pathlib.Path, files: Sequence[str], picture: str, label: str
) -> _picture_split.Pictures:
  paths = [root / file for file in files]
  cells = {  # The hub writes -1 for a hidden label.
    place: _rows.as_cell(value) if label and value != -1 else ""
    for place, value in _values(paths, label or picture)
  }
  found = _parse.of_column(cells, label)
  if not cells or 0 < len(found) < len(cells):
    place = next((place for place in cells if place not in found), f"file {paths[0]}")
    raise _rows.RowError(place, "has no class. Label every picture, or none.")
  labels, folders = _parse.numbered(list(found.values())) if found else (None, ())

  def read() -> Iterator[_decode.Picture]:
    for row, (place, value) in enumerate(_values(paths, picture)):
      content = value.get("bytes") if isinstance(value, dict) else value
      if not isinstance(content, bytes):
        raise _rows.RowError(place, "holds no picture. Save it with one in each row.")
      yield _decode.Picture(place, -1 if labels is None else int(labels[row]), content)

  slot, state = (paths[0].resolve(), len(paths), label), _cache.file_state(root, files)
  return _picture_split.Pictures(
    str(paths[0]), slot, state, len(cells), read, None, folders, labels, list(cells)
  )


def read(root: pathlib.Path, files: Sequence[str], labelled: bool) -> _found.Found:
  """Lists the training split, and the test or validation split, of these files."""
  sets = collections.defaultdict[str, list[str]](list)
  for file in files:
    sets[_SHARD.sub("", file)].append(file)
  lone = TRAIN if len(sets) == 1 else None
  splits = [mentioned(n.rpartition("/")[2]) or mentioned(n) or lone for n in sets]
  shards = {s: sets[name] for s, name in zip(splits, sets, strict=True) if s}
  columns, *others = (_rows.class_names(root / file) for file in files)
  if not 0 < len(shards) == sum(map(bool, splits)) or any(o != columns for o in others):
    raise _errors.InputError(
      f"{root} holds Parquet files of several sets: {_classes.listed(files)}. Name the "
      "folder or the file of one, and another with `test=` if it is the test split."
    )
  pictures = _rows.picture_columns(root / files[0])
  rest = [name for name in columns if name not in pictures and labelled]
  rest = list(filter(_columns.may_be_class, rest))
  pictures = [name for name in pictures if name == "image"] or pictures
  classes = [name for name in rest if name in ("label", "fine_label")]
  classes = classes or [n for n in rest if columns[n] or _columns.is_class_name(n)]
  if len(pictures) != 1 or len(classes) != bool(rest):
    raise _errors.InputError(
      f"{root / files[0]} has the columns {_classes.listed(columns)}. Save pictures "
      """in "image" and classes in "label". If there are none, pass `labels='none'`."""
    )
  label = "".join(classes)
  found = {s: _split(root, shards[s], pictures[0], label) for s in shards}
  # Contests hide the test labels.
  found = {s: part for s, part in found.items() if part.labels is not None} or found
  test = TEST if TEST in found else VALIDATION
  used = {file for split in found.keys() & {TRAIN, test} for file in shards[split]}
  if unused := [file for file in files if file not in used]:
    _progress.log.warning("Not using %s in %s.", _classes.listed(unused), root)
  return _found.Found(found.get(TRAIN), found.get(test), columns.get(label, ()), root)
