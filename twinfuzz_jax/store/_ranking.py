"""`ranking.csv`: a row for each input, the first to look at first."""

import csv
import pathlib
from collections.abc import Mapping, Sequence

import numpy as np

from twinfuzz_jax import _errors, selection
from twinfuzz_jax.store import _tables


def is_ranking(name: str) -> bool:
  return name.lower().endswith(".csv")


def write_ranking(
  path: pathlib.Path, ranking: selection.Ranking, texts: Mapping[str, Sequence[str]]
) -> None:
  """`texts` are further columns, in the order of the inputs."""
  with _tables.table_writer(path, ("rank", "index", "score", *texts)) as table:
    for rank, row in enumerate(ranking.order.tolist(), start=1):
      names = (_tables.as_text(column[row]) for column in texts.values())
      table.writerow((rank, row, f"{ranking.scores[row]:.9g}", *names))


def read_ranking(path: str, count: int) -> np.ndarray:
  """The `index` column of a ranking of `count` cases, in order of `rank`."""
  # Only numbers are read, so the names may be in any spreadsheet's encoding.
  with (
    _errors.reading(path),
    open(path, newline="", encoding="utf-8-sig", errors="replace") as file,
  ):
    header, *rows = list(csv.reader(file)) or [[]]
  names = [name.strip().lower() for name in header]
  if not {"rank", "index"} <= set(names):
    raise _errors.InputError(
      f"{path} needs the columns `rank` and `index`, but its first line is "
      f"{','.join(header)[:60]!r}. Save it as UTF-8 CSV, separated by commas."
    )
  ranked = []
  for line, row in enumerate(rows, start=2):
    if any(row):
      cells = dict(zip(names, row, strict=False))
      pair = [cells.get(name, "").strip() for name in ("rank", "index")]
      if not all(text.isdecimal() for text in pair):
        raise _errors.InputError(
          f"Line {line} of {path} has the rank {pair[0]!r} and the index {pair[1]!r}. "
          "Both must be whole numbers, without decimals or thousands separators."
        )
      ranked.append(tuple(map(int, pair)))
  order = [index for _, index in sorted(ranked)]
  if len({rank for rank, _ in ranked}) < len(ranked):
    raise _errors.InputError(f"{path} gives two rows one rank. Number them apart.")
  if len(set(order)) < len(order) or max(order, default=0) >= max(count, 1):
    raise _errors.InputError(
      f"{path} does not rank these {count} cases: each index must appear at most once "
      f"and lie in 0 to {count - 1}. Use the ranking of the same cases."
    )
  return np.array(order, np.int64)
