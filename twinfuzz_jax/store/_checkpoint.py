"""A loop's saved states: numbered folders, each an Orbax checkpoint and its index."""

import errno
import os
import pathlib
import resource
import shutil
import time
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from twinfuzz_jax import _files, _machine
from twinfuzz_jax._runtime import _progress

FORMAT_VERSION = 1
_INDEX, _ARRAYS = "index.json", "arrays"
_SPARE_BYTES = 2**20


def _orbax() -> Any:
  import orbax.checkpoint as ocp  # Half a second, which a short run never spends.

  # The state is on the host, so the first process saves it without the others.
  alone = ocp.options.MultiprocessingOptions(active_processes={0})
  handler = ocp.PyTreeCheckpointHandler(
    use_compression=False, multiprocessing_options=alone
  )
  return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _numbered(folder: pathlib.Path) -> list[pathlib.Path]:
  return sorted(folder.glob("[0-9]*"), key=lambda path: int(path.name))


def _bytes(array: np.ndarray) -> np.ndarray:
  return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _check_room(folder: pathlib.Path, size: int) -> None:
  """Orbax would bury the failure under its threads' tracebacks."""
  if shutil.disk_usage(folder).free < size + _SPARE_BYTES:
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
  if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < size:
    raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))


def write_checkpoint(folder: pathlib.Path, arrays: Mapping[str, np.ndarray]) -> float:
  """Adds a state, whole or not at all, beside the last; returns the seconds it took."""
  orbax, began = _orbax(), time.monotonic()
  earlier, raw = _numbered(folder), [_bytes(a) for a in arrays.values()]
  index = [
    {"name": name, "dtype": a.dtype.name, "shape": a.shape, "crc32": zlib.crc32(b.data)}
    for (name, a), b in zip(arrays.items(), raw, strict=True)
  ]
  with _files.atomic(folder / str(int(earlier[-1].name) + 1 if earlier else 0)) as new:
    _files.write_json(new / _INDEX, {"format_version": FORMAT_VERSION, "arrays": index})
    _check_room(new, sum(b.size for b in raw))
    orbax.save(new / _ARRAYS, {str(i): b for i, b in enumerate(raw) if b.size})
  for old in earlier[:-1]:
    _files.remove(old)
  return time.monotonic() - began


def _read(path: pathlib.Path) -> dict[str, np.ndarray]:
  index = _files.read_json(path / _INDEX, FORMAT_VERSION, "")["arrays"]
  stored, arrays = _orbax().restore(path / _ARRAYS), {}
  for i, entry in enumerate(index):
    raw = np.asarray(stored.get(str(i), ()), np.uint8)
    if zlib.crc32(raw.data) != entry["crc32"]:
      raise ValueError(f"{entry['name']} has changed")
    arrays[entry["name"]] = raw.view(entry["dtype"]).reshape(entry["shape"])
  return arrays


def read_checkpoint(folder: pathlib.Path) -> dict[str, np.ndarray] | None:
  """The latest state that is intact."""
  for path in reversed(_numbered(folder)):
    try:
      return _read(path)
    except Exception as error:  # Orbax has no one type for a damaged file.
      if isinstance(error, _files.NewerFormatError) or _machine.explain(error):
        raise
      _progress.log.warning(
        "The checkpoint %s is damaged. The work since the one before it is redone.",
        path,
      )
      _files.remove(path)
  return None
