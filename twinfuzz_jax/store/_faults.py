"""`faults.csv`: a row for each case that the subject gets wrong."""

import contextlib
import csv
import pathlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from twinfuzz_jax import _files, fuzzing

_HEADER = (
  "case",
  "source",
  "label",
  "prediction",
  "distance",
  "ssim",
  "origin_correct",
)


def as_text(value: str) -> str:
  """Keeps a spreadsheet from running a name as a formula."""
  return f"'{value}" if value.lstrip(" ").startswith(tuple("=+-@\t\r\n")) else value


@contextlib.contextmanager
def writer(
  path: pathlib.Path, class_names: Sequence[str], files: Sequence[str] | None
) -> Iterator[Callable[[fuzzing.Cases], None]]:
  """Yields a function to call with each step's cases, in order."""
  names = np.array([as_text(name) for name in class_names], object)
  written = 0
  with (
    _files.atomic(path) as partial,
    partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
  ):
    table = csv.writer(file)
    table.writerow(_HEADER)

    def append(cases: fuzzing.Cases) -> None:
      nonlocal written
      rows = np.flatnonzero(cases.faults)
      origins = cases.origins[rows].tolist()
      columns = (
        (written + rows).tolist(),
        origins if files is None else [as_text(files[i]) for i in origins],
        names[cases.labels[rows]],
        names[cases.predictions[rows]],
        *(
          [f"{v:.6g}" for v in cases.scores[k][rows].tolist()]
          for k in ("distance", "ssim")
        ),
        cases.new_faults[rows].astype(int).tolist(),
      )
      table.writerows(zip(*columns, strict=True))
      written += len(cases)

    yield append
