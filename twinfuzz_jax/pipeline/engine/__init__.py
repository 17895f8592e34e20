"""Runs stages once each: their keys, their reuse and their checkpoints."""

from twinfuzz_jax.pipeline.engine._checkpoints import Stopped, stopping_on_signals
from twinfuzz_jax.pipeline.engine._fingerprints import hashed
from twinfuzz_jax.pipeline.engine._job import (
  CONTROL,
  GIVEN,
  HARDENED,
  MODELS,
  RESISTANT,
  RETRAINED,
  VULNERABLE,
  Job,
  Paired,
  Stage,
)
from twinfuzz_jax.pipeline.engine._keys import Key, differences, recorded_defaults
from twinfuzz_jax.pipeline.engine._processes import join_processes, own_folder
from twinfuzz_jax.pipeline.engine._running import check_can_run, run_stage, versions
