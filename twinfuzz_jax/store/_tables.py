"""CSV files in which users' names stay text."""

import contextlib
import csv
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

from twinfuzz_jax import _files


def as_text(value: str) -> str:
  """Keeps a spreadsheet from running a name as a formula."""
  return f"'{value}" if value.lstrip(" ").startswith(tuple("=+-@\t\r\n")) else value


@contextlib.contextmanager
def table_writer(path: pathlib.Path, header: Sequence[str]) -> Iterator[Any]:
  with (
    _files.atomic(path) as partial,
    partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
  ):
    table = csv.writer(file)
    table.writerow(header)
    yield table
