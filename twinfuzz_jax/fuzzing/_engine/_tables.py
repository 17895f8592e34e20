"""Host tables: pytrees of arrays that share a leading axis of rows."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import jax
import numpy as np

from twinfuzz_jax import _files
from twinfuzz_jax.fuzzing._observation import PyTree

T = TypeVar("T")
Rows = np.ndarray | slice


def rows_like(example: PyTree, count: int, *, sparse: bool = False) -> PyTree:
  """A table of `count` zeroed rows. A `sparse` one's rows must first be reserved."""
  return jax.tree.map(
    lambda a: _files.scratch((count, *a.shape), a.dtype, sparse=sparse), example
  )


def reserve(table: PyTree, start: int, stop: int) -> None:
  for column in jax.tree.leaves(table):
    _files.reserve(column, start, stop)


def assign(table: T, rows: Rows, values: T) -> None:
  for to, new in zip(jax.tree.leaves(table), jax.tree.leaves(values), strict=True):
    to[rows] = new


def select(table: T, rows: Rows) -> T:
  return jax.tree.map(lambda a: a[rows], table)


def as_saved(table: PyTree) -> dict[str, PyTree]:
  """A named tuple's fields. Checkpoints hold any threat's parameters as "images"."""
  fields = table._asdict()
  fields["images"] = fields.pop("parameters")
  return fields


def from_saved(kind: type[T], saved: Mapping[str, PyTree]) -> T:
  fields = {**saved, "parameters": saved["images"]}
  return kind(*(fields[name] for name in kind._fields))  # type: ignore[attr-defined]


class Scores:
  """A table of named columns, whose types are not known until values arrive."""

  def __init__(self, names: Iterable[str], capacity: int) -> None:
    self._capacity = capacity
    self._columns = {name: np.zeros(0) for name in names}

  def assign(self, rows: Rows, values: Mapping[str, np.ndarray]) -> None:
    for name, column in self._columns.items():
      new = values[name]
      if not len(column):
        column = np.zeros((self._capacity, *new.shape[1:]), new.dtype)
        self._columns[name] = column
      column[rows] = new

  def select(self, rows: Rows) -> dict[str, np.ndarray]:
    return {name: a[rows] if len(a) else a for name, a in self._columns.items()}

  def restore(self, saved: Mapping[str, np.ndarray]) -> None:
    """Fills the first rows. A checkpoint of an earlier release has none."""
    if count := min(map(len, saved.values())):
      self.assign(slice(count), saved)
