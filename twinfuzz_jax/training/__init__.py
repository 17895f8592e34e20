"""Ordinary training, and the adversarial pre-training of the resistant twin."""

from twinfuzz_jax.training._loop import Recipe, train
from twinfuzz_jax.training._twin import resistant_twin

__all__ = ["Recipe", "resistant_twin", "train"]
