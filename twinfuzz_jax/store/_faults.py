"""`faults.csv`: a row for each case that the subject gets wrong."""

import contextlib
import pathlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from twinfuzz_jax import fuzzing
from twinfuzz_jax.store import _tables

_HEADER = (
  "case",
  "source",
  "label",
  "prediction",
  "distance",
  "ssim",
  "origin_correct",
  "threat",
  "severity",
)


def _numbers(values: np.ndarray) -> list[str]:
  return [f"{value:.6g}" for value in values.tolist()]


@contextlib.contextmanager
def faults_writer(
  path: pathlib.Path, class_names: Sequence[str], files: Sequence[str] | None
) -> Iterator[Callable[[fuzzing.Cases], None]]:
  """Yields a function to call with each step's cases, in order."""
  names = np.array([_tables.as_text(name) for name in class_names], object)
  written = 0
  with _tables.table_writer(path, _HEADER) as table:

    def append(cases: fuzzing.Cases) -> None:
      nonlocal written
      rows = np.flatnonzero(cases.faults)
      origins = cases.origins[rows].tolist()
      columns = (
        (written + rows).tolist(),
        origins if files is None else [_tables.as_text(files[i]) for i in origins],
        names[cases.labels[rows]],
        names[cases.predictions[rows]],
        _numbers(cases.scores["distance"][rows]),
        _numbers(cases.scores["ssim"][rows]),
        cases.new_faults[rows].astype(int).tolist(),
        [_tables.as_text(str(name)) for name in cases.scores["threat"][rows].tolist()],
        _numbers(cases.scores["severity"][rows]),
      )
      table.writerows(zip(*columns, strict=True))
      written += len(cases)

    yield append
