"""The parts of a fuzzer, the device step and the host loop."""

from twinfuzz_jax.fuzzing._ascent import ascend
from twinfuzz_jax.fuzzing._cases import Cases
from twinfuzz_jax.fuzzing._feedback import best_of_lineage
from twinfuzz_jax.fuzzing._loop import Campaign, Findings, fuzz
from twinfuzz_jax.fuzzing._observation import Observation
from twinfuzz_jax.fuzzing._options import Options
from twinfuzz_jax.fuzzing._parts import (
  Children,
  Choice,
  Feedback,
  Filter,
  Fuzzer,
  Merged,
  Mutator,
  Objective,
  Scheduler,
  Waiting,
)
from twinfuzz_jax.fuzzing._stats import Stats

__all__ = [
  "Campaign",
  "Cases",
  "Children",
  "Choice",
  "Feedback",
  "Filter",
  "Findings",
  "Fuzzer",
  "Merged",
  "Mutator",
  "Objective",
  "Observation",
  "Options",
  "Scheduler",
  "Stats",
  "Waiting",
  "ascend",
  "best_of_lineage",
  "fuzz",
]
