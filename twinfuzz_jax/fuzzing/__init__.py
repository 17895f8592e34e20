"""The parts of a fuzzer, the device step and the host loop."""

from twinfuzz_jax.fuzzing._ascent import ascend, direction
from twinfuzz_jax.fuzzing._cases import Cases, cases_from_arrays, image_hashes
from twinfuzz_jax.fuzzing._contract import check_contract
from twinfuzz_jax.fuzzing._engine._candidate_cache import CandidateCache
from twinfuzz_jax.fuzzing._engine._loop import Campaign
from twinfuzz_jax.fuzzing._feedback import (
  along_lineage,
  best_of_lineage,
  coverage_gains,
  new_coverage,
)
from twinfuzz_jax.fuzzing._fuzz import Findings, fuzz
from twinfuzz_jax.fuzzing._mutation import mutate_once
from twinfuzz_jax.fuzzing._observation import Observation
from twinfuzz_jax.fuzzing._options import Options, with_defaults
from twinfuzz_jax.fuzzing._parts import (
  Children,
  Feedback,
  Filter,
  Fuzzer,
  Merged,
  Mutator,
  Objective,
  filters_of,
)
from twinfuzz_jax.fuzzing._schedulers import (
  Admission,
  Choice,
  Roster,
  Scheduler,
  Waiting,
  weighted_pool,
)
from twinfuzz_jax.fuzzing._stats import Stats
from twinfuzz_jax.fuzzing._threat_check import check_threat

# The other names above serve this project's own layers, and may change.
__all__ = [
  "Admission",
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
  "Roster",
  "Scheduler",
  "Stats",
  "Waiting",
  "along_lineage",
  "ascend",
  "best_of_lineage",
  "check_contract",
  "direction",
  "fuzz",
  "new_coverage",
  "weighted_pool",
]
