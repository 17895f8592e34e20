"""Which inputs to look at first, and which to train on.

A method is a function from a `Pool` to a `Ranking`, with keyword-only settings.
"""

from twinfuzz_jax.selection._black_box import BlackBox
from twinfuzz_jax.selection._greedy import coverage
from twinfuzz_jax.selection._lbt import lbt
from twinfuzz_jax.selection._metrics import Assessment, Metrics, assess
from twinfuzz_jax.selection._names import check_method, named
from twinfuzz_jax.selection._pool import Pool, Ranking
from twinfuzz_jax.selection._scores import be_st, deepgini, fol, km_st, loss, random
from twinfuzz_jax.selection._surprise import dsa, lsa

# The other names above serve this project's own layers, and may change.
__all__ = [
  "Assessment",
  "BlackBox",
  "Metrics",
  "Pool",
  "Ranking",
  "assess",
  "be_st",
  "coverage",
  "deepgini",
  "dsa",
  "fol",
  "km_st",
  "lbt",
  "loss",
  "lsa",
  "random",
]
