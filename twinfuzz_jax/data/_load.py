"""Opens a data set from whatever names it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from twinfuzz_jax import _errors, _resize
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.data import (
  _classes,
  _dataset,
  _fifth,
  _first_release,
  _found,
  _label_outliers,
  _train_and_test,
)
from twinfuzz_jax.data._formats._detect import SAMPLE, Name
from twinfuzz_jax.data._pictures import _decode, _picture_split

_CENTRE_CROP = _resize.Resize()


def _folder_names(part: _found.Part) -> tuple[str, ...]:
  return part.folders if isinstance(part, _picture_split.Pictures) else ()


def _place(part: _found.Part, row: int, split: str) -> str:
  """Where the label in this row was read."""
  if isinstance(part, _picture_split.Pictures) and part.places:
    return part.places[row]
  return f"row {row} (counted from 0) of {split}"


def _check_indices(part: _found.Part, model_classes: int, where: Name) -> None:
  """Looks for a typo among unnamed labels, unless the model has a class for each."""
  if part.labels is not None and part.labels.max(initial=0) >= model_classes:
    _label_outliers.check_outliers(
      part.labels, lambda row: _place(part, row, str(where))
    )


def _order(
  parts: Sequence[_found.Part],
  sets: Sequence[_found.Found],
  given: Sequence[str],
  model: Sequence[str],
) -> tuple[tuple[str, ...], list[list[int] | None], bool]:
  """The class names, what each part's labels become, and if the order is a guess."""
  folders = [_folder_names(part) for part in parts]
  present = [name for names in folders for name in names]
  stored = sets[0].class_names or sets[-1].class_names
  synsets: dict[str, str] = {}
  if _classes.are_wnids(present or stored):
    lists = (_classes.read_synsets(found.folder) for found in sets if found.folder)
    synsets = next(filter(None, lists), {})
  label_maps: list[list[int] | None] = [None] * len(parts)
  if given:
    order = _classes.follow(present, given, "`class_names=`")
    if _classes.are_wnids(given):
      order = order._replace(names=tuple(synsets.get(n, n) for n in given))
    # The data's own names in another order move the labels; other names only rename.
    if stored and len(moved := _classes.match(stored, given)) == len(stored):
      label_map = [moved[name] for name in stored]
      # Labels that the data has no name for take the remaining names, in order.
      label_maps = [label_map + sorted(set(range(len(given))) - set(label_map))] * len(
        parts
      )
  elif stored:
    order = _classes.of_arrays(stored, model, synsets)
    label_map = [order.labels.get(name, label) for label, name in enumerate(stored)]
    places = _classes.follow(present, stored, "the data set's classes").labels
    order = order._replace(labels={name: label_map[i] for name, i in places.items()})
    label_maps = [label_map] * len(parts)
  elif present:
    # Beside numbered arrays, folders called 3 and 7 are those classes.
    numbered = [p.labels for p in parts if not _folder_names(p)]
    if not model and numbered and numbered[0] is not None:
      model = _classes.indices(numbered[0].max(initial=0) + 1)
    from_table = any(isinstance(p, _picture_split.Pictures) and p.places for p in parts)
    order = _classes.of_folders(folders[0], folders[-1], model, synsets, from_table)
    if numbered and order.guessed and order.names != _classes.indices(len(order.names)):
      _progress.log.warning(
        "One split numbers its classes and the other names them. Taking 0, 1, ... for "
        "%s; if that is wrong, give the order in `class_names=`.",
        _classes.listed(order.names),
      )
    order = order._replace(guessed=order.guessed and not numbered)
  else:
    return (), label_maps, False
  return (
    order.names,
    [
      [order.labels[name] for name in names] if names else label_map
      for names, label_map in zip(folders, label_maps, strict=True)
    ],
    order.guessed,
  )


def _to_splits(
  parts: Sequence[_found.Part],
  size: tuple[int, int] | None,
  channels: int | None,
  resize: _resize.Resize,
  on_demand: bool,
) -> list[_dataset.Split]:
  if size is not None:
    parts = [
      _picture_split.refit(p, size, channels, resize)
      if isinstance(p, _dataset.Split)
      else p
      for p in parts
    ]
  arrays = [part for part in parts if isinstance(part, _dataset.Split)]
  pictures = [part for part in parts if isinstance(part, _picture_split.Pictures)]
  if not pictures:
    return arrays
  if arrays:
    height, width, channels = arrays[0].image_shape
    size = height, width
  shape, resize = _picture_split.choose_shape(pictures, size, channels, resize)
  return [
    p
    if isinstance(p, _dataset.Split)
    else _picture_split.decode(p, shape, resize, on_demand)
    for p in parts
  ]


def _label(
  parts: Sequence[_found.Part],
  splits: Sequence[_dataset.Split],
  names: tuple[str, ...],
  label_maps: Sequence[list[int] | None],
  where: Name,
) -> tuple[list[_dataset.Split], tuple[str, ...]]:
  """The splits with their final labels, and the class names."""
  missing = [split.labels is None for split in splits]
  if all(missing):
    return list(splits), names
  if any(missing):
    raise _errors.InputError(
      f"In {where}, the {'training' if missing[0] else 'test'} split has no labels and "
      "the other has. Add the missing labels, or leave out the split that has "
      "none."
    )
  names = names or _classes.indices(splits[0].require_labels().max(initial=0) + 1)
  labelled = []
  for kind, part, split, label_map in zip(
    ("training", "test"), parts, splits, label_maps, strict=False
  ):
    labels, count = split.require_labels(), len(label_map or names)
    if labels.max(initial=0) >= count:
      place = _place(part, int(labels.argmax()), f"the {kind} split")
      raise _errors.InputError(
        f"The {kind} split of {where} has the label {labels.max()}, out of range for "
        f"its {count} classes (0 to {count - 1}), in {place}. Correct the labels, or "
        "list every class in `class_names=`."
      )
    labelled.append(
      split.with_labels(np.array(label_map)[labels]) if label_map else split
    )
  return labelled, names


def _decode_ahead(
  dataset: _dataset.Dataset, train_size: int | None, test_size: int | None
) -> None:
  """Decodes what is sure to be used, so that a broken picture stops a run early."""
  for split, needed in (
    (dataset.train, train_size or not test_size),
    (dataset.test, True),
    (dataset.whole, test_size),
  ):
    if needed and split is not None and split.stored.fill:
      split.stored.fill(split.indices)


def _size_and_channels(
  size: Sequence[int] | None, channels: int | None
) -> tuple[tuple[int, int] | None, int | None]:
  if size is None:
    return None, channels
  valid = np.shape(size) in ((2,), (3,)) and np.asarray(size).dtype.kind in "iu"
  if not valid or min(size) < 1 or int(size[0]) * int(size[1]) > _decode.MAX_PIXELS:
    raise _errors.InputError(
      f"`image_size=` must be a height and a width of 1 or more, and at most "
      f"{_decode.MAX_PIXELS:,} pixels in all; not {size}."
    )
  height, width, *rest = map(int, size)
  if rest and channels not in (None, rest[0]):
    raise _errors.InputError(
      f"`image_size=` asks for {rest[0]} channels, and `channels=` for {channels}. "
      "Give only one of the two."
    )
  return (height, width), rest[0] if rest else channels


def load(
  name: Name = SAMPLE,
  test: Name | None = None,
  *,
  train_size: int | None = None,
  test_size: int | None = None,
  layout: str = "nhwc",
  image_size: Sequence[int] | None = None,
  channels: int | None = None,
  resize: str | _resize.Resize = _CENTRE_CROP,
  class_names: Sequence[str] | None = None,
  model_classes: Sequence[str] | None = None,
  test_domain: str | None = None,
  labels: Name | None = None,
  on_demand: bool = False,
) -> _dataset.Dataset:
  """Opens a data set. Of a lone split, about a fifth is held out as the test split.

  Each image's own content decides its side, so with few images one may be empty.

  Pictures are decoded once, to 8 bits, into a memory-mapped cache in
  `$TWINFUZZ_CACHE` (by default `~/.cache/twinfuzz_jax`), which is safe to delete.

  Args:
    name: A folder of pictures (flat, with a label table, `class`, `train/class` or
      `domain/class`); a folder of IDX files, CIFAR's binary batches or SVHN's
      `.mat` files; an `.npz` file; Parquet shards; a TFDS name or prepared folder;
      or "sample" for the bundled part of Fashion-MNIST.
    test: Another data set, whose test split (or only split) replaces this one's.
    train_size: Use only the first so many training images; see `Split.first`.
    test_size: Likewise for the test split.
    layout: "nchw" for an `.npz` file whose channels come first.
    image_size: The height and width to bring images to, and perhaps `channels`.
      Without it, images of one size keep it, and mixed sizes become squares of the
      median shorter side, 224 at most.
    channels: 1 or 3. By default, grey only if every picture is. Arrays are
      converted only together with `image_size`.
    resize: How images reach that size: "crop", "stretch" or a `Resize`.
    class_names: The classes in the order wanted; for unnamed labels, their names.
    model_classes: A trained model's class names. If they cover the data set's,
      labels follow the model. Otherwise folders are in natural order.
    test_domain: The domain of a `domain/class` tree that is the test split.
    labels: A table (CSV, TSV, JSON lines or Parquet) with a picture's file name and
      its class in each row, or "none" to ignore every table. By default, a table
      beside the pictures is used if there is no doubt about which.
    on_demand: Decode only the pictures that the two sizes keep, and any others when
      they are used. `Split.source` is then a hash of their files, not their pixels.

  Example:
    >>> data.load("sample", train_size=100).train
    Split(100 images of shape (28, 28, 1))
  """
  size, channels = _size_and_channels(image_size, channels)
  resize = _resize.Resize(resize) if isinstance(resize, str) else resize
  parts, sets = _train_and_test.find(name, test, layout, test_domain, labels)
  given, model = (
    () if names is None else tuple(map(str, names))
    for names in (class_names, model_classes)
  )
  names, label_maps, guessed = _order(parts, sets, given, model)
  if not (names or _first_release.applies()):
    _check_indices(parts[0], len(model), name)
  found = [n for part in parts for n in _folder_names(part)] or sets[0].class_names
  if sets[0].folder and not (given or _classes.are_wnids(found)):
    _classes.warn_of_list(sets[0].folder, names)
  splits = _to_splits(parts, size, channels, resize, on_demand)
  splits, names = _label(parts, splits, names, label_maps, name)
  if test is not None and splits[0].source == splits[1].source:
    raise _errors.InputError(
      f"{test} holds the training images themselves. Leave `test=` out, and "
      "a fifth is held out."
    )
  train_split, test_split = splits[0], splits[-1]
  if not (len(train_split) and len(test_split)):
    raise _errors.InputError(
      f"{name} has too few images: {len(train_split)} to train on and "
      f"{len(test_split)} to test on. Add images."
    )
  if train_split.image_shape != test_split.image_shape:
    raise _errors.InputError(
      f"The training images of {name} have shape {train_split.image_shape}, but the "
      f"test images {test_split.image_shape}. Bring both to one shape, as "
      f"`image_size={train_split.image_shape}` does."
    )
  sized = train_split.first(train_size), test_split.first(test_size)
  dataset = _dataset.Dataset(*sized, names, guessed_order=guessed)
  if len(splits) == 1:
    dataset = dataclasses.replace(dataset, lone=splits[0], lots=_fifth.lots(parts[0]))
    dataset = _fifth.divided(dataset, train_size, test_size)
  _decode_ahead(dataset, train_size, test_size)
  return dataset


def load_as_first_release(
  name: Name = SAMPLE, test: Name | None = None, **settings: Any
) -> _dataset.Dataset:
  """`load` by the first release's rules, for the work directories that it started."""
  with _first_release.rules():
    return load(name, test, **settings)
