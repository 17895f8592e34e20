"""The model folder: `model.json`, `weights.npz` and the network's own files."""

import dataclasses
import filecmp
import hashlib
import json
import os
import pathlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors, _files, _resize
from twinfuzz_jax.models import _classifier, _fingerprint, _formats, _mark

# A model is written in the lowest version that holds it, so that an earlier release
# refuses just those that it would feed wrong pixels. BGR needs version 2, and a way to
# resize that is not `_resize.is_basic` needs version 3.
FORMAT_VERSION = 3
DESCRIPTION = "model.json"
_REMEDY = "Restore the folder from a copy, or train the model again."

# Calls the user's `module:function`, for images of the given shape.
Define = Callable[[tuple[int, ...]], _classifier.Classifier]


def is_ours(folder: pathlib.Path) -> bool:
  """Other tools write a `model.json` too."""
  try:
    source = describe(folder).get("source")
  except _errors.InputError:
    return False
  return isinstance(source, dict) and "format" in source


def _written_back(
  folder: pathlib.Path, source: Mapping[str, Any]
) -> list[pathlib.Path]:
  """The files that hold the weights for the model's own framework."""
  names = _formats.named(source["format"]).written
  chosen = (folder / name for name in names if source.get("file", name) == name)
  return [path for path in chosen if path.is_file()]


def trained_on(folder: pathlib.Path) -> list[str]:
  with _errors.reading(folder / DESCRIPTION, _REMEDY):
    return _mark.checked(describe(folder).get("trained_on", []))


def describes(file: pathlib.Path) -> bool:
  """Whether the `model.json` beside a file is about the weights in that file."""
  folder = file.parent
  return is_ours(folder) and any(
    own == file or filecmp.cmp(own, file, shallow=False)
    for own in _written_back(folder, describe(folder)["source"])
  )


def save(
  classifier: _classifier.Classifier,
  path: str | os.PathLike[str],
  *,
  trained_on: Iterable[str] = (),
) -> None:
  """Writes a model folder, whole or not at all. Replaces only another model.

  Args:
    classifier: The model.
    path: The folder.
    trained_on: The `Split.source` of each data set that it has learnt from, so
      that it is never scored on those images. The files that are written back for the
      model's own framework carry this list in their metadata.
  """
  path = pathlib.Path(path)
  empty = not path.exists() or (path.is_dir() and not any(path.iterdir()))
  if not (empty or is_ours(path)):
    raise _errors.InputError(f"{path} exists and is not a model. Choose another path.")
  classifier = _formats.named(classifier.source_format).sync(classifier)
  with _files.atomic(path) as folder:
    folder.mkdir()
    source = classifier.network.save(folder, classifier.params, classifier.state)
    source = {"format": classifier.source_format, **source}
    sources = sorted(set(trained_on))
    for file in _written_back(folder, source):
      _mark.write(file, sources)
    resize = dataclasses.asdict(classifier.resize)
    description = {
      "format_version": 1,
      "source": source,
      "input_shape": classifier.input_shape,
      "class_names": classifier.class_names,
      "mean": classifier.mean,
      "std": classifier.std,
      "resize": resize,
      "trained_on": sources,
    }
    if classifier.channel_order != "rgb":
      description |= {"format_version": 2, "channel_order": classifier.channel_order}
    if _resize.is_basic(classifier.resize):
      del resize["rounding"]
    else:
      description["format_version"] = 3
    _files.write_json(folder / DESCRIPTION, description)
    np.savez(folder / "weights.npz", allow_pickle=False, **flat_weights(classifier))


def flat_weights(classifier: _classifier.Classifier) -> dict[str, np.ndarray]:
  """The arrays of `weights.npz`, as "params/NAME" and "state/NAME"."""
  groups = {"params": classifier.params, "state": classifier.state}
  return {
    f"{group}/{name}": np.asarray(arrays[name])
    for group, arrays in groups.items()
    for name in sorted(arrays)
  }


def describe(folder: pathlib.Path) -> dict[str, Any]:
  """The contents of a folder's `model.json`."""
  return _files.read_json(folder / DESCRIPTION, FORMAT_VERSION, _REMEDY)


def _network(
  folder: pathlib.Path, description: Mapping[str, Any], define: Define | None
) -> _classifier.Network:
  source = description["source"]
  if "definition" not in source:
    restore = _formats.named(source["format"]).restore
    if restore is None:
      known = (row.name for row in _formats.FORMATS if row.restore)
      raise _errors.unknown(f"model format in {folder}", source["format"], known)
    return restore(folder, source)
  # The stored name is only shown: a folder from a stranger must import nothing.
  if define is None:
    raise _errors.InputError(
      f"{folder} holds the weights of a model that is defined in Python, and code is "
      "never run unless you name it. Give the function that builds the model, as "
      f"`definition={source['definition'] or 'module:function'!r}`."
    )
  built = define(tuple(description["input_shape"]))
  stored = _files.read_arrays(folder / "weights.npz", _REMEDY)
  ours = {(name, array.shape) for name, array in stored.items()}
  theirs = {(name, array.shape) for name, array in flat_weights(built).items()}
  if ours != theirs or built.num_classes != len(description["class_names"]):
    raise _errors.InputError(
      f"`definition=` builds another model than the one in {folder}: they differ in "
      f"{min(ours ^ theirs, default=['their classes'])[0]}. The folder was made from "
      f"{source['definition'] or 'a model in memory'}."
    )
  return built.network


def _stored_resize(description: Mapping[str, Any], to_crop: bool) -> _resize.Resize:
  resize = _resize.Resize(**description["resize"])
  # In versions 1 and 2, the fraction counts only when pictures are cropped.
  if description["format_version"] < 3 and resize.mode == "stretch" and not to_crop:
    return dataclasses.replace(resize, crop_fraction=1.0)
  return resize


def load(
  folder: pathlib.Path, define: Define | None = None, *, to_crop: bool = False
) -> _classifier.Classifier:
  """The stored model. `to_crop` says that its resize mode is about to become "crop"."""
  description = describe(folder)
  groups: dict[str, _classifier.Arrays] = {"params": {}, "state": {}}
  arrays = _files.read_arrays(folder / "weights.npz", _REMEDY)
  try:
    for name, array in arrays.items():
      group, _, key = name.partition("/")
      groups[group][key] = jnp.array(array)
    classifier = _classifier.Classifier(
      groups["params"],
      groups["state"],
      _network(folder, description, define),
      resize=_stored_resize(description, to_crop),
      channel_order=description.get("channel_order", "rgb"),
      **{
        k: tuple(description[k]) for k in ("input_shape", "class_names", "mean", "std")
      },
    )
    image = jax.ShapeDtypeStruct((1, *classifier.input_shape), jnp.float32)
    logits = jax.eval_shape(type(classifier).__call__, classifier, image)
  except (AssertionError, KeyError, TypeError) as error:
    raise _errors.InputError(
      f"In {folder}, {DESCRIPTION} and weights.npz do not describe one model "
      f"({error!r}). {_REMEDY}"
    ) from error
  if logits.shape[-1] != classifier.num_classes:
    raise _errors.InputError(
      f"The network in {folder} scores {logits.shape[-1]} classes, but {DESCRIPTION} "
      f"names {classifier.num_classes}. Unless that was edited, the release that wrote "
      "it took another of the network's values for its logits, so do not rely on its "
      "results. Start again from the original model file, in a new work directory."
    )
  return classifier


def fingerprint(classifier: _classifier.Classifier) -> str:
  """A hash of the structure, a plug-in's source, the weights and the normalisation.

  An upgrade of JAX, Flax or Keras does not change it.
  """
  return _with_weights(_fingerprint.structure(classifier), classifier)


def first_release_fingerprint(classifier: _classifier.Classifier) -> str:
  """The fingerprint that the first release stored in its work directories.

  For a Keras, JAX or hub model it matches only under the JAX release of that time.
  """
  return _with_weights(_fingerprint.first_release_structure(classifier), classifier)


def _with_weights(structure: str, classifier: _classifier.Classifier) -> str:
  settings = [structure, classifier.mean, classifier.std]
  if classifier.channel_order != "rgb":
    settings.append(classifier.channel_order)
  digest = hashlib.sha256(json.dumps(settings).encode())
  for name, array in flat_weights(classifier).items():
    digest.update(name.encode() + array.tobytes())
  return digest.hexdigest()[:16]
