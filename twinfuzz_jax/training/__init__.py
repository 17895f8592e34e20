"""Ordinary training, and the adversarial pre-training of the resistant twin."""

from twinfuzz_jax.training._examples import adversarial_examples
from twinfuzz_jax.training._loop import Recipe, train

__all__ = ["Recipe", "adversarial_examples", "train"]
