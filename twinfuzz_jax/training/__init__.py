"""Ordinary training, and the adversarial pre-training of the resistant twin."""

from twinfuzz_jax.training._augment import augment
from twinfuzz_jax.training._cyclegan import CycleGAN
from twinfuzz_jax.training._cyclegan_training import CycleGANRecipe, train_cyclegan
from twinfuzz_jax.training._examples import adversarial_examples
from twinfuzz_jax.training._loop import Report
from twinfuzz_jax.training._optimizers import Optimizer, is_sgd, named_optimizer
from twinfuzz_jax.training._schedule import (
  Call,
  Recipe,
  Schedule,
  batch_size_of,
  has_peak_rate,
  rate_of,
)
from twinfuzz_jax.training._steps import (
  Batch,
  State,
  first_view_loss,
  initial_state,
  mesh,
  report,
  step_keys,
  update,
)
from twinfuzz_jax.training._train import (
  Batches,
  DivergedError,
  check_trainable,
  checkpoint_inputs,
  ends_epoch,
  on_default_device,
  run_schedule,
  train,
  training_states,
)

# The other names above serve this project's own layers, and may change.
__all__ = ["DivergedError", "Recipe", "adversarial_examples", "train"]
