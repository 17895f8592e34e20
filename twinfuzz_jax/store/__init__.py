"""What a work directory holds. `read` opens its results, cases and models."""

from twinfuzz_jax.store._cases import Shards, StoredCases, blocks_of_cases, read_cases
from twinfuzz_jax.store._checkpoint import read_checkpoint, write_checkpoint
from twinfuzz_jax.store._faults import faults_writer
from twinfuzz_jax.store._prepared import read_prepared, write_prepared
from twinfuzz_jax.store._ranking import is_ranking, read_ranking, write_ranking
from twinfuzz_jax.store._results import (
  Bits,
  CasesScore,
  ComparedScore,
  Comparison,
  Coverage,
  Curve,
  Difference,
  Exported,
  Fuzzing,
  Gain,
  HardeningCheck,
  HardeningGains,
  JudgedFloor,
  ModelScores,
  Preprocessing,
  Ranking,
  Results,
  RoundScores,
  SavedModel,
  ScoreStage,
  ThreatScores,
  TransferSet,
  Versions,
)
from twinfuzz_jax.store._run import Run, read
from twinfuzz_jax.store._tables import as_text, table_writer
from twinfuzz_jax.store._workdir import (
  BREAKING_CASES,
  BREAKING_PICTURES,
  BREAKING_POINTS,
  CASES,
  FAULTS,
  FLAGS,
  FORMAT_VERSION,
  MANIFEST,
  PICTURES,
  RANKING,
  REPORT,
  RESULTS,
  UNFINISHED,
  Evaluation,
  Record,
  SplitRule,
  Workdir,
  cases_file,
)

# The other names above serve this project's own layers, and may change.
__all__ = ["Results", "Run", "read"]
