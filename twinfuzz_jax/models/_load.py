"""Opens a trained model from whatever names it, or wraps one that is in memory."""

import dataclasses
import functools
import inspect
import os
import pathlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from twinfuzz_jax import _errors, _plugins, _resize
from twinfuzz_jax.models import _classifier, _finite, _folder, _probe
from twinfuzz_jax.models._classifier import Classifier
from twinfuzz_jax.models._formats.flax import _flax
from twinfuzz_jax.models._formats.keras import _keras, _keras_files
from twinfuzz_jax.models._jaxpr import _traced
from twinfuzz_jax.models._zoo import _builtin

_KERAS = (".keras", ".h5", ".hdf5")
_TORCH = (".pt2", ".pt", ".pth", ".ckpt", ".tar", ".bin", ".jit", ".torchscript")
_REFUSED = {
  ".safetensors": "holds weights without the network. Name its folder if a hub "
  "model's config.json is there. Otherwise write a function that builds the model and "
  "loads these weights, and give --model=module:function.",
  ".onnx": "is ONNX, which is not supported. Give the model that it was exported "
  "from: a Keras file, a torch.export file (.pt2), or --model=module:function.",
}

Shape = Sequence[int] | None
PerChannel = float | Sequence[float] | None


def load(
  name: str | os.PathLike[str],
  *,
  input_shape: Shape = None,
  mean: PerChannel = None,
  std: PerChannel = None,
  resize: str | _resize.Resize | None = None,
  class_names: Sequence[str] | None = None,
  definition: str | None = None,
  channel_order: str | None = None,
) -> Classifier:
  """Opens a trained model. No code runs but a `module:function` named here.

  Args:
    name: A model folder, such as `WORKDIR/models/retrained`; a Keras file (`.keras`,
      `.h5`); a `torch.export` file (`.pt2`); `hf:NAME` or a local copy of it; or
      `module:function`, called without arguments, that returns what `wrap` takes.
    input_shape: The data's height, width and channels. Used only where the model
      leaves them open.
    mean: The model is given `(images - mean) / std`, of images in [0, 1]. One number,
      or one per channel. This and the next three replace the model's own.
    std: As `mean`; `1 / 255` for a model that takes 0 to 255.
    resize: How pictures are fitted to the model: "crop" or "stretch".
    class_names: In the order of the logits; by default "0", "1", ...
    definition: The `module:function` that a model folder was made from, if the
      folder asks for it.
    channel_order: "rgb" or "bgr": the order in which the model takes colours; by
      default its own. Images stay RGB, and are reversed for it. `mean` and `std`
      are applied after that, so list them in the model's order.
  """
  classifier = _open(os.fspath(name), _shape(input_shape), definition)
  return _with_settings(classifier, mean, std, resize, class_names, channel_order)


def wrap(
  model: Any,
  input_shape: Shape = None,
  *,
  mean: PerChannel = None,
  std: PerChannel = None,
  resize: str | _resize.Resize | None = None,
  class_names: Sequence[str] | None = None,
  channel_order: str | None = None,
) -> Classifier:
  """Makes a classifier of a model in memory, which is left unchanged.

  Args:
    model: A Flax NNX module, a pair `(Linen module, variables)`, a function of a
      `[B, H, W, C]` batch, a Keras model or a `torch.nn.Module`.
    input_shape: Height, width and channels, unless the model fixes them.
    mean: See `load`.
    std: See `load`.
    resize: See `load`.
    class_names: See `load`.
    channel_order: See `load`.
  """
  classifier = _probe.checked(_adapt(model, _shape(input_shape), None))
  return _with_settings(classifier, mean, std, resize, class_names, channel_order)


def trained_on(name: str | os.PathLike[str]) -> list[str]:
  """The sources of the data that this package has trained the named model on."""
  path = pathlib.Path(name).expanduser()
  path = path.parent if path.is_file() else path  # A file that `save` wrote back.
  if not (path / _folder.DESCRIPTION).exists():
    return []
  return _folder.describe(path).get("trained_on", [])


def _shape(shape: Shape) -> tuple[int, ...] | None:
  return None if shape is None else _builtin.shape_of(shape)


def _open(
  name: str, shape: tuple[int, ...] | None, definition: str | None
) -> Classifier:
  path = pathlib.Path(name).expanduser()
  suffix = path.suffix.lower()
  if name.startswith("hf:"):
    return _finite.checked(_folder.importer("hub").load(name.removeprefix("hf:")))
  if (path / _folder.DESCRIPTION).exists():
    define = functools.partial(_define, definition) if definition else None
    return _finite.checked(_folder.load(path, define))
  if (path / "config.json").exists() and not (path / "model.weights.h5").exists():
    return _finite.checked(_folder.importer("hub").load(str(path)))
  _refuse_python_file(name, "--model")
  if path.is_dir():
    raise _not_a_model(path)
  if not path.exists():
    if _plugins.is_reference(name):
      return _probe.checked(_define(name, shape))
    if suffix or len(path.parts) > 1:
      raise _errors.InputError(
        f"{path} does not exist. Check the path; a model on the hub is named hf:NAME."
      )
    if name in _builtin.ARCHITECTURES:
      raise _errors.InputError(
        f"{name} is an architecture, without weights. Train it first, with `twinfuzz "
        "train` or from models.create, and name the trained model."
      )
    others = ["the path of a trained model", "hf:NAME", "module:function"]
    raise _errors.unknown("model", name, [*_builtin.ARCHITECTURES, *others])
  if suffix in _KERAS:
    return _probe.checked(_keras.load(path, shape))
  if suffix in _TORCH:
    return _probe.checked(_folder.importer("torch").load(path, shape))
  otherwise = (
    "is not a kind of model that can be opened. Give a model folder, a Keras file "
    "(.keras, .h5), a torch.export file (.pt2), hf:NAME or module:function."
  )
  raise _errors.InputError(f"{path} {_REFUSED.get(suffix, otherwise)}")


def _not_a_model(folder: pathlib.Path) -> _errors.InputError:
  if (folder / "saved_model.pb").exists():
    return _errors.InputError(
      f"{folder} is a TensorFlow SavedModel, which is not supported. If Keras 2 wrote "
      f'it, run tf_keras.models.load_model({str(folder)!r}).save("model.h5") and name '
      "model.h5. If Keras 3 exported it, it no longer holds the layers: save the "
      'original with model.save("model.keras").'
    )
  if (folder / "config.json").exists():
    return _errors.InputError(
      f"{folder} is an unzipped Keras model. If you trust it, run "
      f'keras.saving.load_model({str(folder)!r}).save("model.keras") and name that.'
    )
  inside = [
    *sorted(p.parent for p in folder.glob(f"models/*/{_folder.DESCRIPTION}")),
    *sorted(p.parent for p in folder.glob(f"*/{_folder.DESCRIPTION}")),
    *sorted(p for p in folder.glob("*") if p.suffix in (*_KERAS, ".pt2")),
  ]
  return _errors.InputError(
    f"{folder} is not a model folder: it has no {_folder.DESCRIPTION}. Name one model, "
    f"such as {inside[0] if inside else 'WORKDIR/models/resistant'}."
  )


def _refuse_python_file(name: str, flag: str) -> None:
  """Code is named by its module, though users often try its path."""
  file, _, function = name.partition(":")
  path = pathlib.Path(file).expanduser()
  if path.suffix == ".py" and path.is_file():
    raise _errors.InputError(
      f"{flag} takes module:function, not the path {file}. Run in {path.parent} or "
      f"put it on PYTHONPATH, and give {flag}={path.stem}:{function or 'FUNCTION'}."
    )


def _define(reference: str, shape: tuple[int, ...] | None) -> Classifier:
  """Calls the user's `module:function`."""
  _refuse_python_file(reference, "--definition")
  if not _plugins.is_reference(reference):
    raise _errors.InputError(f"--definition takes module:function, not {reference!r}.")
  with _keras_files.jax_backend():  # In case it imports Keras.
    factory = _plugins.resolve(reference)
    try:
      inspect.signature(factory).bind()
    except TypeError as error:
      raise _errors.InputError(
        f"Cannot call {reference}: {error}. Name a function that takes no arguments "
        "and returns the model."
      ) from error
    model = factory()
  return _adapt(model, shape, reference)


def _is_instance(model: Any, module: str, name: str) -> bool:
  """Imports nothing: whoever made such a model has imported its framework."""
  return isinstance(model, getattr(sys.modules.get(module), name, ()))


def _adapt(model: Any, shape: tuple[int, ...] | None, origin: str | None) -> Classifier:
  if isinstance(model, Classifier):
    return model
  if _is_instance(model, "keras", "Model"):
    return _keras.from_model(model, shape, origin)
  if shape is None:
    raise _errors.InputError(
      "The model does not say what size of image it takes. Give "
      "--image_size=HEIGHTxWIDTHxCHANNELS, or in Python input_shape."
    )
  if _is_instance(model, "torch.nn", "Module"):
    return _folder.importer("torch").from_module(model, shape)
  return _traced.classifier(_flax.source(model, origin), shape)


def _per_channel(name: str, given: Any, channels: int) -> tuple[float, ...]:
  values = np.asarray(given, float).ravel()
  if len(values) not in (1, channels):
    raise _errors.InputError(
      f"--{name} has {len(values)} values, but the model's images have {channels} "
      "channel(s). Give one value, or one per channel."
    )
  if not np.isfinite(values).all() or (name == "std" and values.min() <= 0):
    kind = "positive" if name == "std" else "finite"
    raise _errors.InputError(f"--{name} must be {kind}, not {values.tolist()}.")
  return tuple(values.tolist())


def _with_settings(
  classifier: Classifier,
  mean: PerChannel,
  std: PerChannel,
  resize: str | _resize.Resize | None,
  class_names: Sequence[str] | None,
  channel_order: str | None,
) -> Classifier:
  changes: dict[str, Any] = {
    name: _per_channel(name, given, classifier.input_shape[-1])
    for name, given in (("mean", mean), ("std", std))
    if given is not None
  }
  if channel_order is not None:
    _classifier.check_channel_order(channel_order, classifier.input_shape)
    changes["channel_order"] = channel_order
  if isinstance(resize, str):
    resize = dataclasses.replace(classifier.resize, mode=resize)
  if resize is not None:
    changes["resize"] = resize
  if class_names is not None:
    if len(class_names) != classifier.num_classes:
      raise _errors.InputError(
        f"The model has {classifier.num_classes} classes, but {len(class_names)} class "
        "names were given. Give one name for each, in the order of its outputs."
      )
    changes["class_names"] = tuple(map(str, class_names))
  return classifier.replace(**changes)
