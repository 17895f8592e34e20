"""The formats that models come in, and go back to.

Each has a folder here and a row in `FORMATS`. Nothing else in `models` tells them
apart. A format imports its framework only inside the functions that need it.
"""

import dataclasses
import pathlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

from twinfuzz_jax.models import _mark
from twinfuzz_jax.models._classifier import Classifier, Network
from twinfuzz_jax.models._formats.flax import _flax
from twinfuzz_jax.models._formats.hub import _hub
from twinfuzz_jax.models._formats.keras import _keras
from twinfuzz_jax.models._formats.onnx import _onnx
from twinfuzz_jax.models._formats.torch import _torch
from twinfuzz_jax.models._zoo import _builtin

Shape = tuple[int, ...]  # Height, width and channels.


@dataclasses.dataclass(frozen=True)
class Files:
  """How a format's files are recognised and opened.

  Attributes:
    load: Takes what the user named, without `prefix`; and the data's shape if known,
      for a model that leaves its own open.
    description: How messages ask for one: "a Keras file (.keras, .h5)".
    suffixes: In lower case.
    other_suffixes: Of files that are seldom in this format, but that `load` can say
      most about. They are never suggested to the user.
    prefix: Marks a name that is no path, as in "hf:NAME".
    is_folder: Whether a folder holds such a model.
    weights: Finds the file with the weights of such a folder, or of a name without
      its `prefix`.
  """

  load: Callable[[str, Shape | None], Classifier]
  description: str
  suffixes: tuple[str, ...] = ()
  other_suffixes: tuple[str, ...] = ()
  prefix: str | None = None
  is_folder: Callable[[pathlib.Path], bool] = lambda folder: False
  weights: Callable[[str], pathlib.Path | None] = pathlib.Path


@dataclasses.dataclass(frozen=True)
class Objects:
  """How a format's models in memory are recognised and adapted.

  Attributes:
    wrap: Takes the model, the data's shape, and the `module:function` that built it.
    needs_shape: Whether such a model never says what size of image it takes.
  """

  is_model: Callable[[object], bool]
  wrap: Callable[[Any, Any, str | None], Classifier]
  needs_shape: bool = True


@dataclasses.dataclass(frozen=True)
class Format:
  """One kind of model.

  Attributes:
    name: Its networks' `format`, which `model.json` stores.
    written: The names under which its networks write their weights back.
    restore: Rebuilds a network from what its `save` wrote and returned.
    builtin: Finds the built-in architecture that a network runs on, if this format's
      do. Those are known to give logits, and can be given new classes.
    sync: Carries a classifier's class names and preprocessing into its network, for
      formats whose own files state them.
    numbers_weights: Whether a weight's key leaves out the name of its layer.
  """

  name: str
  files: Files | None = None
  objects: Objects | None = None
  written: tuple[str, ...] = ()
  restore: Callable[[pathlib.Path, Mapping[str, Any]], Network] | None = None
  builtin: Callable[[Any], _builtin.Builtin] | None = None
  sync: Callable[[Classifier], Classifier] = lambda classifier: classifier
  numbers_weights: bool = False


def _instance_of(module: str, name: str) -> Callable[[object], bool]:
  """Imports nothing: whoever made such a model has imported its framework."""
  return lambda model: isinstance(model, getattr(sys.modules.get(module), name, ()))


def _load_onnx(path: str, shape: Shape | None) -> Classifier:
  classifier = _onnx.load(path, shape)
  return classifier.replace(network=_mark.unmarked_onnx(classifier.network))


# The first row that recognises a model gets it.
FORMATS = (
  Format("builtin", restore=_builtin.Builtin.restore, builtin=lambda network: network),
  Format(
    "keras",
    Files(
      _keras.load,
      "a Keras file (.keras, .h5)",
      suffixes=(".keras", ".h5", ".hdf5"),
    ),
    Objects(_instance_of("keras", "Model"), _keras.from_model, needs_shape=False),
    written=("model.keras", "model.h5", "model.weights.h5"),
    restore=_keras.restore,
    numbers_weights=True,
  ),
  Format(
    "torch",
    Files(
      _torch.load,
      "a torch.export file (.pt2)",
      suffixes=(".pt2",),
      other_suffixes=(".pt", ".pth", ".ckpt", ".tar", ".bin", ".jit", ".torchscript"),
    ),
    Objects(
      _instance_of("torch.nn", "Module"),
      lambda module, shape, _: _torch.from_module(module, shape),
    ),
    written=("model.pt2", "state_dict.safetensors"),
    restore=_torch.restore,
  ),
  Format(
    "onnx",
    Files(_load_onnx, "an ONNX file (.onnx)", suffixes=(".onnx",)),
    written=("model.onnx",),
    restore=lambda *stored: _mark.unmarked_onnx(_onnx.restore(*stored)),
  ),
  Format(
    "hub",
    Files(
      lambda name, _: _hub.load(name),
      "hf:NAME",
      prefix="hf:",
      is_folder=_hub.is_checkpoint,
      weights=_hub.weights_file,
    ),
    written=(_hub.WEIGHTS,),
    restore=_hub.restore,
    builtin=lambda network: network.builtin,
    sync=_hub.synced,
  ),
  # Last, since any callable passes for a function, and it explains what is no model.
  Format(
    "jax",
    objects=Objects(lambda model: True, _flax.from_model),
    written=("model.msgpack",),
  ),
)


def named(name: str) -> Format:
  """The row of a `Network.format`; an empty one for a user's own kind of network."""
  return next((row for row in FORMATS if row.name == name), Format(name))
