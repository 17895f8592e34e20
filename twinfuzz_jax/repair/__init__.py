"""Making a model stronger: retraining on cases, and hardening."""

from twinfuzz_jax.repair._harden import Check, Hardened, harden
from twinfuzz_jax.repair._hardeners import Hardener, corpus, fast_fgsm, pgd, trades
from twinfuzz_jax.repair._retrain import retrain

__all__ = [
  "Check",
  "Hardened",
  "Hardener",
  "corpus",
  "fast_fgsm",
  "harden",
  "pgd",
  "retrain",
  "trades",
]
