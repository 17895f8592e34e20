"""Atomic writes, versioned JSON and `.npz` archives that need no pickle."""

import contextlib
import json
import math
import os
import pathlib
import shutil
import struct
import sys
import tempfile
import weakref
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from twinfuzz_jax import _errors

_MAP_ABOVE = 2**28  # Bytes. Larger uncompressed arrays are mapped, not read.
MAX_UNPACKED = 2**34  # Bytes that one compressed array may unpack to.


def remove(path: pathlib.Path) -> None:
  if path.is_dir():
    shutil.rmtree(path)
  else:
    path.unlink(missing_ok=True)


@contextlib.contextmanager
def _naming(path: str | pathlib.Path) -> Iterator[None]:
  """The error of a failed write does not say which disk is full."""
  try:
    yield
  except OSError as error:
    if error.errno and not error.filename:
      error.filename = os.fspath(path)
    raise


@contextlib.contextmanager
def atomic(path: pathlib.Path) -> Iterator[pathlib.Path]:
  """Yields a path to write a file or folder at, which then becomes `path`."""
  path.parent.mkdir(parents=True, exist_ok=True)
  partial, old = (path.with_name(f".{s}.{path.name}") for s in ("partial", "old"))
  remove(partial)
  try:
    with _naming(path):
      yield partial
    if path.is_dir():
      remove(old)
      path.rename(old)
    partial.replace(path)
    remove(old)
  finally:
    remove(partial)


class _Scratch(np.memmap):
  descriptor: int  # Of its temporary file.


def scratch(
  shape: tuple[int, ...], dtype: Any = np.float32, *, sparse: bool = False
) -> np.ndarray:
  """Zeros; in a temporary file if they are many.

  A `sparse` array takes disk space only for the rows that are given to `reserve`,
  and no other row may be read or written.
  """
  if np.dtype(dtype).itemsize * math.prod(shape) <= _MAP_ABOVE:
    return np.zeros(shape, dtype)
  with _naming(tempfile.gettempdir()), tempfile.TemporaryFile() as file:
    array = _Scratch(file, dtype, "w+", shape=shape)
    array.descriptor = os.dup(file.fileno())
  weakref.finalize(array, os.close, array.descriptor)
  if not sparse:
    reserve(array, 0, len(array))
  return array


def reserve(array: np.ndarray, start: int, stop: int) -> None:
  """Claims the disk space for rows of a scratch array.

  A write to a mapped file on a full disk would kill the process with a bus error.
  """
  if isinstance(array, _Scratch) and stop > start and sys.platform == "linux":
    row = array.strides[0]
    with _naming(tempfile.gettempdir()):
      os.posix_fallocate(array.descriptor, start * row, (stop - start) * row)


def write_text(path: pathlib.Path, text: str) -> None:
  with atomic(path) as partial:
    partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: pathlib.Path, value: Any) -> None:
  write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


class NewerFormatError(_errors.InputError):
  """A later release wrote the file, so it is not damaged and must stay."""


def read_json(path: pathlib.Path, newest: int, remedy: str) -> dict[str, Any]:
  """Reads one of our files, unless a later release wrote it."""
  with _errors.reading(path, remedy):
    value = json.loads(path.read_bytes())
    if not isinstance(value, dict) or not isinstance(value.get("format_version"), int):
      raise ValueError("no format_version")
  if value["format_version"] > newest:
    raise NewerFormatError(
      f"{path} has format version {value['format_version']}, and this release reads "
      f"up to {newest}. Upgrade twinfuzz_jax."
    )
  return value


def check_unpacked(size: int, what: object) -> None:
  if size > MAX_UNPACKED:
    raise _errors.InputError(
      f"{what} unpacks to {size / 2**30:.0f} GiB, over the limit of "
      f"{MAX_UNPACKED // 2**30} GiB. Store it as an uncompressed .npz (numpy.savez), "
      "which is read from disk as needed."
    )


def read_arrays(
  path: str | os.PathLike[str], remedy: str = "Copy or download it again."
) -> dict[str, np.ndarray]:
  """The arrays of an `.npz` file. Large uncompressed ones are memory-mapped."""
  with _errors.reading(path, remedy), zipfile.ZipFile(path) as archive:
    members = [m for m in archive.infolist() if m.filename.endswith(".npy")]
    return {m.filename[:-4]: _read_member(path, archive, m) for m in members}


def _read_member(
  path: str | os.PathLike[str], archive: zipfile.ZipFile, member: zipfile.ZipInfo
) -> np.ndarray:
  what = f"{member.filename[:-4]} in {path}"
  with archive.open(member) as stream:
    first = np.lib.format.read_magic(stream) == (1, 0)
    npy = np.lib.format
    header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
    shape, fortran, dtype = header(stream)
    if dtype.hasobject:
      raise _errors.InputError(
        f"{what} holds pickled Python objects, which are never loaded. Save plain "
        "arrays: numbers of one shape, or numpy.array(names, dtype=str)."
      )
    start, size = stream.tell(), math.prod(shape) * dtype.itemsize
    if start + size > member.file_size:
      raise ValueError(f"{member.filename} is shorter than its header says")
    if member.compress_type != zipfile.ZIP_STORED or size <= _MAP_ABOVE:
      check_unpacked(size, what)
      stream.seek(0)
      return npy.read_array(stream)
  with open(path, "rb") as raw:
    raw.seek(member.header_offset + 26)  # The lengths of the name and extra field.
    start += member.header_offset + 30 + sum(struct.unpack("<HH", raw.read(4)))
  return np.memmap(path, dtype, "r", start, shape, "F" if fortran else "C")
