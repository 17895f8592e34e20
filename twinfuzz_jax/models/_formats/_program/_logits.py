"""Finds the logits behind the arithmetic that ends a graph.

Attacks on probabilities overstate robustness, whether these are given in per cent,
rounded, clipped, or as `[1 - p, p]`. Exporters spell such steps in many ways, so they
are not recognised by name: they are run on made-up logits, to see what they do.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors
from twinfuzz_jax.models._formats._program import _batch, _graph, _layers, _ops
from twinfuzz_jax.models._formats._program._graph import Graph, Node, Ref

# Steps after which values may no longer be logits.
_SUSPECT = {*_graph.SQUASHING, "exp", "amax", "max", "sign"}
_SUSPECT |= {"eq", "ge", "gt", "le", "lt"}
_SOFTMAX = ("softmax", "_softmax")
_SELECTING = {"slice", "select", "index_select", "unsqueeze"}
_SELECTING |= {*_ops.COPIES, *_ops.RESHAPES, *_ops.TRANSPOSES}
_TRIALS = 16

Tail = Callable[[np.ndarray], np.ndarray]  # From rows of logits to rows of outputs.


class UnclearError(_errors.InputError):
  """A graph that runs, but does not show which of its values are the logits."""


def _ending_at(graph: Graph, logits: str, *more: Node) -> Graph:
  nodes, _ = _graph.leading_to(logits, (*graph.nodes, *more))
  return dataclasses.replace(graph, nodes=nodes, logits=logits)


def without_activation(graph: Graph) -> Graph:
  return _ending_at(graph, _graph.before_activation(graph.nodes, graph.logits))


def _cuts(graph: Graph) -> Iterator[tuple[str, list[Node]]]:
  """The values after the last layer that alone decide the output, latest first.

  Each is the last such value before a suspect step, and comes with the later steps.
  """
  from_image, needed = graph.from_image(), {graph.logits}
  steps: list[Node] = []
  suspect = False
  for node in (n for n in reversed(graph.nodes) if needed.intersection(n.outputs)):
    if _layers.KINDS.get(node.op, "activation") != "activation":
      return
    needed -= set(node.outputs)
    needed |= from_image.intersection(node.reads)
    steps, suspect = [node, *steps], suspect or node.op in _SUSPECT
    if suspect and len(needed) == 1:
      yield next(iter(needed)), steps
      suspect = False


def _tail(
  graph: Graph, start: str, traced: Mapping[str, Any], tensors: Mapping[str, Any]
) -> Tail:
  # A step may ask for the size of an earlier value, as `view(x.size(0), -1)` does.
  sizes = {name: size for name, size in traced.items() if isinstance(size, int)}
  later = [n for n in graph.nodes if {start, *sizes}.isdisjoint(n.outputs)]
  nodes, needed = _graph.leading_to(graph.logits, later)
  arrays = {name: tensors[key] for name, key in graph.weights.items()}
  arrays = {k: a for k, a in (arrays | dict(graph.constants)).items() if k in needed}

  def run(row: jax.Array) -> jax.Array:
    values: dict[str, Any] = {
      k: jnp.asarray(a, _ops.working_dtype(a.dtype)) for k, a in arrays.items()
    }
    values.update({**sizes, start: row.reshape(traced[start].shape)})
    for node in nodes:
      node.run(values)
    return _ops.plain(values[graph.logits]).ravel().astype(jnp.float32)

  compiled = jax.jit(jax.vmap(run))
  return lambda rows: np.asarray(compiled(rows.astype(np.float32)))


def _same(a: np.ndarray, b: np.ndarray) -> bool:
  return bool(np.isfinite(a).all()) and np.allclose(a, b, rtol=1e-4, atol=1e-6)


def _winners(count: int) -> np.ndarray:
  """Rows of -1 with one 1; for one logit, each sign in turn."""
  places = np.linspace(0, max(count - 1, 1), _TRIALS).round()
  return np.where(places[:, None] == np.arange(count), 1.0, -1.0)


def _noise(count: int) -> np.ndarray:
  """From near ties, which any favoured class would win, to clear answers."""
  scales = np.geomspace(1e-3, 3, _TRIALS)[:, None]
  return scales * np.random.default_rng(0).standard_normal((_TRIALS, count))


def _keeps_order(tail: Tail, count: int) -> bool:
  rows, winners = _noise(count), _winners(count)
  ranked = np.take_along_axis(tail(rows), rows.argsort(1), 1)
  rises = np.diff(ranked) >= -1e-6 * np.abs(ranked).max()
  return rises.all() and (tail(10 * winners).argmax(1) == winners.argmax(1)).all()


def _sign(tail: Tail) -> int:
  """1 if a positive logit means the second class, -1 if the first, and else 0."""
  rows = np.geomspace(0.05, 10, _TRIALS)[:, None]
  above, below = tail(rows), tail(-rows)
  if above.shape[1] == 1:
    gains = above - below
  else:
    gains = np.concatenate([np.diff(above), -np.diff(below)])
  return int((gains > 0).all()) - int((gains < 0).all())


def _sums_up(tail: Tail, count: int) -> bool:
  """Whether one number is a confidence, or the probability of one class in two."""
  rows = _noise(count)
  treats_alike = count == 2 or _same(tail(rows), tail(np.roll(rows, 1, axis=1)))
  return treats_alike and _same(tail(rows), tail(rows + 1))


def _skipping(graph: Graph, skipped: Node) -> Graph:
  alias = Node("alias", {"self": skipped.first}, skipped.outputs)
  nodes = tuple(alias if n.outputs == skipped.outputs else n for n in graph.nodes)
  last = Node("alias", {"self": Ref(graph.logits)}, (f"{graph.logits}:logits",))
  return _ending_at(dataclasses.replace(graph, nodes=nodes), last.outputs[0], last)


def find(
  graph: Graph, tensors: Mapping[str, np.ndarray], shape: tuple[int, ...], name: object
) -> Graph:
  """The graph up to its logits, for images of `shape`."""
  plain = without_activation(graph)
  if plain.logits != graph.logits or not any(_cuts(graph)):
    return plain
  specs = {
    value: jax.ShapeDtypeStruct(
      tensors[key].shape, _ops.working_dtype(tensors[key].dtype)
    )
    for value, key in graph.weights.items()
  }
  single, values = _batch.for_one_image(graph, specs, shape, name)
  width = math.prod(values[graph.logits].shape)
  found, unclear = None, None
  for start, steps in _cuts(graph):
    sizes = values[start].shape
    if (count := math.prod(sizes)) != max(sizes, default=1):
      break  # A map of features, not a score for each class.
    tail, winners = _tail(single, start, values, tensors), _winners(count)
    # Logits grow without bound, and probabilities do not.
    if not (width == 1 < count or _same(tail(20 * winners), tail(40 * winners))):
      continue
    unclear = unclear or steps[0].op
    # One value of a softmax is no logit, since it depends on those of the others.
    skippable = steps[0].op == "sigmoid" or (steps[0].op in _SOFTMAX and width > 1)
    if count == 1 and width <= 2 and (sign := _sign(tail)):
      negated = Node("neg", {"self": Ref(start)}, (f"-{start}",))
      found = _ending_at(graph, start if sign > 0 else negated.outputs[0], negated)
    elif (width == count > 1 and _keeps_order(tail, count)) or (
      width == 1 < count and _sums_up(tail, count)
    ):
      found = _ending_at(graph, start)
    elif skippable and _SELECTING.issuperset(step.op for step in steps[1:]):
      found = _skipping(graph, steps[0])  # Some of the classes, or in another order.
  if unclear and not found:
    raise UnclearError(
      f"What {name} returns is not logits, and the steps after its last layer (from "
      f"{unclear} on) do more than rescale each class's score. Export it so that it "
      "returns the logits of its classes, or their plain softmax or sigmoid."
    )
  return found or graph
