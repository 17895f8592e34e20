"""Restates the configuration in a Keras 2 file as Keras 3 can read it."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from twinfuzz_jax import _errors
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.models._formats.keras import _keras_2_graph, _keras_2_layers
from twinfuzz_jax.models._formats.keras._keras_2_graph import Config

# Keras 3 reads these, but computes something else under their names.
CHANGED_NAMES = ("hard_sigmoid", "RandomCrop")
# These say how Keras would draw and train the weights, in forms that changed often.
_OF_TRAINING = re.compile(r".*_(initializer|constraint)|(?!activity).*_regularizer")
# Settings that Keras 2 wrote without needing, and that Keras 3 rejects.
_UNUSED = {
  "DepthwiseConv2D": ("groups",),
  "SeparableConv2D": ("groups",),
  "Conv2DTranspose": ("groups",),
  "SpatialDropout2D": ("trainable", "noise_shape"),
  "MultiHeadAttention": ("query_shape", "key_shape", "value_shape"),
  "RandomCrop": ("seed",),
}
_RENAMED_SETTINGS = {
  "LeakyReLU": ("alpha", "negative_slope"),
  "ThresholdedReLU": ("theta", "threshold"),
}
_RENAMED_LAYERS = {
  "ThresholdedReLU": "ReLU",
  "BatchNormalizationV1": "BatchNormalization",
  "SyncBatchNormalization": "BatchNormalization",
}
# Releases whose bilinear upsampling is TensorFlow 1's.
_SAMPLES_CORNERS = re.compile(r"2\.[23]\.\d+")
# The stamp of TensorFlow 1.13 to 2.1, among which that sampling changed.
_SAMPLES_EITHER = "2.2.4-tf"


def objects(config: Any) -> Iterator[Config]:
  """Every layer, function or other object in a model's configuration."""
  if isinstance(config, dict):
    if "class_name" in config:
      yield config
    config = list(config.values())
  if isinstance(config, list | tuple):
    for item in config:
      yield from objects(item)


def pads_unevenly(model: Config) -> bool:
  """Whether a layer may pad one side more. Keras 2's backends chose other sides."""

  def is_uneven(config: Config) -> bool:
    window = config.get("kernel_size") or config["pool_size"]
    return max(config["strides"]) > 1 or any(side % 2 == 0 for side in window)

  settings = (item.get("config") for item in objects(model))
  return any(
    isinstance(config, dict) and config.get("padding") == "same" and is_uneven(config)
    for config in settings
  )


def upgrade(model: Config, version: str, image_shape: Sequence[int] | None) -> None:
  """Changes a model in place. The shape serves one that was saved without any."""
  _upgrade(model, version)
  if model["class_name"] == "Sequential" and not _states_input(model):
    if image_shape is None:
      raise _errors.InputError(
        "The Keras model was saved without the size of its images. Give "
        "`input_shape=(HEIGHT, WIDTH, CHANNELS)`."
      )
    _begin_with_input(model, [None, *image_shape])


def _upgrade(layer: Config, version: str) -> None:
  """A layer or a model, with all that it holds."""
  layer.pop("module", None)  # With it, Keras 3 takes the layer for its own.
  if isinstance(layer["config"], list):  # A Sequential model, until Keras 2.2.2.
    name = {"name": layer["name"]} if "name" in layer else {}
    layer["config"] = {**name, "layers": layer["config"]}
  config = layer["config"]
  for named in (layer, config):
    if isinstance(named.get("name"), str):
      named["name"] = _keras_2_graph.plain_name(named["name"])
  if layer["class_name"] not in ("Sequential", *_keras_2_graph.GRAPHS):
    _upgrade_settings(layer, version)
    return
  layers = config["layers"]
  if layer["class_name"] == "Sequential" and layers[0]["class_name"] != "InputLayer":
    first = layers[0]["config"]
    if isinstance(first, dict) and first.get("batch_input_shape"):
      _begin_with_input(layer, first["batch_input_shape"])
  for part in layers:
    _upgrade(part, version)
  # Keras 3 would freeze them all, and then expect their weights in another order.
  if any(part["config"].get("trainable") for part in layers):
    config.pop("trainable", None)
  if layer["class_name"] != "Sequential":
    _keras_2_graph.upgrade(config)


def _begin_with_input(sequential: Config, shape: Sequence[int | None]) -> None:
  first = {"class_name": "InputLayer", "config": {"batch_input_shape": shape}}
  sequential["config"]["layers"].insert(0, first)


def _states_input(layer: Config) -> bool:
  if layer["class_name"] != "Sequential":
    return layer["class_name"] in ("InputLayer", *_keras_2_graph.GRAPHS)
  config = layer["config"]
  return bool(config.get("build_input_shape")) or _states_input(config["layers"][0])


def _upgrade_settings(layer: Config, version: str) -> None:
  kind, config = layer["class_name"], layer["config"]
  for key in [*filter(_OF_TRAINING.fullmatch, config), *_UNUSED.get(kind, ())]:
    config.pop(key, None)
  for key, value in config.items():
    if isinstance(value, dict) and value.get("type") == "ndarray":
      config[key] = value["value"]
  if kind != "InputLayer":
    config.pop("batch_input_shape", None)
  if config.get("time_major") is False:
    del config["time_major"]
  if isinstance(config.get("dtype"), dict):  # Mixed precision; the weights are float32.
    config["dtype"] = "float32"
  old, new = _RENAMED_SETTINGS.get(kind, ("", ""))
  if old in config:
    config[new] = config.pop(old)
  layer["class_name"] = _RENAMED_LAYERS.get(kind, kind)
  _keep_meaning(layer, version)
  for key in ("activation", "layer", "backward_layer"):  # They may hold a layer.
    if isinstance(part := config.get(key), dict) and isinstance(part["config"], dict):
      _upgrade(part, version)
      part["module"] = "keras.layers"


def _keep_meaning(layer: Config, version: str) -> None:
  """Where Keras 3 would read a layer without complaint, and compute something else."""
  kind, config = layer["class_name"], layer["config"]
  for key in ("activation", "recurrent_activation"):
    if config.get(key) == "hard_sigmoid":
      config[key] = _keras_2_layers.HARD_SIGMOID
  axis = config.get("axis", -1)
  if axis is None or (isinstance(axis, list) and len(axis) != 1):
    layer["module"] = "keras.layers"  # Its reader of old layers drops such an axis.
  if kind == "Flatten":  # The default would be that of the user's keras.json.
    config.setdefault("data_format", "channels_last")
  elif kind == "RandomCrop":  # Outside training, Keras 2 resized.
    layer["class_name"], config["crop_to_aspect_ratio"] = "Resizing", True
  elif kind == "UpSampling2D" and config.get("interpolation") == "bilinear":
    if _SAMPLES_CORNERS.fullmatch(version):
      layer["class_name"] = _keras_2_layers.UPSAMPLING
    elif version == _SAMPLES_EITHER:
      _progress.log.warning(
        f"The Keras layer {config['name']} upsamples here as in TensorFlow 1.15 and "
        "later. Earlier releases sampled at other points, and the file does not say "
        "which wrote it. Check the clean accuracy."
      )
