"""The stages that commands are made of. Each `add_` function plans some in a job."""

from twinfuzz_jax.pipeline.stages._fuzzing import GALLERY, add_fuzzing
from twinfuzz_jax.pipeline.stages._hardening import add_hardening, checked_images
from twinfuzz_jax.pipeline.stages._ranking import TOP, add_ranking
from twinfuzz_jax.pipeline.stages._retraining import add_retraining
from twinfuzz_jax.pipeline.stages._rounds import add_rounds, floors, wants_rounds
from twinfuzz_jax.pipeline.stages._scan import SUITE as SCAN
from twinfuzz_jax.pipeline.stages._scan import add_scan
from twinfuzz_jax.pipeline.stages._scored_images import scan_order
from twinfuzz_jax.pipeline.stages._scores import Scored
from twinfuzz_jax.pipeline.stages._scoring import TERMS, add_scoring
from twinfuzz_jax.pipeline.stages._summary import (
  pictures_file,
  positions,
  sources,
  unpack,
)
from twinfuzz_jax.pipeline.stages._training import EXAMPLES, add_twins
