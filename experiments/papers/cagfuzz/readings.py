"""The two readings of CAGFuzz's CycleGAN, by their labels in errors.toml."""

import pathlib
from typing import Any

from experiments import keep
from twinfuzz_jax import store
from twinfuzz_jax.report import Run

READINGS = {"cagfuzz": "halves", "cagfuzz_3to8": "3 to 8"}


def cells_of(label: str, *sweeps: str) -> list[Run]:
  cells = (run for sweep in sweeps for run in keep.cells(sweep))
  return [run for run in cells if run.config["label"] == label]


def prepared_by(cell: Run) -> dict[str, Any]:
  """The CycleGAN and the network of features that this cell trained."""
  return store.read_prepared(pathlib.Path(cell.source, "stages/prepared"))
