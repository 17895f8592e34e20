"""Image classifiers: the architectures, imports, and the folder that stores one."""

from twinfuzz_jax.models._classifier import Classifier, Layer, Outputs
from twinfuzz_jax.models._finetune import with_new_classes
from twinfuzz_jax.models._folder import (
  fingerprint,
  first_release_fingerprint,
  flat_weights,
  save,
)
from twinfuzz_jax.models._load import load, trained_on, wrap
from twinfuzz_jax.models._neurons import (
  find_layer,
  incoming_weights,
  layer_of_neurons,
  neuron_layers,
  neuron_outputs,
  neuron_widths,
)
from twinfuzz_jax.models._probe import are_probabilities, draws_numbers
from twinfuzz_jax.models._zoo._blocks import Conv
from twinfuzz_jax.models._zoo._builtin import (
  ARCHITECTURES,
  create,
  draw_weights,
  nnx_arrays,
  nnx_filled,
)

# The other names above serve this project's own layers, and may change.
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
