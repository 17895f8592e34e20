"""Grids of runs, and the comparison of their results."""

from twinfuzz_jax.pipeline.sweeps._compare import compare, read_runs
from twinfuzz_jax.pipeline.sweeps._sweep import sweep
