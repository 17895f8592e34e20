"""What a fuzzer prepared: models as their folders, and the rest as one archive."""

import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from twinfuzz_jax import _errors, _files, models

_ARRAYS = "arrays.npz"


def write_prepared(folder: pathlib.Path, prepared: Mapping[str, Any]) -> None:
  arrays: dict[str, Any] = {}
  with _files.atomic(folder) as partial:
    partial.mkdir()
    for name, value in prepared.items():
      if not name.isidentifier():
        raise _errors.InputError(f"`prepare` must use plain names, not {name!r}.")
      if isinstance(value, models.Classifier):
        models.save(value, partial / name)
      elif isinstance(value, Mapping):
        arrays |= {f"{name}/{key}": each for key, each in value.items()}
      else:
        arrays[name] = value
    np.savez(partial / _ARRAYS, allow_pickle=False, **arrays)


def read_prepared(folder: pathlib.Path) -> dict[str, Any]:
  prepared: dict[str, Any] = {
    p.name: models.load(p) for p in folder.iterdir() if p.is_dir()
  }
  for path, array in _files.read_arrays(folder / _ARRAYS).items():
    name, nested, key = path.partition("/")
    (prepared.setdefault(name, {}) if nested else prepared)[key or name] = array
  return prepared
