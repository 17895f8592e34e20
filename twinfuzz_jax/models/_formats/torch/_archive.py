"""Reads and writes the zip archive of `torch.export.save`, without PyTorch.

`torch.export.load` unpickles, so a file could run code through it. The graph is
JSON and the tensors are raw bytes, which is all that is read here.
"""

import dataclasses
import hashlib
import json
import math
import pathlib
import zipfile
from collections.abc import Mapping
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors
from twinfuzz_jax.models._formats.torch import _advice

MAX_UNPACKED = 2**34  # Bytes.
MAX_GRAPH = 2**28  # Bytes of JSON.
_SCHEMA = 8
_GRAPH = "models/model.json"
_WEIGHTS = "data/weights/model_weights_config.json"
_CONSTANTS = "data/constants/model_constants_config.json"
_STAMPS = ("archive_format", "archive_version", ".data/version", "byteorder")

# By the schema's number for a type: NumPy's, and its name in safetensors.
DTYPES: dict[int, tuple[Any, str]] = {
  1: (np.uint8, "U8"),
  2: (np.int8, "I8"),
  3: (np.int16, "I16"),
  4: (np.int32, "I32"),
  5: (np.int64, "I64"),
  6: (np.float16, "F16"),
  7: (np.float32, "F32"),
  8: (np.float64, "F64"),
  12: (np.bool_, "BOOL"),
  13: (jnp.bfloat16, "BF16"),
}


@dataclasses.dataclass(frozen=True)
class Entry:
  """Where a tensor lies. Tied weights have equal entries."""

  member: str
  dtype: int
  shape: tuple[int, ...]
  strides: tuple[int, ...]
  offset: int

  @property
  def itemsize(self) -> int:
    return np.dtype(DTYPES[self.dtype][0]).itemsize

  def view(self, storage: bytes | bytearray) -> np.ndarray:
    """The tensor in its member's bytes. NumPy checks the bounds."""
    dtype = DTYPES[self.dtype][0]
    if 0 in self.shape:
      return np.zeros(self.shape, dtype)
    strides = [s * self.itemsize for s in self.strides]
    return np.ndarray(self.shape, dtype, storage, self.offset * self.itemsize, strides)


@dataclasses.dataclass(frozen=True)
class Archive:
  """An exported program, without its sample inputs, which are pickled."""

  texts: Mapping[str, bytes]  # The members that hold no tensor.
  lengths: Mapping[str, int]  # Of those that do.
  entries: Mapping[str, Entry]  # By the tensor's name in the module.
  tensors: Mapping[Entry, np.ndarray]
  reading: str = ""  # For the digest: the logits, if they had to be searched for.

  @property
  def program(self) -> dict[str, Any]:
    return json.loads(self.texts[_GRAPH])

  def without(self, names: Mapping[str, Any]) -> "Archive":
    """A copy that keeps no values for these tensors."""
    gone = {self.entries[name] for name in names}
    kept = {e: np.array(t) for e, t in self.tensors.items() if e not in gone}
    return dataclasses.replace(self, tensors=kept)

  def digest(self) -> str:
    parts = [*self.texts.values(), *(t.tobytes() for t in self.tensors.values())]
    return hashlib.sha256(b"".join([*parts, self.reading.encode()])).hexdigest()

  def write(self, folder: pathlib.Path, given: Mapping[str, np.ndarray]) -> None:
    """Writes `model.pt2` and `state_dict.safetensors`, with the given tensors."""
    tensors = {**self.tensors, **{self.entries[k]: v for k, v in given.items()}}
    with zipfile.ZipFile(folder / "model.pt2", "w") as archive:

      def add(member: str, data: bytes | bytearray) -> None:
        archive.writestr(zipfile.ZipInfo(f"model/{member}"), data)

      for member, text in self.texts.items():
        add(member, text)
      add("data/sample_inputs/model.pt", b"")
      for member, length in self.lengths.items():
        storage = bytearray(length)
        for entry in (e for e in tensors if e.member == member):
          entry.view(storage)[...] = tensors[entry]
        add(member, storage)
    names = json.loads(self.texts[_WEIGHTS])["config"]
    entries = {name: self.entries[name] for name in names}
    _write_safetensors(folder / "state_dict.safetensors", entries, tensors)


def _write_safetensors(
  path: pathlib.Path, entries: Mapping[str, Entry], tensors: Mapping[Entry, np.ndarray]
) -> None:
  """Needs no extra, so that saving cannot fail at the end of a long run."""
  header, end = {}, 0
  ordered = sorted(entries.items(), key=lambda item: -item[1].itemsize)  # Aligned.
  for name, entry in ordered:
    start, end = end, end + math.prod(entry.shape) * entry.itemsize
    kind = DTYPES[entry.dtype][1]
    header[name] = {"dtype": kind, "shape": entry.shape, "data_offsets": (start, end)}
  text = json.dumps(header).encode()
  text += b" " * (-len(text) % 8)
  with path.open("wb") as file:
    file.write(len(text).to_bytes(8, "little") + text)
    for _, entry in ordered:
      file.write(np.asarray(tensors[entry], DTYPES[entry.dtype][0]).tobytes())


def read(file: pathlib.Path | IO[bytes], name: object) -> Archive:
  """Opens an archive. `name` stands for it in messages."""
  with zipfile.ZipFile(file) as archive:
    members = {m.filename.partition("/")[2]: m for m in archive.infolist()}
    # A truncated archive may end in the zip of its sample inputs.
    if min((m.header_offset for m in members.values()), default=0):
      raise ValueError("its index is missing")
    if "data.pkl" in members:
      raise _advice.not_exported(pathlib.Path(str(name)))
    if _GRAPH not in members or _WEIGHTS not in members:
      raise _errors.InputError(
        f"{name} does not hold a graph with plain weights. Before 2.9, PyTorch "
        "pickled them, and an AOTInductor package holds compiled code. Export the "
        f"model again with PyTorch 2.9 or later:{_advice.EXPORT_LINES}"
      )
    _check_size(sum(m.file_size for m in members.values()), MAX_UNPACKED, name)
    wanted = [m for m in (_GRAPH, _WEIGHTS, _CONSTANTS, *_STAMPS) if m in members]
    size = sum(members[m].file_size for m in wanted)
    _check_size(size, MAX_GRAPH, f"The graph in {name}")

    def unpack(member: str) -> bytes:
      with archive.open(members[member]) as stream:  # Never past the stated size.
        return stream.read(members[member].file_size)

    texts = {member: unpack(member) for member in wanted}
    _check_version(texts, name)
    entries = _entries(texts, name)
    # Strides let a small member stand for a huge tensor.
    size = sum(math.prod(e.shape) * e.itemsize for e in set(entries.values()))
    _check_size(size, MAX_UNPACKED, name)
    storages = {m: unpack(m) for m in dict.fromkeys(e.member for e in entries.values())}
  tensors = {entry: entry.view(storages[entry.member]) for entry in entries.values()}
  return Archive(texts, {m: len(s) for m, s in storages.items()}, entries, tensors)


def _check_size(size: int, limit: int, what: object) -> None:
  if size > limit:
    raise _errors.InputError(
      f"{what} unpacks to {size / 2**20:,.0f} MiB, over the limit of "
      f"{limit / 2**20:,.0f} MiB. Check that it is the right file."
    )


def _check_version(texts: Mapping[str, bytes], name: object) -> None:
  major = json.loads(texts[_GRAPH])["schema_version"]["major"]
  if major != _SCHEMA or texts.get("byteorder", b"little") != b"little":
    raise _errors.InputError(
      f"{name} is not in the format that this release reads, version {_SCHEMA} of "
      f"PyTorch's schema and little-endian; its version is {major}. Upgrade "
      "twinfuzz_jax, or export the model with PyTorch 2.13."
    )


def _entries(texts: Mapping[str, bytes], name: object) -> dict[str, Entry]:
  entries = {}
  for listing in (m for m in (_WEIGHTS, _CONSTANTS) if m in texts):
    for key, item in json.loads(texts[listing])["config"].items():
      meta = item["tensor_meta"]
      if item["use_pickle"] or meta["dtype"] not in DTYPES:
        kind = (
          "pickled, so it is never loaded" if item["use_pickle"] else "of a rare type"
        )
        raise _errors.InputError(
          f"In {name}, the tensor {key} is {kind}. Export a model of plain float "
          "tensors, without quantisation or tensor subclasses."
        )
      shape, strides, (offset,) = (
        tuple(int(n["as_int"]) for n in numbers)
        for numbers in (meta["sizes"], meta["strides"], [meta["storage_offset"]])
      )
      if min(*shape, *strides, offset, 0) < 0 or "/" in item["path_name"]:
        raise ValueError(f"{key} has no valid place")
      member = f"{listing.rpartition('/')[0]}/{item['path_name']}"
      entries[key] = Entry(member, meta["dtype"], shape, strides, offset)
  return entries
