"""Clean, transfer and white-box accuracy, with intervals; and coverage."""

from twinfuzz_jax.evaluation._accuracy import Accuracy, predict
from twinfuzz_jax.evaluation._coverage import Criterion, coverage, neuron_ranges
from twinfuzz_jax.evaluation._scores import (
  Scores,
  Suite,
  TransferSet,
  evaluate,
  freeze,
  quick,
  standard,
)

__all__ = [
  "Accuracy",
  "Criterion",
  "Scores",
  "Suite",
  "TransferSet",
  "coverage",
  "evaluate",
  "freeze",
  "neuron_ranges",
  "predict",
  "quick",
  "standard",
]
