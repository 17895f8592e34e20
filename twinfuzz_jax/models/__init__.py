"""Image classifiers: the architectures, imports, and the folder that stores one."""

from twinfuzz_jax.models._classifier import Classifier, Layer, Outputs
from twinfuzz_jax.models._finetune import with_new_classes
from twinfuzz_jax.models._folder import save
from twinfuzz_jax.models._load import load, wrap
from twinfuzz_jax.models._zoo._builtin import ARCHITECTURES, create

__all__ = [
  "ARCHITECTURES",
  "Classifier",
  "Layer",
  "Outputs",
  "create",
  "load",
  "save",
  "with_new_classes",
  "wrap",
]
