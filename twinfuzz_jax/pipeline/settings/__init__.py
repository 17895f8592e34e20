"""The flags: their declarations, their values, and which of them a command inherits.

Nothing here imports JAX, so that `--help` is quick.
"""

from twinfuzz_jax.pipeline.settings._flag import Flag, Given, InKey
from twinfuzz_jax.pipeline.settings._flagfile import expand_flagfiles, flagfile_text
from twinfuzz_jax.pipeline.settings._settings import (
  COMMANDS,
  FLAGS,
  GATES,
  OPERANDS,
  SCAN_SECONDS,
  SCORING,
  STAGED,
  Settings,
  as_arguments,
  where,
)
from twinfuzz_jax.pipeline.settings._values import name_and_limit, name_and_number, show
from twinfuzz_jax.pipeline.settings._wording import as_flags
