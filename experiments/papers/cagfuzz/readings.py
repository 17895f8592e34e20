"""The two readings of CAGFuzz's CycleGAN, by their labels in errors.toml."""

from experiments import keep
from twinfuzz_jax.report import Run

READINGS = {"cagfuzz": "halves", "cagfuzz_3to8": "3 to 8"}


def cells_of(label: str, *sweeps: str) -> list[Run]:
  cells = (run for sweep in sweeps for run in keep.cells(sweep))
  return [run for run in cells if run.config["label"] == label]
