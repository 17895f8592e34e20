"""The mark in a written-back file's metadata, which says what it was trained on.

The mark is a JSON list of strings under one key. It travels with the file, which is
told by its first bytes, since it may have been renamed.
"""

import dataclasses
import io
import json
import pathlib
import shutil
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from twinfuzz_jax import _errors, _files, _plugins

KEY = "twinfuzz_jax"
_MAX_METADATA = 2**24  # Bytes. No more than this is read.
_MAX_FIELDS = 2**20  # At the top of an ONNX file, which has a dozen or so.
_KERAS_METADATA = "metadata.json"
_TORCH_EXTRA = f"model/extra/{KEY}"  # One of `torch.export.load`'s `extra_files`.
_METADATA_PROPS, _ENTRY_KEY, _ENTRY_VALUE = 14, 1, 2  # Field numbers of onnx.proto.


def _h5py() -> Any:
  return _plugins.optional("h5py", "A Keras model", "keras>=3.16")


def _read_hdf5(path: pathlib.Path) -> str | None:
  with _h5py().File(path, "r") as file:
    return file.attrs.get(KEY)


def _write_hdf5(path: pathlib.Path, text: str) -> None:
  with _h5py().File(path, "r+") as file:
    file.attrs[KEY] = text


def _read_zip(path: pathlib.Path) -> str | bytes | None:
  with zipfile.ZipFile(path) as archive:
    for name in {_TORCH_EXTRA, _KERAS_METADATA}.intersection(archive.namelist()):
      with archive.open(name) as member:
        content = member.read(_MAX_METADATA)
      return content if name == _TORCH_EXTRA else json.loads(content).get(KEY)
  return None


def _write_zip(path: pathlib.Path, text: str) -> None:
  with zipfile.ZipFile(path, "a") as archive:
    if _KERAS_METADATA not in archive.namelist():
      archive.writestr(zipfile.ZipInfo(_TORCH_EXTRA), text)
      return
  with (
    _files.atomic(path) as partial,
    zipfile.ZipFile(path) as old,
    zipfile.ZipFile(partial, "w") as new,
  ):
    for member in old.infolist():
      content = old.read(member)
      if member.filename == _KERAS_METADATA:
        content = json.dumps(json.loads(content) | {KEY: text}).encode()
      new.writestr(member, content)


def _header(file: IO[bytes]) -> dict[str, Any]:
  length = int.from_bytes(file.read(8), "little")
  return json.loads(file.read(min(length, _MAX_METADATA)))


def _read_safetensors(path: pathlib.Path) -> str | None:
  with path.open("rb") as file:
    return (_header(file).get("__metadata__") or {}).get(KEY)


def _write_safetensors(path: pathlib.Path, text: str) -> None:
  with (
    _files.atomic(path) as partial,
    path.open("rb") as old,
    partial.open("wb") as new,
  ):
    header = _header(old)
    header.setdefault("__metadata__", {})[KEY] = text
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)  # The tensors stay aligned.
    new.write(len(encoded).to_bytes(8, "little") + encoded)
    shutil.copyfileobj(old, new)


def _varint(stream: IO[bytes]) -> int | None:
  value = 0
  for shift in range(0, 70, 7):
    if not (byte := stream.read(1)):
      break
    value |= (byte[0] & 127) << shift
    if byte[0] < 128:
      return value
  return None


def _fields(stream: IO[bytes]) -> Iterator[tuple[int, int, int]]:
  """The number, start and length of each string or message in a protocol buffer.

  The stream then stands at its content. A parser would read the whole network.
  """
  for _ in range(_MAX_FIELDS):
    start, tag, value = stream.tell(), _varint(stream), _varint(stream)
    if tag is None or value is None or tag & 7 not in (0, 2):
      return
    if tag & 7 == 2:  # The value is a length.
      end = stream.tell() + value
      yield tag >> 3, start, value
      stream.seek(end)


def _find_in_onnx(stream: IO[bytes]) -> tuple[bytes | None, slice]:
  """The mark, and the bytes that its entry takes up."""
  for number, start, length in _fields(stream):
    if number == _METADATA_PROPS and length <= _MAX_METADATA:
      entry = io.BytesIO(stream.read(length))
      parts = {part: entry.read(size) for part, _, size in _fields(entry)}
      if parts.get(_ENTRY_KEY) == KEY.encode():
        return parts.get(_ENTRY_VALUE, b""), slice(start, stream.tell())
  return None, slice(0, 0)


def _read_onnx(path: pathlib.Path) -> bytes | None:
  with path.open("rb") as file:
    return _find_in_onnx(file)[0]


def _write_onnx(path: pathlib.Path, text: str) -> None:
  onnx = _plugins.optional("onnx", "An ONNX model", "onnx")
  addition = onnx.ModelProto(metadata_props=[{"key": KEY, "value": text}])
  with path.open("ab") as file:  # Protocol buffers that are joined are read as one.
    file.write(addition.SerializeToString())


def unmarked_onnx(network: Any) -> Any:
  """An ONNX network without the mark, since its fingerprint hashes its whole file."""
  content = network.file.content
  _, entry = _find_in_onnx(io.BytesIO(content))
  content = content[: entry.start] + content[entry.stop :]
  file = dataclasses.replace(network.file, content=content)
  return dataclasses.replace(network, file=file, digest=file.digest())


class _Container(NamedTuple):
  offset: int
  signature: bytes
  read: Callable[[pathlib.Path], str | bytes | None]
  write: Callable[[pathlib.Path, str], None]


_CONTAINERS = (
  _Container(0, b"\x89HDF", _read_hdf5, _write_hdf5),
  _Container(0, b"PK\3\4", _read_zip, _write_zip),
  _Container(4, b"\0\0\0\0{", _read_safetensors, _write_safetensors),
  _Container(0, b"\x08", _read_onnx, _write_onnx),  # Its first field, `ir_version`.
)


def _container(path: pathlib.Path) -> _Container | None:
  with path.open("rb") as file:
    head = file.read(16)
  return next((c for c in _CONTAINERS if head.startswith(c.signature, c.offset)), None)


def write(path: pathlib.Path, sources: Sequence[str]) -> None:
  """Marks a file that has just been written back, if its format has metadata."""
  if sources and (container := _container(path)):
    container.write(path, json.dumps(list(sources)))


def read(path: pathlib.Path) -> list[str]:
  """What a file's mark lists; nothing if it has none."""
  with _errors.reading(path):
    try:
      container = _container(path)
      text = container.read(path) if container else None
      return [] if text is None else checked(json.loads(text))
    except (AttributeError, OverflowError, RuntimeError, TypeError) as error:
      raise ValueError(repr(error)) from error


def checked(sources: object) -> list[str]:
  if not isinstance(sources, list) or not all(isinstance(s, str) for s in sources):
    raise ValueError("what it was trained on is not a list of strings")
  return sources
