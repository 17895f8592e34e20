"""A model's neurons: one for each channel of each layer, and of the softmax."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors
from twinfuzz_jax.models._classifier import Classifier, Layer


def neuron_layers(classifier: Classifier) -> tuple[Layer, ...]:
  """The layers whose channels count as neurons."""
  found = tuple(layer for layer in classifier.layers if layer.shape)
  if len(found) < 2:
    raise _errors.InputError(
      "This method reads layer activations, and the model has only its logits. Use a "
      "model made of convolutions or dense layers, or a method that needs none: the "
      "fuzzers twinfuzz and robot; the rankings deepgini, lbt and random."
    )
  return (*found, Layer("(softmax)", "activation", (classifier.num_classes,)))


def neuron_widths(classifier: Classifier) -> tuple[int, ...]:
  return tuple(layer.shape[-1] for layer in neuron_layers(classifier))


def layer_of_neurons(classifier: Classifier) -> np.ndarray:
  """`[N]`: each neuron's position in `neuron_layers`."""
  widths = neuron_widths(classifier)
  return np.repeat(np.arange(len(widths)), widths)


def neuron_outputs(
  classifier: Classifier, activations: Mapping[str, jax.Array]
) -> list[jax.Array]:
  """The output of each of `neuron_layers`, from the activations of one pass."""
  found = [activations[layer.name] for layer in neuron_layers(classifier)[:-1]]
  return [*found, jax.nn.softmax(found[-1])]


def incoming_weights(classifier: Classifier) -> jax.Array:
  """`[N]`: each neuron's mean incoming weight; zero where it has none."""
  means = []
  for layer in neuron_layers(classifier):
    mean, width = jnp.zeros(layer.shape[-1]), layer.shape[-1]
    if layer.weights and layer.kind in ("conv", "dense"):
      kernel = jnp.moveaxis(classifier.params[layer.weights[0]], layer.unit_axis, 0)
      mean = kernel.reshape(width, -1).mean(1) if len(kernel) == width else mean
    means.append(mean)
  return jnp.concatenate(means)


def find_layer(classifier: Classifier, name: str | None) -> Layer:
  """The layer of this name; by default the last before the logits."""
  known = {layer.name: layer for layer in neuron_layers(classifier)[:-1]}
  if name is not None and name not in known:
    raise _errors.unknown("layer", name, known)
  return list(known.values())[-2] if name is None else known[name]
