"""TensorFlow Datasets: reads prepared folders, and prepares a named set.

Prepared folders are read without TFDS's loader, which imports whatever module
their `features.json` names, and needs TensorFlow for TFRecord files.
"""

import contextlib
import importlib.util
import json
import os
import pathlib
import re
import struct
from collections.abc import Iterator
from typing import Any

from twinfuzz_jax import _errors, _plugins
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.data import _classes, _found
from twinfuzz_jax.data._pictures import _cache, _decode, _picture_split

_INFO = "dataset_info.json"
_NAME = re.compile(r"([a-z]\w*)(/[\w.-]+)?(?::([\d.*]+))?")
_AGAIN = "Prepare or copy the data set again."
_DAMAGED = (LookupError, TypeError, AttributeError, RuntimeError, struct.error)
_EXTRA = ("tensorflow", "importlib_resources")


def prepared(folder: pathlib.Path, version: str = "*.*.*") -> pathlib.Path | None:
  """`folder` if TFDS prepared it, else the newest version in it."""
  # Hugging Face's folders have a file of the first name too.
  if (folder / _INFO).is_file() and (folder / "features.json").is_file():
    return folder
  default = folder / ".config/metadata.json"
  if default.is_file():
    with _reading(default):
      folder /= json.loads(default.read_bytes())["default_config_name"]
  versions = [
    path.name
    for path in folder.glob(version)
    if re.fullmatch(r"\d+\.\d+\.\d+", path.name) and (path / _INFO).is_file()
  ]
  return folder / max(versions, key=_classes.natural_order) if versions else None


@contextlib.contextmanager
def _reading(path: pathlib.Path) -> Iterator[None]:
  with _errors.reading(path, _AGAIN):
    try:
      yield
    except _DAMAGED as error:
      raise ValueError(repr(error)) from error


def _tfrecords(path: pathlib.Path) -> Iterator[bytes]:
  size = path.stat().st_size
  with open(path, "rb") as stream:
    while header := stream.read(12):
      length, _ = struct.unpack("<QI", header)
      if stream.tell() + length + 4 > size:
        raise ValueError("a record is cut short")
      yield stream.read(length)
      stream.read(4)  # The checksum.


def _array_records(path: pathlib.Path) -> Iterator[bytes]:
  module = _plugins.optional(
    "array_record.python.array_record_module", "An ArrayRecord file", "array_record"
  )
  with contextlib.closing(module.ArrayRecordReader(str(path))) as reader:
    for _ in range(reader.num_records()):
      yield reader.read()


_FORMATS = {"tfrecord": _tfrecords, "array_record": _array_records}


def _keys(folder: pathlib.Path, info: dict[str, Any]) -> tuple[str, str | None]:
  """The names of the image feature and the label feature."""
  with _reading(folder / "features.json"):
    top = json.loads((folder / "features.json").read_bytes())
    top = top.get("featuresDict") or top["content"]  # TFDS 4.4 and before: the latter.
    kinds = {
      key: (feature.get("pythonClassName") or feature["type"]).rpartition(".")[2]
      for key, feature in top.get("features", top).items()
    }
    pair = info.get("supervisedKeys", {})
    items = pair.get("tuple", {}).get("items", [])
    supervised = [pair.get("input"), pair.get("output")]
    supervised += [item.get("featureKey") for item in items]

  def choose(kind: str, usual: str) -> list[str]:
    keys = [key for key in kinds if kinds[key] == kind]
    return (
      [k for k in keys if k in supervised] or [k for k in keys if k == usual] or keys
    )

  images, labels = choose("Image", "image"), choose("ClassLabel", "label")
  if len(images) != 1 or len(labels) > 1 or (not labels and "label" in kinds):
    raise _errors.InputError(
      f"{folder} has the features {', '.join(f'{k} ({v})' for k, v in kinds.items())}. "
      "Choose a data set with one Image and at most one ClassLabel."
    )
  return images[0], labels[0] if labels else None


def _split(
  folder: pathlib.Path, info: dict[str, Any], split: dict[str, Any]
) -> _picture_split.Pictures:
  from google.protobuf import message
  from tensorflow_datasets.proto import tf_example_pb2

  image, label = _keys(folder, info)
  form, lengths = info.get("fileFormat", "tfrecord"), split["shardLengths"]
  if form not in _FORMATS:
    raise _errors.InputError(
      f"{folder} is stored as {form}. Prepare it as {' or '.join(_FORMATS)}."
    )
  stem = f"{info['name']}-{split['name']}.{form}"
  shards = {
    f"{stem}-{i:05d}-of-{len(lengths):05d}": int(n) for i, n in enumerate(lengths)
  }

  def read() -> Iterator[_decode.Picture]:
    for shard, length in shards.items():
      path, count = folder / shard, 0
      with _reading(path):
        for count, record in enumerate(_FORMATS[form](path), 1):
          try:
            values = tf_example_pb2.Example.FromString(record).features.feature
          except message.DecodeError as error:
            raise ValueError(str(error)) from error
          yield _decode.Picture(
            f"record {count} of {path}",
            values[label].int64_list.value[0] if label else -1,
            values[image].bytes_list.value[0],
          )
        if count != length:
          raise ValueError(f"it has {count} records, not {length}")

  return _picture_split.Pictures(
    what=f"{info['name']} ({split['name']})",
    slot=(str(folder.resolve()), split["name"]),
    state=_cache.file_state(folder, [_INFO, "features.json", *shards]),
    count=sum(shards.values()),
    read=read,
  )


def read(folder: pathlib.Path) -> _found.Found:
  """Lists a prepared folder's training split, and its test or validation split."""
  with _reading(folder / _INFO):
    info = json.loads((folder / _INFO).read_bytes())
    splits = {
      split["name"]: split
      for split in info["splits"]
      if any(map(int, split.get("shardLengths", ())))
    }
    names = [n for n in ("train", "test", "validation", "val") if n in splits]
    if not names and len(splits) != 1:
      raise _errors.InputError(
        f"{folder} has the splits {_classes.listed(splits) or 'none'}. Choose a data "
        "set with a train, test or validation split."
      )
    found = {name: _split(folder, info, splits[name]) for name in names or splits}
    _, label = _keys(folder, info)
  train = found.pop("train", None)
  # ImageNet's test split, like others from contests, has no labels.
  labelled = [split for split in found.values() if next(split.read()).label >= 0]
  tests = labelled if train and label else labelled + list(found.values())
  if found and not tests:
    _progress.log.info("Not using %s, without labels.", _classes.listed(found))
  listing = folder / f"{label}.labels.txt"
  class_names = _classes.read_names(listing) if label else ()
  return _found.Found(train, next(iter(tests), None), class_names, folder=folder)


def _import_tfds() -> Any:
  """TFDS, with its look-ups of Google's bucket and community lists turned off."""
  import tensorflow_datasets as tfds

  tfds.core.utils.gcs_utils._is_gcs_disabled = True
  visibility = tfds.core.visibility
  visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
  return tfds


def find(name: str) -> pathlib.Path | None:
  """The folder of a TFDS name, prepared now if need be; None if it is no such name."""
  parts = _NAME.fullmatch(name)
  if parts is None:
    return None
  home = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
  data_dir = pathlib.Path(home).expanduser()
  if folder := prepared(data_dir / name.partition(":")[0], parts[3] or "*.*.*"):
    return folder
  tfds = _import_tfds()
  if parts[1] not in tfds.list_builders(with_community_datasets=False):
    return None
  purpose = f"Preparing the TFDS data set {name}"
  stock = tfds.builder_cls(parts[1]).__module__.startswith("tensorflow_datasets.")
  with_tensorflow = stock or importlib.util.find_spec("tensorflow") is not None
  if with_tensorflow:
    tensorflow = _plugins.optional("tensorflow", purpose, *_EXTRA)
    # This fails only if the caller's own TensorFlow code already uses accelerators.
    with contextlib.suppress(RuntimeError):
      for kind in ("GPU", "TPU"):
        tensorflow.config.set_visible_devices([], kind)
  _plugins.optional("importlib_resources", purpose, "importlib_resources")
  _progress.log.info("%s in %s. This happens once.", purpose, data_dir)
  try:
    builder = tfds.builder(name, data_dir=str(data_dir))
    builder.download_and_prepare(
      download_config=tfds.download.DownloadConfig(try_download_gcs=False),
      file_format=None if with_tensorflow else "array_record",
    )
  except Exception as error:  # Each builder fails in its own ways.
    raise _errors.InputError(
      f"{purpose} failed: {' '.join(str(error).split())} ({type(error).__name__}). "
      "Check the name and the connection and try again, or name a local copy."
    ) from error
  return pathlib.Path(builder.data_dir)
