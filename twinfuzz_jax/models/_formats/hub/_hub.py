"""Checkpoints of the Hugging Face hub, read into our architectures and written back."""

import contextlib
import dataclasses
import json
import os
import pathlib
import types
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from twinfuzz_jax import _errors, _files, _plugins
from twinfuzz_jax.models import _classifier
from twinfuzz_jax.models._classifier import Arrays
from twinfuzz_jax.models._formats.hub import _libraries
from twinfuzz_jax.models._formats.hub._libraries import (
  CONFIG,
  PREPROCESSOR,
  Card,
  Files,
)
from twinfuzz_jax.models._zoo import _builtin

WEIGHTS = "model.safetensors"
_NAMES_IMAGENET = "google/vit-base-patch16-224"  # timm's files name no classes.
_COUNTER = "num_batches_tracked"  # Of PyTorch's BatchNorm; it affects no output.
_REQUIREMENTS = ("huggingface_hub", "safetensors")
# By rank: the order in which a PyTorch kernel's axes become ours.
_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}


def _safetensors(module: str = "safetensors") -> types.ModuleType:
  return _plugins.optional(module, "A hub model", *_REQUIREMENTS)


@dataclasses.dataclass(frozen=True)
class Hub:
  """A built-in network that remembers the files it came with."""

  builtin: _builtin.Builtin
  files: str = dataclasses.field(repr=False)  # As JSON, which can be hashed.

  format = "hub"

  @property
  def structure(self) -> str:
    return f"hub {self.builtin!r}"

  @property
  def layers(self) -> tuple[_classifier.Layer, ...]:
    return self.builtin.layers

  def apply(
    self, params: Arrays, state: Arrays, images: jax.Array, key: jax.Array | None
  ) -> _classifier.Outputs:
    return self.builtin.apply(params, state, images, key)

  def save(self, folder: pathlib.Path, params: Arrays, state: Arrays) -> dict[str, Any]:
    files = json.loads(self.files)
    for name, contents in files.items():
      _files.write_json(folder / name, contents)
    source = _libraries.identify(files)
    tensors = {}
    for key, value in (params | state).items():
      array, name = np.asarray(value), source.tensor_name(key)
      if key.endswith("/kernel"):
        array = array.transpose(np.argsort(_AXES[array.ndim]))
      tensors[name] = np.ascontiguousarray(array)
      if key.endswith("/var"):
        tensors[name.replace("running_var", _COUNTER)] = np.zeros((), np.int64)
    # `save_file` would make the file readable by its owner alone.
    encode = _safetensors("safetensors.numpy").save
    (folder / WEIGHTS).write_bytes(encode(tensors, metadata={"format": "pt"}))
    return {}


@contextlib.contextmanager
def _parsing(where: object) -> Iterator[None]:
  try:
    yield
  except _errors.InputError as error:
    raise _errors.InputError(f"{where}: {error}") from error
  except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
    raise _errors.InputError(
      f"The {CONFIG} or {PREPROCESSOR} of {where} does not describe a timm or "
      f"transformers classifier ({error!r}). Save the model again with that library."
    ) from error


def _network(files: Files, where: object) -> Hub:
  if "dtype" in files[CONFIG] or "torch_dtype" in files[CONFIG]:
    files[CONFIG].pop("torch_dtype", None)
    files[CONFIG]["dtype"] = "float32"  # Else transformers rounds what we write.
  with _parsing(where):
    builtin = _libraries.identify(files).network(files)
    builtin.shapes()
  return Hub(builtin, json.dumps(files, sort_keys=True))


def _card(network: Hub, where: object) -> Card:
  """Apart from the network, since a model folder states all this by itself."""
  files = json.loads(network.files)
  with _parsing(where):
    card = _libraries.identify(files).card(files, network.builtin)
    if not {len(card.mean), len(card.std)} <= {1, card.input_shape[2]}:
      raise ValueError("the mean and std do not match the channels")
  return card


def described(network: Hub, card: Card) -> Hub:
  """The network for other classes or inputs, with files that say so."""
  with contextlib.suppress(_errors.InputError):  # Then they say something else.
    if _card(network, "The hub model") == card:
      return network
  files = json.loads(network.files)
  _libraries.identify(files).write(files, card)
  return _network(json.loads(json.dumps(files)), "The hub model")


def synced(classifier: _classifier.Classifier) -> _classifier.Classifier:
  """Carries a hub model's changed names and preprocessing into its write-back."""
  if not isinstance(classifier.network, Hub):
    return classifier
  card = Card(*(getattr(classifier, field) for field in Card._fields))
  return classifier.replace(network=described(classifier.network, card))


def _read_object(path: pathlib.Path) -> dict[str, Any]:
  with _errors.reading(path):
    contents = json.loads(path.read_bytes())
    if not isinstance(contents, dict):
      raise ValueError("not a JSON object")
  return contents


def _read_files(folder: pathlib.Path) -> Files:
  names = [CONFIG, PREPROCESSOR] if (folder / PREPROCESSOR).exists() else [CONFIG]
  return {name: _read_object(folder / name) for name in names}


def is_checkpoint(folder: pathlib.Path) -> bool:
  """An unzipped Keras model has a config.json too."""
  return (folder / CONFIG).exists() and not (folder / "model.weights.h5").exists()


def restore(folder: pathlib.Path, source: Mapping[str, Any]) -> Hub:
  _safetensors()  # Report a missing package now, and not after training, when saving.
  return _network(_read_files(folder), folder)


def _read_weights(path: pathlib.Path, network: Hub) -> tuple[Arrays, Arrays]:
  if not path.exists():
    raise _errors.InputError(_no_weights(path.parent))
  safetensors = _safetensors()
  source = _libraries.identify(json.loads(network.files))
  params, state = network.builtin.shapes()
  names = {key: source.tensor_name(key) for key in params | state}

  def mismatch(what: str) -> _errors.InputError:
    return _errors.InputError(
      f"{path} does not fit its {CONFIG}: {what}. Use the two files of one model."
    )

  def read(file: Any, key: str, shape: tuple[int, ...]) -> jax.Array:
    stored = array = file.get_tensor(names[key])
    if key.endswith("/kernel") and array.ndim in _AXES:
      array = array.transpose(_AXES[array.ndim])
    if array.shape != shape:
      raise mismatch(f"{names[key]} has the unexpected shape {stored.shape}")
    return jax.device_put(np.ascontiguousarray(array, np.float32))

  with _errors.reading(path):
    try:
      file = safetensors.safe_open(path, "np")
    except safetensors.SafetensorError as error:
      raise ValueError(error) from error
  with file:
    present = {n for n in file.keys() if not n.endswith(_COUNTER)}  # noqa: SIM118
    if missing := set(names.values()) - present:
      raise mismatch(f"it lacks {len(missing)} tensors, such as {min(missing)}")
    if extra := present - set(names.values()):
      raise mismatch(f"it has {len(extra)} more tensors, such as {min(extra)}")
    return (
      {key: read(file, key, blank.shape) for key, blank in params.items()},
      {key: read(file, key, blank.shape) for key, blank in state.items()},
    )


def _no_weights(where: object) -> str:
  return (
    f"{where} has no {WEIGHTS}. Pickled (.bin) and sharded weights are not read. "
    "Load the model in its library, save it to a folder and name that: in "
    "transformers with model.save_pretrained(FOLDER), in timm with "
    "timm.models.save_for_hf(model, FOLDER, safe_serialization=True)."
  )


def _download(repository: str, name: str) -> pathlib.Path | None:
  """The file in the hub client's cache, or None if the repository has none."""
  hub = _plugins.optional("huggingface_hub", "A hub model", *_REQUIREMENTS)
  try:
    return pathlib.Path(hub.hf_hub_download(repository, name))
  except Exception as error:  # The client's network errors share no narrower base.
    errors = hub.errors
    offline = isinstance(error, errors.LocalEntryNotFoundError)
    if isinstance(error, errors.EntryNotFoundError) and not offline:
      return None
    reason = str(error).strip().partition("\n")[0]
    raise _errors.InputError(
      f"Cannot get {name} of {repository} from the hub ({reason}). Check the name, "
      "as in hf:timm/resnet18.a1_in1k, the connection and, for a private model, "
      "HF_TOKEN; or name a local copy of the folder."
    ) from error


def _download_files(repository: str) -> Files:
  path = _download(repository, CONFIG)
  if path is None:
    raise _errors.InputError(
      f"{repository} has no {CONFIG}. Name a timm or transformers model."
    )
  files = {CONFIG: _read_object(path)}
  if files[CONFIG].get("model_type") == "vit" and (
    path := _download(repository, PREPROCESSOR)
  ):
    files[PREPROCESSOR] = _read_object(path)
  return files


def _imagenet_names(online: bool) -> tuple[str, ...] | None:
  """ImageNet's class names; offline, only if the hub client has them cached."""
  try:
    hub = _plugins.optional("huggingface_hub", "Naming the classes", *_REQUIREMENTS)
    get = _download if online else hub.try_to_load_from_cache
    path = get(_NAMES_IMAGENET, CONFIG)
    if isinstance(path, str | pathlib.Path):
      return _libraries.labels_of(_read_object(pathlib.Path(path)))
  except _errors.InputError:
    pass
  return None


def weights_file(name: str) -> pathlib.Path | None:
  """The weights of a local copy, or of a repository, in the hub client's cache."""
  folder = pathlib.Path(name).expanduser()
  return folder / WEIGHTS if folder.is_dir() else _download(name, WEIGHTS)


def load(name_or_folder: str | os.PathLike[str]) -> _classifier.Classifier:
  """Opens a hub repository, such as `timm/resnet18.a1_in1k`, or a local copy."""
  _safetensors()
  name, folder = os.fspath(name_or_folder), pathlib.Path(name_or_folder).expanduser()
  local = folder.is_dir()
  files = _read_files(folder) if local else _download_files(name)
  network = _network(files, name)
  card = _card(network, name)
  path = weights_file(name)
  if path is None:
    raise _errors.InputError(_no_weights(name))
  params, state = _read_weights(path, network)

  config = files[CONFIG]
  if "model_type" in config and PREPROCESSOR not in files:
    warnings.warn(
      f"{name} has no {PREPROCESSOR}, so the mean and std are taken to be 0.5. If "
      "they differ, give `mean=` and `std=`.",
      stacklevel=2,
    )
  # timm tags what it trained on ImageNet-1k, but a new head keeps the old tag.
  tag = str(config.get("pretrained_cfg", {}).get("tag"))
  unnamed = "label_names" not in config and card.class_names == _builtin.names_of(1000)
  if "in1k" in tag and unnamed:
    if names := _imagenet_names(online=not local):
      card = card._replace(class_names=names)
      network = described(network, card)
    else:
      warnings.warn(
        f"{name} does not name its classes, so they are numbered. To name them, list "
        f"them as label_names in its {CONFIG}, or run once: hf download "
        f"{_NAMES_IMAGENET} {CONFIG}",
        stacklevel=2,
      )
  return _classifier.Classifier(params, state, network, *card)
