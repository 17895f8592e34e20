"""Makes a classifier of a graph and its weights."""

import dataclasses
import math
import pathlib
from collections.abc import Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors
from twinfuzz_jax.models._classifier import Arrays, Classifier, Layer, Outputs
from twinfuzz_jax.models._formats._program import _batch, _graph, _layers, _ops, _table


class File(Protocol):
  """What a graph was read from, without the values of `params` and `state`."""

  def digest(self) -> str:
    """The same for files that differ only in those values."""

  def write(self, folder: pathlib.Path, given: Mapping[str, np.ndarray]) -> None:
    """Writes the model back, with the given values."""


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
class Interpreted:
  """A graph for one image. Weights keep their own names, but not their layouts."""

  format: str
  digest: str  # Of the file, which with the shape decides all the rest.
  input_shape: tuple[int, ...]
  file: File = dataclasses.field(compare=False, repr=False)
  graph: _graph.Graph = dataclasses.field(compare=False, repr=False)
  table: _table.Table = dataclasses.field(compare=False, repr=False)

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
      k: self._in_file_layout(k, np.asarray(a)) for k, a in (params | state).items()
    }
    self.file.write(folder, arrays)
    return {"input_shape": self.input_shape}

  def _in_file_layout(self, name: str, array: Any) -> Any:
    order = self.table.orders.get(name)
    return array if order is None else array.transpose(np.argsort(order))

  def _run(
    self, params: Arrays, state: Arrays, image: jax.Array, key: jax.Array | None
  ) -> Outputs:
    graph, state = self.graph, dict(state)
    arrays = params | state
    values = {
      name: self._in_file_layout(stored, jnp.asarray(arrays[stored]))
      for name, stored in graph.weights.items()
    }
    values |= jax.tree.map(jnp.asarray, graph.constants)
    values[graph.image] = _ops.Image(image[None])
    makers = {_graph.Ref(node.outputs[0]): node for node in graph.nodes}
    for i, node in enumerate(graph.nodes):
      names = [
        getattr(node.inputs.get(f"running_{s}"), "name", "") for s in ("mean", "var")
      ]
      tracks = all(graph.weights.get(name) in state for name in names)
      tracks &= graph.frozen.isdisjoint(names)
      if key is not None and tracks and "batch_norm" in node.op:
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


def classifier(
  graph: _graph.Graph,
  tensors: Mapping[str, np.ndarray],
  shape: tuple[int, ...],
  *,
  format: str,
  file: File,
  name: object,
) -> Classifier:
  """The classifier for images of `shape`. `name` stands for it in messages."""
  specs = {
    key: jax.ShapeDtypeStruct(t.shape, _ops.working_dtype(t.dtype))
    for key, t in tensors.items()
  }
  weights = {value: specs[key] for value, key in graph.weights.items()}
  graph = _graph.with_padding_merged(graph)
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
    (params if key in trainable else state)[key] = jax.device_put(array)
  network: Any = Interpreted(format, file.digest(), shape, file, graph, table)
  names = tuple(map(str, range(network.layers[-1].shape[-1])))
  return Classifier(params, state, network, shape, names)
