"""The controls that show what mutation, and what its guidance, are worth."""

import functools

from twinfuzz_jax import fuzzing
from twinfuzz_jax.fuzzers import _twinfuzz


def none(*, bounded: bool = True) -> fuzzing.Fuzzer:
  """Saves the candidates as cases, unmutated and unfiltered.

  Args:
    bounded: False leaves those of DeepFool, C&W and JSMA unprojected.

  Example:
    >>> fuzzers.none().seed_attack
    ('bim',)
  """
  return fuzzing.Fuzzer(
    name="none", mutator=None, seed_attack=("bim",), bounded=bounded
  )


noise = functools.partial(_twinfuzz.twinfuzz, random_signs=True)
noise.__doc__ = """TwinFuzz with random signs for the gradient, and its step as long.

  It takes the keywords of `twinfuzz`.

  Example:
    >>> fuzzers.noise(energy=4).mutator.children
    4
  """
