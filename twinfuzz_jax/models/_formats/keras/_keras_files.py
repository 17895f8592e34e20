"""Reads Keras files without running code from them, and writes weights back."""

import contextlib
import io
import json
import os
import pathlib
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from twinfuzz_jax import _errors, _plugins
from twinfuzz_jax.models import _mark
from twinfuzz_jax.models._formats.keras import _hdf5, _keras_2, _keras_2_layers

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

  return any(map(foreign, _keras_2.objects(config)))


def _remedy(path: pathlib.Path) -> str:
  """Keras 3 goes by a file's name, and Keras 2 wrote HDF5 under any."""
  if path.suffix != ".keras" or not _h5py().is_hdf5(path):
    return _REMEDY
  return f"Rename it to {path.stem}.h5. {_REMEDY}"


def _refuse_code(config: Any, path: pathlib.Path) -> None:
  if found := _CODE.intersection(x["class_name"] for x in _keras_2.objects(config)):
    raise _errors.InputError(
      f"{path} holds a {min(found)} layer, which is Python code, and code is never run "
      f"from a file. {_remedy(path)}"
    )


@contextlib.contextmanager
def _decoding(path: pathlib.Path) -> Iterator[None]:
  """Reports a configuration of the wrong form as a damaged file."""
  with _errors.reading(path):
    try:
      yield
    except (AttributeError, LookupError, RecursionError, TypeError) as error:
      raise ValueError(repr(error)) from error


def read(path: pathlib.Path, hint: Sequence[int] | None) -> tuple[Any, bytes | None]:
  """The model in a file, and the file itself if it is HDF5.

  `hint` is the shape of an image, for a model that was saved without one.
  """
  library()
  with _errors.reading(path):
    # Keras 2 wrote HDF5 under any name, and Keras 3 goes by the name.
    original = path.read_bytes() if _h5py().is_hdf5(path) else None
  with tempfile.TemporaryDirectory() as scratch:
    copy = pathlib.Path(scratch, "model.h5" if original else "model.keras")
    if not original:
      copy.symlink_to(path.resolve())
      return _read_zip(path, copy), None
    copy.write_bytes(original)
    return _read_hdf5(path, copy, hint), original


def _load_model(copy: pathlib.Path, custom_objects: Any = None) -> Any:
  with warnings.catch_warnings(action="ignore"):  # Advice for the file's author.
    return library().saving.load_model(
      copy, custom_objects, compile=False, safe_mode=True
    )


def _refuse_unmatched(
  config: Any, version: str, backend: str, path: pathlib.Path
) -> None:
  """Files whose network Keras 3 would compute in another way, or fail on obscurely."""
  if version.startswith(("0.", "1.")):
    raise _errors.InputError(
      f"{path} is from Keras {version}, whose layers Keras 3 does not know. Load it in "
      'Keras 2.2, run model.save("model.h5"), and name that file.'
    )
  is_foreign = version.startswith("2.") and backend != "tensorflow"
  if is_foreign and _keras_2.pads_unevenly(config):
    raise _errors.InputError(
      f'{path} was trained on Keras\'s {backend} backend, whose padding="same" differs '
      "from Keras 3's for a stride or an even window. Write a function that builds "
      "the model with explicit ZeroPadding2D layers and loads these weights; then give "
      "`model='module:function'`."
    )


def _read_hdf5(
  path: pathlib.Path, copy: pathlib.Path, hint: Sequence[int] | None
) -> Any:
  with _decoding(path), _h5py().File(copy, "r+") as file:
    if "model_config" not in file.attrs:
      raise _errors.InputError(f"{path} holds weights but no network. {_remedy(path)}")
    config = json.loads(file.attrs["model_config"])
    _refuse_code(config, path)
    version = _hdf5.text(file.attrs.get("keras_version", ""))
    backend = _hdf5.text(file.attrs.get("backend", "tensorflow"))
    _refuse_unmatched(config, version, backend, path)
    if version.startswith("2."):
      _keras_2.upgrade(config, version, hint)
      file.attrs["model_config"] = json.dumps(config)
  try:
    model = _load_model(copy, _keras_2_layers.custom_objects(library()))
    with _h5py().File(copy, "r") as file:
      _hdf5.read_weights(file, model)
  except Exception as error:
    raise _unreadable(path, error) from error
  return model


def _read_zip(path: pathlib.Path, copy: pathlib.Path) -> Any:
  with _decoding(path), zipfile.ZipFile(path) as archive:
    if "config.json" not in archive.namelist():
      raise ValueError("no config.json")
    config = archive.read("config.json").decode()
    _refuse_code(json.loads(config), path)
    version = json.loads(archive.read("metadata.json"))["keras_version"]
    of_keras_2 = version.startswith("2.")
  too_old = _errors.InputError(
    f"{path} is a .keras file of Keras {version}, which Keras 3 cannot read. "
    'Load it in Keras 2 or tf_keras, run model.save("model.h5"), and name that file.'
  )
  if of_keras_2 and any(f'"{name}"' in config for name in _keras_2.CHANGED_NAMES):
    raise too_old
  try:
    return _load_model(copy)
  except Exception as error:
    raise (too_old if of_keras_2 else _unreadable(path, error)) from error


def _unreadable(path: pathlib.Path, error: BaseException) -> _errors.InputError:
  while cause := error.__cause__ or error.__context__:  # Keras wraps it in pages.
    error = cause
  reason = " ".join(str(error).split()).partition(". ")[0][:300]
  return _errors.InputError(
    f"Keras cannot open {path} ({reason}). If the file is damaged, copy it again. If "
    f"it has custom or TensorFlow layers: {_remedy(path)}"
  )


def write_h5(
  path: pathlib.Path, original: bytes, model: Any, value: Callable[[Any], Any]
) -> None:
  """Copies the original with each variable's `value`, so Keras 2 still reads it."""
  buffer = io.BytesIO(original)
  with _h5py().File(buffer, "r+") as file:
    file.attrs.pop(_mark.KEY, None)  # It spoke of the original's weights.
    _hdf5.write_weights(file, model, value)
  path.write_bytes(buffer.getbuffer())
