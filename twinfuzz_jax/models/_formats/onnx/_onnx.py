"""ONNX models, run as pure JAX functions. No code in the file runs."""

import contextlib
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from twinfuzz_jax import _errors
from twinfuzz_jax.models._classifier import Classifier, Network
from twinfuzz_jax.models._formats._program import _logits, _network
from twinfuzz_jax.models._formats.onnx import (
  _class_names,
  _file,
  _input,
  _pixels,
  _scores,
  _translate,
)


@contextlib.contextmanager
def _decoding(path: pathlib.Path) -> Iterator[None]:
  """Reports a node without its inputs, or a type that does not exist, as damage."""
  with _errors.reading(path):
    try:
      yield
    except (LookupError, TypeError) as error:
      raise ValueError(repr(error)) from error


class _Model:
  """A file's graph, and the steps from there to a classifier."""

  def __init__(self, path: pathlib.Path) -> None:
    self.path, self.proto = path, _file.read(path)
    with _decoding(path):
      self.calls = _file.calls(self.proto.graph)
      self.arrays = _file.arrays(self.proto.graph)
    _translate.refuse_quantised(self.calls, path)

  def scores(self) -> _scores.Scores:
    with _decoding(self.path):
      return _scores.find(self.proto.graph, self.calls, self.arrays, self.path)

  def input(self, output: str, hint: Sequence[int] | None) -> _input.Input:
    calls = _file.leading_to(output, self.calls)
    with _decoding(self.path):
      return _input.find(self.proto, calls, self.arrays, hint, self.path)

  def classifier(
    self, given: _input.Input, output: str, *, as_it_is: bool = False
  ) -> Classifier:
    """With `as_it_is`, only a plain softmax or sigmoid is taken off `output`."""
    path, shape, opset = self.path, given.image_shape, _file.opset(self.proto)
    with _decoding(path):
      calls = _input.on_floats(given, _file.leading_to(output, self.calls), path)
    graph = _translate.translate(
      calls, self.arrays, given, output, opset=opset, path=path
    )
    tensors = {name: self.arrays[name] for name in graph.weights}
    plain = _logits.without_activation(graph)
    graph = plain if as_it_is else _logits.find(graph, tensors, shape, path)
    # A work directory may hold scores from the output itself, or from attacks that had
    # no gradient at clipped pixels. Another fingerprint keeps them from being reused.
    misread = (
      graph.logits != plain.logits
      or output not in _scores.float_outputs(self.proto.graph)
      or any(call.op == "Clip" for call in _input.before_layers(given.name, calls))
    )
    file = _file.Skeleton.of(self.proto, tensors, graph.logits if misread else "")
    return _network.classifier(
      graph, tensors, shape, format="onnx", file=file, name=path
    )


def load(
  path: str | pathlib.Path, input_shape: Sequence[int] | None = None
) -> Classifier:
  """Opens an ONNX file, with the class names and the preprocessing that it states.

  Args:
    path: The file.
    input_shape: Height, width and channels, where the model leaves them open.
  """
  model = _Model(pathlib.Path(path))
  scores = model.scores()
  given = _input.settled(model.input(scores.name, input_shape), model.proto, path)
  classifier = model.classifier(given, scores.name)
  metadata, count = _file.metadata(model.proto), classifier.num_classes
  with _decoding(model.path):
    return classifier.replace(
      class_names=_class_names.find(
        model.proto, model.calls, model.arrays, scores, count, path
      ),
      **_pixels.settings(metadata, model.calls, given, path),
    )


def restore(folder: pathlib.Path, source: Mapping[str, Any]) -> Network:
  """The network that `Skeleton.write` wrote. The folder has its own settings."""
  model, shape = _Model(folder / _file.NAME), source["input_shape"]
  try:
    output = model.scores().name
    return model.classifier(model.input(output, shape), output).network
  except _logits.UnclearError:
    # A stored model was trained on its one float output as it is.
    output, *others = _scores.float_outputs(model.proto.graph) or [""]
    if others or not output:
      raise
    return model.classifier(model.input(output, shape), output, as_it_is=True).network
