"""Adversarial attacks, each a function of one image, under one driver."""

from twinfuzz_jax.attacks._adaptive import ranked_pgd, ranked_square
from twinfuzz_jax.attacks._apgd import DLR_CLASSES, apgd_ce, apgd_t
from twinfuzz_jax.attacks._attack import Attack, check_threat
from twinfuzz_jax.attacks._carlini_wagner import cw
from twinfuzz_jax.attacks._deepfool import deepfool
from twinfuzz_jax.attacks._driver import (
  Result,
  check_inputs,
  check_like,
  run,
  run_with_warnings,
)
from twinfuzz_jax.attacks._gradient import bim, fgsm, mim, pgd
from twinfuzz_jax.attacks._jsma import jsma
from twinfuzz_jax.attacks._names import named
from twinfuzz_jax.attacks._nearest import nearest
from twinfuzz_jax.attacks._search import search
from twinfuzz_jax.attacks._square import square

# The other names above serve this project's own layers, and may change.
__all__ = [
  "Attack",
  "Result",
  "apgd_ce",
  "apgd_t",
  "bim",
  "cw",
  "deepfool",
  "fgsm",
  "jsma",
  "mim",
  "nearest",
  "pgd",
  "run",
  "search",
  "square",
]
