"""Clean, transfer and white-box accuracy, with intervals."""

from twinfuzz_jax.evaluation._accuracy import Accuracy, predict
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
  "Scores",
  "Suite",
  "TransferSet",
  "evaluate",
  "freeze",
  "predict",
  "quick",
  "standard",
]
