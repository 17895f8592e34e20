"""ONNX models, run as pure JAX functions. No code in the file runs."""

import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from twinfuzz_jax import _errors
from twinfuzz_jax.models._classifier import Classifier, Network
from twinfuzz_jax.models._formats._program import _network
from twinfuzz_jax.models._formats.onnx import _file, _input, _translate


def _scores(graph: Any, path: object) -> str:
  """The one float output. Some models also return the best class's number."""
  dtype_of = _file.package().helper.tensor_dtype_to_np_dtype
  kinds = {value.name: value.type.tensor_type.elem_type for value in graph.output}
  names = [
    n for n, k in kinds.items() if k and jnp.issubdtype(dtype_of(k), jnp.floating)
  ]
  if len(names) != 1:
    raise _errors.InputError(
      f"{path} returns {len(names)} float tensors ({', '.join(names)}). Keep only the "
      "classes' scores, as onnx.utils.extract_model can."
    )
  return names[0]


def load(
  path: str | pathlib.Path, input_shape: Sequence[int] | None = None
) -> Classifier:
  """Opens an ONNX file.

  Args:
    path: The file.
    input_shape: Height, width and channels, where the model leaves them open.
  """
  model = _file.read(pathlib.Path(path))
  with _errors.reading(path):
    try:
      calls, arrays = _file.calls(model.graph), _file.arrays(model.graph)
      _translate.refuse_quantised(calls, path)
      output = _scores(model.graph, path)
      calls = _translate.leading_to(output, calls)
      given = _input.find(model, calls, input_shape, path)
    except (LookupError, TypeError) as error:  # Such as a type that does not exist.
      raise ValueError(repr(error)) from error
  opset = _file.opset(model)
  graph = _translate.translate(calls, arrays, given, output, opset=opset, path=path)
  tensors = {name: arrays[name] for name in graph.weights}
  file = _file.Skeleton.of(model, tensors)
  return _network.classifier(
    graph, tensors, given.image_shape, format="onnx", file=file, name=path
  )


def restore(folder: pathlib.Path, source: Mapping[str, Any]) -> Network:
  """The network that `Skeleton.write` wrote."""
  return load(folder / _file.NAME, source["input_shape"]).network
