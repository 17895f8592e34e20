"""Retraining a model on what fuzzing found."""

from twinfuzz_jax.repair._retrain import retrain

__all__ = ["retrain"]
