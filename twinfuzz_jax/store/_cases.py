"""`cases.npz`: written piece by piece, and read with checks."""

import dataclasses
import hashlib
import math
import os
import pathlib
import shutil
import zipfile
from collections.abc import Iterator, Mapping

import numpy as np

from twinfuzz_jax import _errors, _files, data, fuzzing
from twinfuzz_jax.store import _workdir

_BLOCK = 4096


class Shards:
  """Cases that wait on disk, a file for each column, until they are joined.

  Args:
    folder: Where they wait.
    like: Columns of the right types and shapes.
    count: How many rows of an interrupted run to keep.
  """

  def __init__(
    self, folder: pathlib.Path, like: Mapping[str, np.ndarray], count: int
  ) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    self._like, self._count = like, count
    # Text comes last. Release 0.1 wrote none, so its rows get empty text.
    texts = {name for name in like if like[name].dtype.kind == "U"}
    order = sorted(like, key=lambda name: (name in texts, name))
    self._paths = {name: folder / f"{i}.bin" for i, name in enumerate(order)}
    for name, path in self._paths.items():
      size = count * like[name].itemsize * math.prod(like[name].shape[1:])
      is_new = name in texts and not path.exists()
      path.touch()
      if path.stat().st_size < size and not is_new:
        raise _errors.InputError(
          f"{path} has lost cases since it was saved. Delete {folder.parent}, and the "
          "same command fuzzes from the start."
        )
      os.truncate(path, size)

  def append(self, columns: Mapping[str, np.ndarray]) -> None:
    for name, path in self._paths.items():
      with path.open("ab") as file:
        file.write(np.ascontiguousarray(columns[name]).data)
    self._count += len(columns["images"])

  def join(self, path: pathlib.Path, threat: str) -> None:
    """Writes the file of cases, which were all found under this threat."""
    columns, paths = dict(self._like), dict(self._paths)
    if "severity" not in columns:  # Within a ball, that is the distance.
      columns["severity"], paths["severity"] = columns["distance"], paths["distance"]
    with _files.atomic(path) as partial, zipfile.ZipFile(partial, "w") as archive:
      for name, like in columns.items():
        shape = (self._count, *like.shape[1:])
        header = {"descr": like.dtype.str, "fortran_order": False, "shape": shape}
        # A bare ZipInfo has a fixed date, so equal cases give equal files.
        with (
          archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member,
          paths[name].open("rb") as shard,
        ):
          np.lib.format.write_array_header_1_0(member, header)
          shutil.copyfileobj(shard, member, 2**20)
      if "threat" not in columns:
        with archive.open(
          zipfile.ZipInfo("threat.npy"), "w", force_zip64=True
        ) as member:
          np.save(member, np.broadcast_to(threat, self._count))


def blocks_of_cases(path: pathlib.Path) -> Iterator[fuzzing.Cases]:
  """One of our own files of cases, piece by piece; one empty piece if it has none."""
  arrays = _files.read_arrays(path)
  for start in range(0, max(len(arrays["labels"]), 1), _BLOCK):
    yield fuzzing.cases_from_arrays(
      {k: a[start : start + _BLOCK] for k, a in arrays.items()}
    )


@dataclasses.dataclass(frozen=True)
class StoredCases:
  """A file of cases, ours or a user's: only its images are certain to be there."""

  path: pathlib.Path
  split: data.Split
  origins: np.ndarray | None
  origin_hashes: np.ndarray | None

  def fingerprint(self) -> str:
    origins = b"" if self.origins is None else self.origins.tobytes()
    return hashlib.sha256(self.split.fingerprint().encode() + origins).hexdigest()[:16]

  def rows_in(self, split: data.Split) -> np.ndarray:
    """For each case, the position of its origin in `split`; -1 if it is not there."""
    rows = np.full(len(self.split), -1)
    if self.origins is None:
      return rows
    position = np.full(len(split.stored.pixels), -1)
    position[split.indices] = np.arange(len(split))
    inside = (self.origins >= 0) & (self.origins < len(position))
    rows[inside] = position[self.origins[inside]]
    if self.origin_hashes is not None:
      # The same index in another split is another image.
      hashes, used = np.zeros(len(split), np.uint64), np.unique(rows[rows >= 0])
      hashes[used] = _hashes(split[used])
      found = np.flatnonzero(rows >= 0)
      rows[found[hashes[rows[found]] != self.origin_hashes[found]]] = -1
    return rows

  def made_from(self, split: data.Split) -> np.ndarray:
    """Which cases have their origin in `split`, even if its images have moved."""
    if self.origin_hashes is None:
      return self.rows_in(split) >= 0
    return np.isin(self.origin_hashes, _hashes(split))


def _hashes(split: data.Split) -> np.ndarray:
  blocks = np.array_split(np.arange(len(split)), len(split) // 256 + 1)
  return np.concatenate([fuzzing.image_hashes(split.take(block)) for block in blocks])


def read_cases(path: pathlib.Path, *needed: str) -> StoredCases:
  """Opens a file of cases, or a work directory's; it must hold the `needed` arrays."""
  if path.is_dir():
    files = [path / name for name in (_workdir.CASES, _workdir.BREAKING_CASES)]
    path = next(filter(pathlib.Path.exists, files), files[0])
  arrays = _files.read_arrays(path)
  for name in ("images", *needed):
    if name not in arrays:
      raise _errors.InputError(
        f"{path} has no array `{name}`; it holds {', '.join(arrays) or 'nothing'}. Use "
        "a cases.npz from `twinfuzz fuzz`, or add that array."
      )
  split = data.from_arrays(arrays["images"], arrays.get("labels"), where=str(path))
  for name in arrays.keys() & {"origins", "origin_hashes"}:
    if arrays[name].shape != (len(split),) or arrays[name].dtype.kind not in "iu":
      raise _errors.InputError(
        f"`{name}` in {path} is {arrays[name].dtype} of shape {arrays[name].shape}. It "
        f"must hold one integer for each of the {len(split)} images."
      )
  return StoredCases(path, split, arrays.get("origins"), arrays.get("origin_hashes"))
