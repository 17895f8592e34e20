"""The order in which cases are taken: at random, or as a ranking lists them."""

import csv
import pathlib

import numpy as np

from twinfuzz_jax import _errors


def is_ranking(method: str) -> bool:
  return method.lower().endswith(".csv")


def read_ranking(path: pathlib.Path, count: int) -> np.ndarray:
  """The `index` column of a ranking of `count` cases, in order of `rank`."""
  with _errors.reading(path), path.open(newline="", encoding="utf-8-sig") as file:
    rows = list(csv.DictReader(file))
  try:
    ranked = sorted((int(row["rank"]), int(row["index"])) for row in rows)
  except (KeyError, TypeError, ValueError) as error:
    raise _errors.InputError(
      f"{path} needs comma-separated columns `rank` and `index` of whole numbers, "
      f"under a header in its first line ({error!r})."
    ) from error
  order = [index for _, index in ranked]
  if len(set(order)) < len(order) or not all(0 <= i < count for i in order):
    raise _errors.InputError(
      f"{path} does not rank these {count} cases: each index must appear at most once "
      f"and lie in 0 to {count - 1}. Use the ranking of the same cases."
    )
  return np.array(order, np.int64)


def order(method: str, count: int, seed: int) -> np.ndarray:
  """Indices of cases, best first."""
  if is_ranking(method):
    return read_ranking(pathlib.Path(method), count)
  if method != "random":
    raise _errors.unknown("selection", method, ["random", "a ranking.csv"])
  return np.random.default_rng(seed).permutation(count)
