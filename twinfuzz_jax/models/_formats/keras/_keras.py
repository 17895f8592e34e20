"""Keras models as sources, through Keras 3 on its JAX backend."""

import contextlib
import functools
import math
import pathlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors, _plugins
from twinfuzz_jax.models import _classifier
from twinfuzz_jax.models._classifier import Arrays, Layer
from twinfuzz_jax.models._formats.keras import _describe_keras, _keras_files
from twinfuzz_jax.models._jaxpr import _traced

Shape = tuple[int, ...]

# By class name; the first match counts. None marks layers that only move values.
_KINDS = {
  r"Flatten|Reshape|Permute|Identity|Dropout|Padding|Cropping|^Random|^Input": None,
  r"Conv[123]D": "conv",
  r"Dense$": "dense",
  r"Pooling": "pool",
  r".Normalization$": "norm",
  r"^Activation$|ELU$|ReLU$|^Softmax$": "activation",
  r"^(Add|Subtract|Multiply|Average|Maximum|Minimum|Concatenate)$": "merge",
  r"": "other",
}


def _kind(layer: Any) -> str | None:
  name = type(layer).__name__
  return next(kind for pattern, kind in _KINDS.items() if re.search(pattern, name))


def _size_for(own: tuple[int | None, ...]) -> str:
  """The `input_shape` to suggest. Without channels, pictures would be given three."""
  if len(own) == 1 and own[0]:  # Flattened images, perhaps square ones.
    for channels in (1, 3):
      side = math.isqrt(own[0] // channels)
      if side * side * channels == own[0]:
        return str((side, side, channels))
  return "(HEIGHT, WIDTH, CHANNELS)"


def _image_layout(
  model: Any, hint: Shape | None
) -> tuple[Shape, Callable[[jax.Array], jax.Array]]:
  """The model's (H, W, C), and what turns a batch of those into its own input."""
  inputs = getattr(model, "inputs", None)  # Subclassed models have none.
  if inputs and len(inputs) > 1:
    raise _errors.InputError(
      f"The Keras model has {len(inputs)} inputs. It must take images alone."
    )
  own = tuple(inputs[0].shape[1:]) if inputs else (None,) * 3
  shape: tuple[Any, ...]
  convert: Callable[[jax.Array], jax.Array] = jnp.asarray
  if len(own) == 3 and own[0] in (1, 3) and own[2] not in (1, 2, 3, 4):
    shape, convert = (*own[1:], own[0]), lambda x: x.transpose(0, 3, 1, 2)
  elif len(own) == 3:
    shape = own
  elif len(own) == 2:
    shape, convert = (*own, 1), lambda x: x[..., 0]
  elif len(own) == 1 and (hint is None or math.prod(hint) == own[0]):
    shape, convert = (None,) * 3, lambda x: jax.lax.collapse(x, 1)
  else:
    raise _errors.InputError(
      f"The Keras model takes inputs of shape {own}, which images of shape "
      f"{hint or '(height, width, channels)'} do not fit. Give "
      f"`input_shape={_size_for(own)}`."
    )
  if None in shape:
    if hint is None:
      raise _errors.InputError(
        f"The Keras model's input, {own}, does not fix the size of its images. Give "
        f"`input_shape={_size_for(own)}`."
      )
    shape = tuple(fixed or given for fixed, given in zip(shape, hint, strict=True))
  return shape, convert


class _Keras:
  format = "keras"
  traces_alike = False  # Keras draws its random numbers inside the trace.

  def __init__(
    self, model: Any, hint: Shape | None, h5: bytes | None, stored: Mapping[str, Any]
  ) -> None:
    self.keras = _keras_files.library()
    self.model, self.h5, self.stored = model, h5, stored
    self.shape, self.convert = _image_layout(model, hint)
    self.definition = definition = stored.get("definition")
    self.has_code = "definition" in stored
    self.origin = _plugins.fingerprint(definition) if definition else stored["file"]
    if not model.built:
      model(jnp.zeros((1, *self.shape)))
    # By position, since Keras numbers its names anew each time a model is built.
    self.keys = {
      id(v): f"{i}/{v.name.rstrip('_0123456789')}" for i, v in enumerate(model.weights)
    }
    self.trainable = {id(v) for v in model.trainable_weights}

  def description(self) -> object:
    return _describe_keras.describe(self.model, self.keras)

  def weights(self) -> tuple[Arrays, Arrays]:
    params: Arrays = {}
    state: Arrays = {}
    for v in self.model.weights:
      group = params if id(v) in self.trainable else state
      group[self.keys[id(v)]] = jnp.array(v.value)
    return params, state

  def run(
    self, params: Arrays, state: Arrays, images: jax.Array, key: jax.Array | None
  ) -> tuple[Any, Arrays, _traced.Records]:
    arrays = params | state
    values = [(v, arrays[self.keys[id(v)]]) for v in self.model.weights]
    seeds = [v for v in self.model.variables if v.name == "seed_generator_state"]
    for i, seed in enumerate(seeds):
      start = jnp.array([i, 0], seed.dtype)
      if key is not None:
        start = jax.random.bits(jax.random.fold_in(key, i), seed.shape, seed.dtype)
      values.append((seed, start))
    inputs = self.convert(images)
    if isinstance(self.model, self.keras.Function):  # It may take a list or a dict.
      inputs = self.keras.tree.pack_sequence_as(self.model.input, [inputs])
    scope = self.keras.StatelessScope(values)
    with self._recording(len(images)) as records, scope:
      output = self.model(inputs, training=key is not None)
    if key is not None:
      after = {self.keys[id(v)]: scope.get_current_value(v) for v in self.model.weights}
      state = {name: after[name] for name in state}
    return output, state, records

  @contextlib.contextmanager
  def _recording(self, batch: int) -> Iterator[_traced.Records]:
    """Notes the output of each layer that is called, at any depth."""
    records: _traced.Records = []
    names: set[str] = set()
    callers: list[str] = []

    def spy(layer: Any, call: Any, *args: Any, **keywords: Any) -> Any:
      count, name = len(records), layer.name
      if callers:  # A layer's parts are numbered anew each time it is built.
        name = f"{callers[-1]}/{re.sub(r'_[0-9]+$', '', name)}"
      callers.append(name)
      value = output = call(*args, **keywords)
      callers.pop()
      is_block = len(records) > count and records[-1][1] is output
      if isinstance(value, jax.Array) and value.ndim > 1 and len(value) == batch:
        if self._channels_first(layer, value):
          value = jnp.moveaxis(value, 1, -1)
        if name in names:
          name = f"{name}:{len(records)}"
        if not is_block:
          names.add(name)
          records.append((self._row(layer, name, value.shape[1:]), value))
      return output

    layers = [
      layer
      for layer in self.model._flatten_layers()
      if _kind(layer) and not isinstance(layer, self.keras.Model)
    ]
    with contextlib.ExitStack() as stack:
      for layer in layers:
        attributes = vars(layer)
        if "call" in attributes:
          stack.callback(attributes.update, call=layer.call)
        else:
          stack.callback(attributes.pop, "call")
        attributes["call"] = functools.partial(spy, layer, layer.call)
      yield records

  def _channels_first(self, layer: Any, value: jax.Array) -> bool:
    if value.ndim != 4:
      return False
    if hasattr(layer, "data_format"):
      return layer.data_format == "channels_first"
    formats = (getattr(x, "data_format", None) for x in self.model.layers)
    return "channels_first" in formats

  def _row(self, layer: Any, name: str, shape: Shape) -> Layer:
    def key(*attributes: str) -> list[str]:
      found = (id(getattr(layer, attribute, None)) for attribute in attributes)
      return [self.keys[i] for i in found if i in self.trainable][:1]

    kernel = key("pointwise_kernel", "kernel", "gamma")
    weights = (*kernel, *key("bias", "beta")) if kernel else ()
    by_input = re.search("^Depthwise|Transpose$", type(layer).__name__)
    return Layer(name, _kind(layer) or "other", shape, weights, -2 if by_input else -1)

  def save(self, folder: pathlib.Path, params: Arrays, state: Arrays) -> dict[str, Any]:
    arrays, path = params | state, folder / self.stored["file"]
    if self.h5:
      _keras_files.write_h5(
        path, self.h5, self.model, lambda v: arrays[self.keys[id(v)]]
      )
    else:
      with contextlib.ExitStack() as stack:
        for v in self.model.weights:
          stack.callback(v.assign, v.value)
          v.assign(arrays[self.keys[id(v)]])
        whole = "definition" not in self.stored
        (self.model.save if whole else self.model.save_weights)(path)
    return {**self.stored, "input_shape": self.shape}


def load(path: str | pathlib.Path, input_shape: Shape | None) -> _classifier.Classifier:
  """Opens a `.keras` file, or an `.h5` file of Keras 2 or 3."""
  model, h5 = _keras_files.read(pathlib.Path(path), input_shape)
  source = _Keras(model, input_shape, h5, {"file": "model.h5" if h5 else "model.keras"})
  return _traced.classifier(source, source.shape)


def from_model(
  model: Any, input_shape: Shape | None, definition: str | None
) -> _classifier.Classifier:
  """Adapts a model in memory. With custom layers, only its weights can be saved."""
  stored: dict[str, Any] = {"file": "model.keras"}
  if _keras_files.needs_code(model):
    stored = {"file": "model.weights.h5", "definition": definition}
  source = _Keras(model, input_shape, None, stored)
  return _traced.classifier(source, source.shape)


def restore(folder: pathlib.Path, source: Mapping[str, Any]) -> _classifier.Network:
  name = pathlib.PurePath(source["file"]).name
  return load(folder / name, tuple(source["input_shape"])).network
