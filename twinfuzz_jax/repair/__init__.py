"""Making a model stronger: retraining on cases, and hardening."""

from twinfuzz_jax.repair._checks import Check, default_check_size, vanished_classes
from twinfuzz_jax.repair._defaults import default_epochs, with_defaults
from twinfuzz_jax.repair._harden import Hardened, harden
from twinfuzz_jax.repair._hardeners import (
  Hardener,
  augment,
  check_threat,
  corpus,
  default_hardener,
  fast_fgsm,
  named_hardener,
  pgd,
  trades,
  with_ramp,
)
from twinfuzz_jax.repair._pace import epochs_within, passes_a_visit, passes_of_checks
from twinfuzz_jax.repair._retrain import retrain
from twinfuzz_jax.repair._rounds import (
  Rounds,
  meets,
  rounds,
  seed_of_round,
  selected_count,
  validate,
)

# The other names above serve this project's own layers, and may change.
__all__ = [
  "Check",
  "Hardened",
  "Hardener",
  "Rounds",
  "augment",
  "corpus",
  "fast_fgsm",
  "harden",
  "pgd",
  "retrain",
  "rounds",
  "trades",
]
