"""Reads Keras files without running code from them, and writes weights back."""

import contextlib
import io
import json
import os
import pathlib
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from twinfuzz_jax import _errors, _plugins
from twinfuzz_jax.models import _mark
from twinfuzz_jax.models._formats.keras import _keras_2

# Layers whose saved form is code, or names code to load.
_CODE = {"Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer"}
_REMEDY = (
  "Write a function that builds the model in Keras 3, without TensorFlow calls, and "
  "calls its load_weights on this file; then give `model='module:function'`."
)


@contextlib.contextmanager
def jax_backend() -> Iterator[None]:
  """Keras picks its backend from the environment, when first imported."""
  before = os.environ.get("KERAS_BACKEND")
  os.environ["KERAS_BACKEND"] = "jax"
  try:
    yield
  finally:
    del os.environ["KERAS_BACKEND"]
    if before is not None:
      os.environ["KERAS_BACKEND"] = before


def library() -> Any:
  """Keras 3, on JAX."""
  with jax_backend():
    keras = _plugins.optional("keras", "A Keras model", "keras>=3.16")
  if int(keras.__version__.split(".")[0]) < 3:
    raise _errors.InputError(
      f"Keras {keras.__version__} cannot run on JAX. Run: pip install 'keras>=3.16'"
    )
  if keras.backend.backend() != "jax":
    raise _errors.InputError(
      f"Keras was already imported with its {keras.backend.backend()} backend. Save "
      "the model and open the file in a new process, or set KERAS_BACKEND=jax."
    )
  return keras


def _h5py() -> Any:
  return _plugins.optional("h5py", "A Keras model", "keras>=3.16")


def _text(attribute: str | bytes) -> str:
  return attribute.decode() if isinstance(attribute, bytes) else attribute


def objects(config: Any) -> Iterator[dict[str, Any]]:
  """Every layer, function or other object in a model's configuration."""
  if isinstance(config, dict):
    if "class_name" in config:
      yield config
    config = list(config.values())
  if isinstance(config, list | tuple):
    for item in config:
      yield from objects(item)


def needs_code(model: Any) -> bool:
  """Whether a file of this model could be opened only with its author's code."""
  keras = library()
  try:
    config = keras.saving.serialize_keras_object(model)
  except (NotImplementedError, TypeError):
    return True

  def foreign(item: dict[str, Any]) -> bool:
    if item["class_name"] == "function" and item.get("module") == "builtins":
      return not hasattr(keras.activations, item["config"])
    package = (item.get("module", "keras") or "").partition(".")[0]
    return item["class_name"] in _CODE or package != "keras"

  return any(map(foreign, objects(config)))


def _remedy(path: pathlib.Path) -> str:
  """Keras 3 goes by a file's name, and Keras 2 wrote HDF5 under any."""
  if path.suffix != ".keras" or not _h5py().is_hdf5(path):
    return _REMEDY
  return f"Rename it to {path.stem}.h5. {_REMEDY}"


def _refuse_code(config: Any, path: pathlib.Path) -> None:
  if found := _CODE.intersection(item["class_name"] for item in objects(config)):
    raise _errors.InputError(
      f"{path} holds a {min(found)} layer, which is Python code, and code is never run "
      f"from a file. {_remedy(path)}"
    )


def read(path: pathlib.Path) -> tuple[Any, bytes | None]:
  """The model in a file, and the file itself if it is HDF5."""
  keras, h5py = library(), _h5py()
  with tempfile.TemporaryDirectory() as scratch:
    with _errors.reading(path):
      # Keras 2 wrote HDF5 under any name, and Keras 3 goes by the name.
      original = path.read_bytes() if h5py.is_hdf5(path) else None
      copy = pathlib.Path(scratch, "model.h5" if original else "model.keras")
      if original:
        copy.write_bytes(original)
        with h5py.File(copy, "r+") as file:
          if "model_config" not in file.attrs:
            raise _errors.InputError(
              f"{path} holds weights but no network. {_remedy(path)}"
            )
          config = json.loads(file.attrs["model_config"])
          _refuse_code(config, path)
          if _text(file.attrs.get("keras_version", "")).startswith("2."):
            _keras_2.upgrade(list(objects(config)))
            file.attrs["model_config"] = json.dumps(config)
      else:
        with zipfile.ZipFile(path) as archive:
          if "config.json" not in archive.namelist():
            raise ValueError("no config.json")
          _refuse_code(json.loads(archive.read("config.json")), path)
        copy.symlink_to(path.resolve())
    try:
      with warnings.catch_warnings(action="ignore"):  # Advice for the file's author.
        return keras.saving.load_model(copy, compile=False, safe_mode=True), original
    except Exception as error:
      raise _unreadable(path, error) from error


def _unreadable(path: pathlib.Path, error: BaseException) -> _errors.InputError:
  while cause := error.__cause__ or error.__context__:  # Keras wraps it in pages.
    error = cause
  reason = " ".join(str(error).split()).partition(". ")[0][:300]
  return _errors.InputError(
    f"Keras cannot open {path} ({reason}). If the file is damaged, copy it again. If "
    'Keras 2 wrote it as .keras, save it there with model.save("model.h5"). If '
    f"it has custom or TensorFlow layers: {_remedy(path)}"
  )


def write_h5(
  path: pathlib.Path, original: bytes, model: Any, value: Callable[[Any], Any]
) -> None:
  """Copies the original with each variable's `value`, so Keras 2 still reads it."""

  def names(group: Any, attribute: str) -> list[str]:
    # A long list is stored in numbered parts.
    parts = [attribute, *(f"{attribute}{i}" for i in range(len(group.attrs)))]
    found = (name for part in parts for name in group.attrs.get(part, ()))
    return list(map(_text, found))

  buffer = io.BytesIO(original)
  with _h5py().File(buffer, "r+") as file:
    file.attrs.pop(_mark.KEY, None)  # It spoke of the original's weights.
    root = file["model_weights"]
    groups = [root[name] for name in names(root, "layer_names")]
    stored = [g[name] for g in groups for name in names(g, "weight_names")]
    # The order in which Keras reads them.
    variables = [
      v for x in model.layers for v in x.trainable_weights + x.non_trainable_weights
    ]
    for dataset, variable in zip(stored, variables, strict=True):
      dataset[...] = np.asarray(value(variable))
  path.write_bytes(buffer.getbuffer())
