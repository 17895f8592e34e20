"""Ordinary training, and the adversarial pre-training of the resistant twin."""

from twinfuzz_jax.training._examples import adversarial_examples
from twinfuzz_jax.training._loop import DivergedError, train
from twinfuzz_jax.training._schedule import Recipe

__all__ = ["DivergedError", "Recipe", "adversarial_examples", "train"]
