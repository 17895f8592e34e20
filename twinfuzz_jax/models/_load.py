"""Opens a trained model from whatever names it, or wraps one that is in memory."""

import dataclasses
import functools
import inspect
import os
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from twinfuzz_jax import _errors, _plugins, _resize
from twinfuzz_jax.models import _classifier, _finite, _folder, _formats, _mark, _probe
from twinfuzz_jax.models._classifier import Classifier
from twinfuzz_jax.models._formats.keras import _keras_files
from twinfuzz_jax.models._zoo import _builtin

_REFUSED = {
  ".safetensors": "holds weights without the network. Name its folder if a hub "
  "model's config.json is there. Otherwise write a function that builds the model and "
  "loads these weights, and give `model='module:function'`.",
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
  crop_fraction: float | None = None,
) -> Classifier:
  """Opens a trained model. No code runs but a `module:function` named here.

  Args:
    name: A model folder, such as `WORKDIR/models/retrained`; a Keras file (`.keras`,
      `.h5`); a `torch.export` file (`.pt2`); an ONNX file (`.onnx`); `hf:NAME` or a
      local copy of it; or `module:function`, called without arguments, that returns
      what `wrap` takes.
    input_shape: The data's height, width and channels. Used only where the model
      leaves them open.
    mean: The model is given `(images - mean) / std`, of images in [0, 1]. One number,
      or one per channel. This and the next three replace the model's own.
    std: As `mean`; `1 / 255` for a model that takes 0 to 255.
    resize: How pictures are fitted to the model: "crop" or "stretch". Without a
      `crop_fraction`, "stretch" keeps the whole picture.
    class_names: In the order of the logits; by default "0", "1", ...
    definition: The `module:function` that a model folder was made from, if the
      folder asks for it.
    channel_order: "rgb" or "bgr": the order in which the model takes colours; by
      default its own. Images stay RGB, and are reversed for it. `mean` and `std`
      are applied after that, so list them in the model's order.
    crop_fraction: Pictures are scaled to the model's size over this share, and their
      centre is kept: 0.875 for 256 pixels, cut to 224. By default the model's own.
  """
  classifier = _open(os.fspath(name), _shape(input_shape), definition, resize == "crop")
  resize = _chosen_resize(classifier.resize, resize, crop_fraction)
  return _with_settings(classifier, mean, std, resize, class_names, channel_order)


def wrap(
  model: object,
  input_shape: Shape = None,
  *,
  mean: PerChannel = None,
  std: PerChannel = None,
  resize: str | _resize.Resize | None = None,
  class_names: Sequence[str] | None = None,
  channel_order: str | None = None,
  crop_fraction: float | None = None,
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
    crop_fraction: See `load`.

  Example:
    >>> def brightness(images):  # [B, H, W, C] to the logits of "dark" and "light".
    ...   return images.mean((1, 2)) * jnp.array([-1.0, 1.0])
    >>> models.wrap(brightness, (8, 8, 1), class_names=["dark", "light"]).num_classes
    2
  """
  classifier = _probe.checked(_adapt(model, _shape(input_shape), None))
  resize = _chosen_resize(classifier.resize, resize, crop_fraction)
  return _with_settings(classifier, mean, std, resize, class_names, channel_order)


def trained_on(name: str | os.PathLike[str]) -> list[str]:
  """The sources of the data that this package has trained the named model on.

  They are what `save` was given. A file that it wrote back is known by its mark,
  wherever it lies; one without a mark, only inside its model folder.
  """
  path = pathlib.Path(name).expanduser()
  if _folder.is_ours(path):
    return _folder.trained_on(path)
  file = _weights_file(os.fspath(name))
  if file is None or not file.is_file():
    return []
  if sources := _mark.read(file):
    return sources
  file = file.resolve()  # A link leads into the folder.
  return _folder.trained_on(file.parent) if _folder.describes(file) else []


def _weights_file(name: str) -> pathlib.Path | None:
  path = pathlib.Path(name).expanduser()
  for _, files in _stored_formats():
    if files.prefix and name.startswith(files.prefix):
      return files.weights(name.removeprefix(files.prefix))
    if path.is_dir() and files.is_folder(path):
      return files.weights(name)
  return path


def _shape(shape: Shape) -> tuple[int, ...] | None:
  return None if shape is None else _builtin.shape_of(shape)


def _open(
  name: str, shape: tuple[int, ...] | None, definition: str | None, to_crop: bool
) -> Classifier:
  path = pathlib.Path(name).expanduser()
  for row, files in _stored_formats():
    if files.prefix and name.startswith(files.prefix):
      return _checked(row, files.load(name.removeprefix(files.prefix), shape))
  if (path / _folder.DESCRIPTION).exists():
    define = functools.partial(_define, definition) if definition else None
    return _finite.checked(_folder.load(path, define, to_crop=to_crop))
  _refuse_python_file(name, "model")
  if not path.exists():
    if _plugins.is_reference(name):
      return _probe.checked(_define(name, shape))
    raise _not_found(name, path)
  for row, files in _stored_formats():
    suffixes = files.suffixes + files.other_suffixes
    if files.is_folder(path) if path.is_dir() else path.suffix.lower() in suffixes:
      return _checked(row, files.load(str(path), shape))
  raise _not_a_model_folder(path) if path.is_dir() else _not_a_model_file(path)


def _stored_formats() -> list[tuple[_formats.Format, _formats.Files]]:
  return [(row, row.files) for row in _formats.FORMATS if row.files]


def _checked(row: _formats.Format, classifier: Classifier) -> Classifier:
  """A built-in architecture needs no trial run, which would have to compile it."""
  return _finite.checked(classifier) if row.builtin else _probe.checked(classifier)


def _not_found(name: str, path: pathlib.Path) -> _errors.InputError:
  if path.suffix or len(path.parts) > 1:
    return _errors.InputError(
      f"{path} does not exist. Check the path; a model on the hub is named hf:NAME."
    )
  if name in _builtin.ARCHITECTURES:
    return _errors.InputError(
      f"{name} is an architecture, without weights. Train it first, with `twinfuzz "
      "train` or from models.create, and name the trained model."
    )
  others = ["the path of a trained model", "hf:NAME", "module:function"]
  return _errors.unknown("model", name, [*_builtin.ARCHITECTURES, *others])


def _not_a_model_file(path: pathlib.Path) -> _errors.InputError:
  if reason := _REFUSED.get(path.suffix.lower()):
    return _errors.InputError(f"{path} {reason}")
  kinds = ", ".join(files.description for _, files in _stored_formats())
  return _errors.InputError(
    f"{path} is not a kind of model that can be opened. Give a model folder, {kinds} "
    "or module:function."
  )


def _not_a_model_folder(folder: pathlib.Path) -> _errors.InputError:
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
  suffixes = [suffix for _, files in _stored_formats() for suffix in files.suffixes]
  inside = [
    *sorted(p.parent for p in folder.glob(f"models/*/{_folder.DESCRIPTION}")),
    *sorted(p.parent for p in folder.glob(f"*/{_folder.DESCRIPTION}")),
    *sorted(p for p in folder.glob("*") if p.suffix in suffixes),
  ]
  return _errors.InputError(
    f"{folder} is not a model folder: it has no {_folder.DESCRIPTION}. Name one model, "
    f"such as {inside[0] if inside else 'WORKDIR/models/resistant'}."
  )


def _refuse_python_file(name: str, keyword: str) -> None:
  """Code is named by its module, though users often try its path."""
  file, _, function = name.partition(":")
  path = pathlib.Path(file).expanduser()
  if path.suffix == ".py" and path.is_file():
    raise _errors.InputError(
      f"`{keyword}=` takes module:function, not the path {file}. Run in {path.parent} "
      "or put it on PYTHONPATH, and give "
      f"`{keyword}='{path.stem}:{function or 'FUNCTION'}'`."
    )


def _define(reference: str, shape: tuple[int, ...] | None) -> Classifier:
  """Calls the user's `module:function`."""
  _refuse_python_file(reference, "definition")
  if not _plugins.is_reference(reference):
    raise _errors.InputError(f"`definition=` takes module:function, not {reference!r}.")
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


def _adapt(
  model: object, shape: tuple[int, ...] | None, definition: str | None
) -> Classifier:
  if isinstance(model, Classifier):
    return model
  adapters = (row.objects for row in _formats.FORMATS if row.objects)
  adapter = next(adapter for adapter in adapters if adapter.is_model(model))
  if shape is None and adapter.needs_shape:
    raise _errors.InputError(
      "The model does not say what size of image it takes. Give "
      "`input_shape=(HEIGHT, WIDTH, CHANNELS)`."
    )
  return adapter.wrap(model, shape, definition)


def _per_channel(
  name: str, given: float | Sequence[float], channels: int
) -> tuple[float, ...]:
  values = np.asarray(given, float).ravel()
  if len(values) not in (1, channels):
    raise _errors.InputError(
      f"`{name}=` has {len(values)} values, but the model's images have {channels} "
      "channel(s). Give one value, or one per channel."
    )
  if not np.isfinite(values).all() or (name == "std" and values.min() <= 0):
    kind = "positive" if name == "std" else "finite"
    raise _errors.InputError(f"`{name}=` must be {kind}, not {values.tolist()}.")
  return tuple(values.tolist())


def _chosen_resize(
  own: _resize.Resize, given: str | _resize.Resize | None, fraction: float | None
) -> _resize.Resize:
  if isinstance(given, str):
    kept = 1.0 if given == "stretch" else own.crop_fraction
    given = dataclasses.replace(own, mode=given, crop_fraction=kept)
  resize = given or own
  if fraction is None:
    return resize
  return dataclasses.replace(resize, crop_fraction=fraction)


def _with_settings(
  classifier: Classifier,
  mean: PerChannel,
  std: PerChannel,
  resize: _resize.Resize,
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
  if class_names is not None:
    if len(class_names) != classifier.num_classes:
      raise _errors.InputError(
        f"The model has {classifier.num_classes} classes, but {len(class_names)} class "
        "names were given. Give one name for each, in the order of its outputs."
      )
    changes["class_names"] = tuple(map(str, class_names))
  return classifier.replace(resize=resize, **changes)
