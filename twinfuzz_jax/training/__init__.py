"""Ordinary training, and the adversarial pre-training of the resistant twin."""

from twinfuzz_jax.training._augment import apply as augment
from twinfuzz_jax.training._cyclegan import CycleGAN
from twinfuzz_jax.training._cyclegan_training import Recipe as CycleGANRecipe
from twinfuzz_jax.training._cyclegan_training import train as train_cyclegan
from twinfuzz_jax.training._examples import adversarial_examples
from twinfuzz_jax.training._loop import (
  DivergedError,
  check_trainable,
  ends_epoch,
  follow,
  gather,
  inputs_of,
  on_device,
  train,
)
from twinfuzz_jax.training._schedule import (
  Call,
  Recipe,
  Schedule,
  batch_size_of,
  rate_of,
)
from twinfuzz_jax.training._steps import (
  Batch,
  State,
  cross_entropy,
  keys_of,
  mesh,
  start,
  update,
)

# The other names above serve this project's own layers, and may change.
__all__ = ["DivergedError", "Recipe", "adversarial_examples", "train"]
