"""The cache of compiled programs, kept under a size limit."""

import contextlib
import os
import pathlib
import warnings

import jax

MAX_BYTES = 2**30


def prune(folder: pathlib.Path, limit: int = MAX_BYTES) -> None:
  """Deletes the programs that were used longest ago, until the rest fit the limit.

  JAX's own limit would read the whole folder, under a lock, for each new program.
  """
  with contextlib.suppress(OSError), os.scandir(folder) as entries:
    files = [(entry.stat(), entry.path) for entry in entries]
    files.sort(key=lambda file: max(file[0].st_atime, file[0].st_mtime), reverse=True)
    for status, path in files:
      if (limit := limit - status.st_size) < 0:
        os.unlink(path)


def keep_in(folder: pathlib.Path) -> None:
  """Turns the cache on, unless the user has set one up."""
  # A cache that is full or read-only costs only time.
  warnings.filterwarnings("ignore", "Error .* persistent compilation cache")
  if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
    prune(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
