"""The published methods and their controls, each a factory of a `fuzzing.Fuzzer`."""

from twinfuzz_jax.fuzzers._adapt import adapt
from twinfuzz_jax.fuzzers._cagfuzz import cagfuzz
from twinfuzz_jax.fuzzers._controls import noise, none
from twinfuzz_jax.fuzzers._deephunter import deephunter
from twinfuzz_jax.fuzzers._deepxplore import deepxplore
from twinfuzz_jax.fuzzers._dlfuzz import dlfuzz
from twinfuzz_jax.fuzzers._hunt import hunt
from twinfuzz_jax.fuzzers._names import named
from twinfuzz_jax.fuzzers._robot import robot
from twinfuzz_jax.fuzzers._twinfuzz import twinfuzz

# The other names above serve this project's own layers, and may change.
__all__ = [
  "adapt",
  "cagfuzz",
  "deephunter",
  "deepxplore",
  "dlfuzz",
  "hunt",
  "noise",
  "none",
  "robot",
  "twinfuzz",
]
