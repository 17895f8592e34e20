"""Data sets: readers, checks, and splits that stay compact in memory."""

from twinfuzz_jax._resize import Resize
from twinfuzz_jax.data._arrays import from_arrays
from twinfuzz_jax.data._dataset import Dataset, Split
from twinfuzz_jax.data._load import load

__all__ = ["Dataset", "Resize", "Split", "from_arrays", "load"]
