"""PyTorch models, exported by `torch.export` and run as pure JAX functions."""

import contextlib
import dataclasses
import functools
import math
import pathlib
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors
from twinfuzz_jax.models._classifier import Arrays, Classifier, Layer, Network, Outputs
from twinfuzz_jax.models._formats.torch import (
  _advice,
  _archive,
  _batch,
  _export,
  _graph,
  _layers,
  _ops,
  _table,
)

_REMEDY = "Copy it again, or export the model again."


def _fused(
  last: _graph.Node, makers: Mapping[_graph.Ref, _graph.Node], values: Mapping[str, Any]
) -> jax.Array | None:
  """The result of `last`, if it ends a convolution, ReLU and pooling."""
  chain = [last]
  while len(chain) < 3 and chain[-1].op in ("relu", "max_pool2d"):
    if chain[-1].first not in makers:
      return None
    chain.append(makers[chain[-1].first])
  nodes = {node.op: node for node in chain}
  if nodes.keys() != {"relu", "max_pool2d", "conv2d"}:
    return None
  x, conv = nodes["conv2d"].arguments(values)
  return _layers.fused(x, conv, nodes["max_pool2d"].arguments(values)[1])


@dataclasses.dataclass(frozen=True)
class Exported:
  """An exported graph. Weights keep their PyTorch names, but not their layouts."""

  digest: str  # Of the archive, which with the shape decides all the rest.
  input_shape: tuple[int, ...]
  # The archive holds no copy of `params` or `state`. The graph is for one image.
  archive: _archive.Archive = dataclasses.field(compare=False, repr=False)
  graph: _graph.Graph = dataclasses.field(compare=False, repr=False)
  table: _table.Table = dataclasses.field(compare=False, repr=False)

  format = "torch"

  @property
  def layers(self) -> tuple[Layer, ...]:
    return tuple(self.table.layers.values())

  def apply(
    self, params: Arrays, state: Arrays, images: jax.Array, key: jax.Array | None
  ) -> Outputs:
    keys = None if key is None else jax.random.split(key, len(images))
    return jax.vmap(
      self._run,
      in_axes=(None, None, 0, 0),
      out_axes=Outputs(0, None, 0),  # type: ignore[arg-type]
      axis_name=_layers.BATCH,
    )(params, state, images, keys)

  def save(self, folder: pathlib.Path, params: Arrays, state: Arrays) -> dict[str, Any]:
    arrays = {
      k: self._in_torch_layout(k, np.asarray(a)) for k, a in (params | state).items()
    }
    self.archive.write(folder, arrays)
    return {"input_shape": self.input_shape}

  def _in_torch_layout(self, name: str, array: Any) -> Any:
    order = self.table.orders.get(name)
    return array if order is None else array.transpose(np.argsort(order))

  def _run(
    self, params: Arrays, state: Arrays, image: jax.Array, key: jax.Array | None
  ) -> Outputs:
    graph, state = self.graph, dict(state)
    arrays = params | state
    values = {
      name: self._in_torch_layout(stored, jnp.asarray(arrays[stored]))
      for name, stored in graph.weights.items()
    }
    values[graph.image] = _ops.Image(image[None])
    makers = {_graph.Ref(node.outputs[0]): node for node in graph.nodes}
    for i, node in enumerate(graph.nodes):
      names = [
        getattr(node.inputs.get(f"running_{s}"), "name", "") for s in ("mean", "var")
      ]
      if key is not None and all(graph.weights.get(name) in state for name in names):
        x, rest = node.arguments(values)
        values[node.outputs[0]], *running = _layers.train_batch_norm(x, **rest)
        for name, array in zip(names, running, strict=True):
          values[name] = state[graph.weights[name]] = array
      elif key is not None and node.op in _layers.DROPOUTS and node.inputs["p"]:
        values[node.outputs[0]] = _layers.train_dropout(
          values[node.first.name],
          jax.random.fold_in(key, i),
          node.inputs["p"],
          whole_channels=node.op == "feature_dropout",
        )
      elif (fused := _fused(node, makers, values)) is not None:
        values[node.outputs[0]] = _ops.Image(fused)
      else:
        node.run(values)
    logits = _ops.plain(values[graph.logits]).ravel()
    if len(logits) == 1:  # The log-odds of the second class.
      logits = jnp.pad(logits, (1, 0))
    *hidden, last = self.table.layers.items()
    activations = {
      layer.name: _table.activations(values[name]).reshape(layer.shape)
      for name, layer in hidden
    }
    return Outputs(logits, state, activations | {last[1].name: logits})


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
  """The network that `Exported.save` wrote."""
  return load(folder / "model.pt2", source["input_shape"]).network


def from_module(module: Any, input_shape: Sequence[int]) -> Classifier:
  """Exports an `nn.Module` in inference mode, and leaves it as it was."""
  name = type(module).__name__
  export = functools.partial(_export.archive, module, input_shape)
  try:
    return _open(export(decompose=False), name, input_shape)
  except _graph.NeedsDecomposingError:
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
  file: pathlib.Path | IO[bytes], name: object, hint: Sequence[int] | None
) -> Classifier:
  with _decoding(name):
    archive = _archive.read(file, name)
    graph = _graph.parse(archive, name)
    shape = tuple(
      int(hint[i]) if hint and graph.dynamic[axis] else graph.sizes[axis]
      for i, axis in enumerate((2, 3, 1))
    )
    tensors = {
      key: archive.tensors[archive.entries[key]] for key in graph.weights.values()
    }
    specs = {
      key: jax.ShapeDtypeStruct(t.shape, _archive.working_dtype(t.dtype))
      for key, t in tensors.items()
    }
    weights = {name: specs[key] for name, key in graph.weights.items()}
    graph, values = _batch.for_one_image(graph, weights, shape, name)
    scores = values[graph.logits].shape
    if (
      math.prod(scores) != max(scores, default=1)
      or graph.logits not in graph.from_image()
    ):
      raise _errors.InputError(
        f"For one image, {name} returns shape {scores}, not a score for each class. "
        "Export the whole classifier, with its head."
      )
  trainable = {key for key in graph.trainable if specs[key].dtype == np.float32}
  table = _table.build(graph, values, trainable)
  params: Arrays = {}
  state: Arrays = {}
  for key, tensor in tensors.items():
    order = table.orders.get(key, range(tensor.ndim))
    array = np.array(tensor.transpose(*order), specs[key].dtype, order="C")
    (params if key in trainable else state)[key] = jnp.asarray(array)
  archive = archive.without(tensors)
  network = Exported(archive.digest(), shape, archive, graph, table)
  names = tuple(map(str, range(network.layers[-1].shape[-1])))
  return Classifier(params, state, network, shape, names)
