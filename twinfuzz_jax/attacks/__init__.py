"""Adversarial attacks, each a function of one image, under one driver."""

from twinfuzz_jax.attacks._deepfool import deepfool
from twinfuzz_jax.attacks._driver import Attack, Result, run
from twinfuzz_jax.attacks._gradient import bim, fgsm, mim, pgd

__all__ = ["Attack", "Result", "bim", "deepfool", "fgsm", "mim", "pgd", "run"]
