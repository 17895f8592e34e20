"""Image classifiers: the architectures, imports, and the folder that stores one."""

from twinfuzz_jax.models._classifier import Classifier, Layer, Outputs
from twinfuzz_jax.models._finetune import with_new_classes
from twinfuzz_jax.models._folder import _flat as flat_weights
from twinfuzz_jax.models._folder import fingerprint, first_release_fingerprint, save
from twinfuzz_jax.models._load import load, trained_on, wrap
from twinfuzz_jax.models._neurons import find as find_layer
from twinfuzz_jax.models._neurons import incoming as incoming_weights
from twinfuzz_jax.models._neurons import layer_of as layer_of_neurons
from twinfuzz_jax.models._neurons import layers as neuron_layers
from twinfuzz_jax.models._neurons import outputs as neuron_outputs
from twinfuzz_jax.models._neurons import widths as neuron_widths
from twinfuzz_jax.models._probe import are_probabilities, draws_numbers
from twinfuzz_jax.models._zoo._blocks import Conv
from twinfuzz_jax.models._zoo._builtin import ARCHITECTURES, create
from twinfuzz_jax.models._zoo._builtin import arrays as nnx_arrays
from twinfuzz_jax.models._zoo._builtin import draw as draw_weights
from twinfuzz_jax.models._zoo._builtin import filled as nnx_filled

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
