"""What a work directory holds. The files are public; this code is not."""

from twinfuzz_jax.store._cases import Shards, StoredCases
from twinfuzz_jax.store._cases import blocks as blocks_of_cases
from twinfuzz_jax.store._cases import read as read_cases
from twinfuzz_jax.store._checkpoint import read as read_checkpoint
from twinfuzz_jax.store._checkpoint import write as write_checkpoint
from twinfuzz_jax.store._faults import writer as faults_writer
from twinfuzz_jax.store._prepared import read as read_prepared
from twinfuzz_jax.store._prepared import write as write_prepared
from twinfuzz_jax.store._ranking import is_ranking
from twinfuzz_jax.store._ranking import read as read_ranking
from twinfuzz_jax.store._ranking import write as write_ranking
from twinfuzz_jax.store._tables import as_text
from twinfuzz_jax.store._tables import writer as table_writer
from twinfuzz_jax.store._workdir import (
  CASES,
  FAULTS,
  FLAGS,
  FORMAT_VERSION,
  MANIFEST,
  PICTURES,
  RANKING,
  REPORT,
  RESULTS,
  Record,
  Workdir,
)

# The other names above serve this project's own layers, and may change.
__all__: list[str] = []
