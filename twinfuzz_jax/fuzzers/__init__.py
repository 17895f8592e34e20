"""The published methods and their controls, each a factory of a `fuzzing.Fuzzer`."""

from twinfuzz_jax.fuzzers._controls import noise, none
from twinfuzz_jax.fuzzers._twinfuzz import twinfuzz

__all__ = ["noise", "none", "twinfuzz"]
