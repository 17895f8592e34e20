"""The one interface to every model, built in or imported."""

import dataclasses
import math
import pathlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors, _resize
from twinfuzz_jax._runtime import _devices

Arrays = dict[str, jax.Array]

CHANNEL_ORDERS = ("rgb", "bgr")
_STATIC = {"static": True}


def check_channel_order(order: str, input_shape: tuple[int, ...]) -> None:
  if order not in CHANNEL_ORDERS:
    raise _errors.unknown("channel order", order, CHANNEL_ORDERS)
  if order != "rgb" and input_shape[-1] != 3:
    raise _errors.InputError(
      f"`channel_order={order!r}` needs a model of three colour channels, but this "
      f"one takes {input_shape[-1]}. Leave it out."
    )


class Layer(NamedTuple):
  """One row of a model's table of layers.

  Attributes:
    kind: conv, dense, pool, norm, activation, merge or other
    shape: Of one image's activations; units are the last axis.
    weights: Keys of `params`: the kernel, then the bias.
    unit_axis: The kernel's axis that runs over the layer's units.
  """

  name: str
  kind: str
  shape: tuple[int, ...]
  weights: tuple[str, ...] = ()
  unit_axis: int = -1


class Outputs(NamedTuple):
  """What one pass returns. Under `jit`, whatever goes unused costs nothing.

  Attributes:
    logits: [B, K]
    state: Updated in training mode.
    activations: By layer name, each [B, *layer.shape].
  """

  logits: jax.Array
  state: Arrays
  activations: Arrays


class Network(Protocol):
  """A model's structure, without its weights.

  It must be hashable, and equal for equal structures, since compiled code is
  cached by it.
  """

  @property
  def format(self) -> str:
    """Where the model came from, such as "builtin"."""

  @property
  def layers(self) -> tuple[Layer, ...]:
    """In order of execution; the last gives the logits."""

  def apply(
    self, params: Arrays, state: Arrays, images: jax.Array, key: jax.Array | None
  ) -> Outputs:
    """Runs normalised `[B, H, W, C]` images; in training mode if given a key."""

  def save(
    self, folder: pathlib.Path, params: Arrays, state: Arrays
  ) -> Mapping[str, Any]:
    """Writes any files of its own; returns the JSON that rebuilds the network."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Classifier:
  """A model as a pytree: its weights are leaves, so new weights never recompile.

  Calling it is inference, from `[B, H, W, C]` or `[H, W, C]` floats in [0, 1] to
  logits. Images are always RGB. It puts their channels in the model's order, and
  then applies `(images - mean) / std`, itself.

  Attributes:
    params: What training changes by gradient.
    state: The rest, such as BatchNorm's running statistics.
    input_shape: (H, W, C)
    mean: One, or one per channel in the model's order.
    resize: For picture files.
    channel_order: The order in which the network takes colours: "rgb" or "bgr".
  """

  params: Arrays
  state: Arrays
  network: Network = dataclasses.field(metadata=_STATIC)
  input_shape: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
  class_names: tuple[str, ...] = dataclasses.field(metadata=_STATIC)
  mean: tuple[float, ...] = dataclasses.field(metadata=_STATIC, default=(0.0,))
  std: tuple[float, ...] = dataclasses.field(metadata=_STATIC, default=(1.0,))
  resize: _resize.Resize = dataclasses.field(metadata=_STATIC, default=_resize.Resize())
  channel_order: str = dataclasses.field(metadata=_STATIC, default="rgb")

  def __call__(self, images: jax.typing.ArrayLike) -> jax.Array:
    images = jnp.asarray(images)
    if images.ndim == 3:
      return _logits(self, images[None])[0]
    return _logits(self, images)

  def apply(self, images: jax.Array, *, key: jax.Array | None = None) -> Outputs:
    """One pass over a batch. A key selects training mode and drives dropout."""
    self.check_shape(images.shape[1:])
    if not jnp.issubdtype(images.dtype, jnp.floating):
      raise _errors.InputError(
        f"The model takes floats in [0, 1], not {images.dtype}. Divide bytes by 255."
      )
    if self.channel_order != "rgb":
      check_channel_order(self.channel_order, self.input_shape)
      images = images[..., ::-1]
    if any(self.mean) or set(self.std) != {1}:
      images = (images - jnp.array(self.mean)) / jnp.array(self.std)
    return self.network.apply(self.params, self.state, images, key)

  def check_shape(self, image_shape: tuple[int, ...]) -> None:
    """Raises `InputError` unless images of this shape fit the model."""
    _errors.check_shape(self.input_shape, image_shape)

  def replace(self, **changes: Any) -> "Classifier":
    return dataclasses.replace(self, **changes)

  @property
  def num_classes(self) -> int:
    return len(self.class_names)

  @property
  def layers(self) -> tuple[Layer, ...]:
    return self.network.layers

  @property
  def source_format(self) -> str:
    return self.network.format

  @property
  def multiply_adds(self) -> int:
    """Roughly what one image costs in one pass."""
    total, before = 0, self.input_shape
    for layer in self.layers:
      if layer.weights:
        total += np.size(self.params[layer.weights[0]]) * math.prod(layer.shape[:-1])
      elif layer.kind in ("conv", "dense"):  # Frozen, so its kernel's size is a guess.
        total += (
          math.prod(layer.shape) * before[-1] * (9 if layer.kind == "conv" else 1)
        )
      before = layer.shape or before
    weights = sum(np.size(w) for w in self.params.values())
    return total or max(weights, 1) * max(math.prod(self.input_shape[:2]) // 256, 1)

  @property
  def chunk_size(self) -> int:
    """How many images one device takes at once by default."""
    floats = math.prod(self.input_shape) + sum(math.prod(x.shape) for x in self.layers)
    return _devices.policy().chunk_size(floats)

  def __repr__(self) -> str:
    return f"Classifier({self.network!r})"


@jax.jit
def _logits(classifier: Classifier, images: jax.Array) -> jax.Array:
  return classifier.apply(images).logits
