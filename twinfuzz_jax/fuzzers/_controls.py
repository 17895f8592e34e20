"""The controls that show what mutation, and what its guidance, are worth."""

import functools

from twinfuzz_jax import fuzzing
from twinfuzz_jax.fuzzers import _twinfuzz


def none() -> fuzzing.Fuzzer:
  """Saves the candidates as cases, unmutated and unfiltered."""
  return fuzzing.Fuzzer(mutator=None, seed_attack=("bim",))


noise = functools.partial(_twinfuzz.twinfuzz, random_signs=True)
noise.__doc__ = "TwinFuzz with random signs for the gradient, and its step as long."
