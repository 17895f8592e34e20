"""Clean, transfer and white-box accuracy, with intervals; and coverage."""

from twinfuzz_jax.evaluation._accuracy import Accuracy, paired_difference, predict
from twinfuzz_jax.evaluation._coverage import (
  Criterion,
  coverage,
  coverage_blocks,
  neuron_ranges,
)
from twinfuzz_jax.evaluation._curves import accuracy_by_level, breaking_eps
from twinfuzz_jax.evaluation._scores import (
  Scores,
  Suite,
  TransferSet,
  adaptive,
  default_attack_size,
  default_suite,
  evaluate,
  freeze,
  quick,
  standard,
  transferred,
)

# The other names above serve this project's own layers, and may change.
__all__ = [
  "Accuracy",
  "Criterion",
  "Scores",
  "Suite",
  "TransferSet",
  "adaptive",
  "breaking_eps",
  "coverage",
  "evaluate",
  "freeze",
  "neuron_ranges",
  "predict",
  "quick",
  "standard",
]
