"""Clean, transfer and white-box accuracy, with intervals; and coverage."""

from twinfuzz_jax.evaluation._accuracy import (
  Accuracy,
  Change,
  Judge,
  judge_by,
  paired_difference,
  predict,
)
from twinfuzz_jax.evaluation._coverage import (
  Criterion,
  coverage,
  coverage_blocks,
  neuron_ranges,
)
from twinfuzz_jax.evaluation._gate import (
  FEWEST_IMAGES,
  Verdict,
  class_verdict,
  fall_to_rule_out,
  floor_verdict,
  images_for_floor,
  images_for_score,
  overall,
  score_verdict,
)
from twinfuzz_jax.evaluation._nearest import breaking_eps, nearest_faults
from twinfuzz_jax.evaluation._probe import EARLY_LEVELS, Probed, probe, to_bytes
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
from twinfuzz_jax.evaluation._warnings import about_one_class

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
