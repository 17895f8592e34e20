"""PyTorch models, exported by `torch.export` and run as pure JAX functions."""

import contextlib
import dataclasses
import functools
import pathlib
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

from twinfuzz_jax import _errors
from twinfuzz_jax.models._classifier import Classifier, Network
from twinfuzz_jax.models._formats._program import _logits, _network
from twinfuzz_jax.models._formats.torch import _advice, _archive, _export, _parse

_REMEDY = "Copy it again, or export the model again."


def load(
  path: str | pathlib.Path, input_shape: Sequence[int] | None = None
) -> Classifier:
  """Opens a `torch.export` file. PyTorch is not needed, and no code in it runs.

  Args:
    path: The file.
    input_shape: Height, width and channels, for those that were exported as dynamic.
  """
  path = pathlib.Path(path)
  if path.suffix.lower() != ".pt2" and path.is_file() and not zipfile.is_zipfile(path):
    raise _advice.not_exported(path)
  return _open(path, path, input_shape)


def restore(folder: pathlib.Path, source: Mapping[str, Any]) -> Network:
  """The network that `Archive.write` wrote."""
  path, shape = folder / "model.pt2", source["input_shape"]
  try:
    return _open(path, path, shape).network
  except _logits.UnclearError:  # A stored model was trained on its output as it is.
    return _open(path, path, shape, as_it_is=True).network


def from_module(module: Any, input_shape: Sequence[int]) -> Classifier:
  """Exports an `nn.Module` in inference mode, and leaves it as it was."""
  name = type(module).__name__
  export = functools.partial(_export.archive, module, input_shape)
  try:
    return _open(export(decompose=False), name, input_shape)
  except _parse.NeedsDecomposingError:
    return _open(export(decompose=True), name, input_shape)


@contextlib.contextmanager
def _decoding(name: Any) -> Iterator[None]:
  """Reports JSON of the wrong form, or an encrypted member, as a damaged file."""
  with _errors.reading(name, _REMEDY):
    try:
      yield
    except (
      AttributeError,
      LookupError,
      OverflowError,
      RuntimeError,
      TypeError,
    ) as error:
      raise ValueError(repr(error)) from error


def _open(
  file: pathlib.Path | IO[bytes],
  name: object,
  hint: Sequence[int] | None,
  *,
  as_it_is: bool = False,
) -> Classifier:
  """With `as_it_is`, only a plain softmax or sigmoid is taken off the output."""
  with _decoding(name):
    archive = _archive.read(file, name)
    graph = _parse.parse(archive, name)
    shape = tuple(
      int(hint[i]) if hint and graph.dynamic[axis] else graph.sizes[axis]
      for i, axis in enumerate((2, 3, 1))
    )
    tensors = {
      key: archive.tensors[archive.entries[key]] for key in graph.weights.values()
    }
    plain = _logits.without_activation(graph)
    graph = plain if as_it_is else _logits.find(graph, tensors, shape, name)
    # Another fingerprint keeps stored scores of the output itself from being reused.
    reading = "" if graph.logits == plain.logits else graph.logits
    rest = dataclasses.replace(archive.without(tensors), reading=reading)
    return _network.classifier(
      graph, tensors, shape, format="torch", file=rest, name=name
    )
