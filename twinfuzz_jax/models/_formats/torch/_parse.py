"""Parses an exported program into the operators that compute its output."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from twinfuzz_jax import _errors
from twinfuzz_jax.models._formats._program import _graph, _layers, _ops
from twinfuzz_jax.models._formats._program._graph import Graph, Node, Ref
from twinfuzz_jax.models._formats.torch import _advice, _archive

_RANDOM = {"bernoulli", "rand", "rand_like", "native_dropout"}
_UPDATING = {"_native_batch_norm_legit", "_native_batch_norm_legit_functional"}
_CONSTANTS = ("bool", "bools", "float", "floats", "int", "ints", "string")
_IGNORED = ("none", "device", "layout", "memory_format")


class NeedsDecomposingError(_errors.InputError):
  """A program that may run once PyTorch has rewritten it with simpler operators."""


def parse(archive: _archive.Archive, name: object) -> Graph:
  """Raises `InputError` for a program that is not a classifier which can run here."""
  module = archive.program["graph_module"]
  body, signature = module["graph"], module["signature"]
  nodes = list(_nodes(body, lambda value: value, ""))
  _check_inference(nodes, name)
  outputs = [s["user_output"] for s in signature["output_specs"] if "user_output" in s]
  inputs = [s["user_input"] for s in signature["input_specs"] if "user_input" in s]
  inputs, outputs = (
    [s["arg"]["as_tensor"]["name"] for s in specs if "as_tensor" in s["arg"]]
    for specs in (inputs, outputs)
  )
  if len(inputs) != 1 or len(outputs) != 1:
    raise _errors.InputError(
      f"{name} takes {len(inputs)} tensors and returns {len(outputs)}. Wrap it in a "
      "module whose forward takes the images and returns only the logits."
    )
  _check_views(nodes, outputs[0], name)
  kept, needed = _graph.leading_to(outputs[0], nodes)
  if unsupported := sorted({node.op for node in kept} - _graph.OPERATORS.keys()):
    raise NeedsDecomposingError(
      f"{name} uses operators that are not supported: {', '.join(unsupported)}. Save "
      "program.run_decompositions(), which turns many into simpler ones. If that was "
      "done, replace the layers that use them."
    )
  weights, trainable = {}, set()
  tied = {entry: key for key, entry in reversed(list(archive.entries.items()))}
  for spec in signature["input_specs"]:
    ((kind, fields),) = spec.items()
    if f"{kind}_name" in fields and fields["arg"]["name"] in needed:
      key = tied[archive.entries[fields[f"{kind}_name"]]]
      weights[fields["arg"]["name"]] = key
      if kind == "parameter":
        trainable.add(key)
  example = _example(body["tensor_values"][inputs[0]], name)
  return Graph(kept, inputs[0], outputs[0], weights, frozenset(trainable), *example)


def _example(
  meta: Mapping[str, Any], name: object
) -> tuple[tuple[int, ...], tuple[bool, ...]]:
  """The input's sizes, taking a dynamic one from its hint and not its expression."""
  known = [
    size["as_expr"]["hint"] if "as_expr" in size else size for size in meta["sizes"]
  ]
  sizes = tuple(int(size["as_int"]) for size in known)
  dtype = _archive.DTYPES[meta["dtype"]][0]
  if len(sizes) != 4 or not jax.numpy.issubdtype(dtype, jax.numpy.floating):
    raise _errors.InputError(
      f"{name} takes {dtype.__name__} of shape {sizes}, not float images of shape "
      "(batch, channels, height, width). Wrap it in a module that converts such "
      "images, for example nn.Sequential(nn.Flatten(), model), and export that."
    )
  return sizes, tuple("as_expr" in size for size in meta["sizes"])


def _value(argument: Mapping[str, Any]) -> Any:
  ((kind, value),) = argument.items()
  kind = kind.removeprefix("as_")
  if kind == "tensor":
    return Ref(value["name"])
  if kind == "name":
    return Ref(value)
  if kind == "tensors":
    return [Ref(tensor["name"]) for tensor in value]
  if kind in ("sym_int", "sym_float", "sym_bool", "optional_tensor"):
    return _value(value)
  if kind in ("sym_ints", "sym_floats", "optional_tensors"):
    return [_value(item) for item in value]
  if kind == "scalar_type" and value in _archive.DTYPES:
    return _ops.working_dtype(_archive.DTYPES[value][0])
  if kind == "float":
    return float(value)  # Infinities are written as strings.
  return value if kind in _CONSTANTS else None if kind in _IGNORED else kind


def _names(arguments: Sequence[Mapping[str, Any]]) -> list[str]:
  values = jax.tree.leaves([_value(a) or Ref("") for a in arguments])
  return [value.name if isinstance(value, Ref) else "" for value in values]


def _nodes(
  body: Mapping[str, Any], rename: Callable[[str], str], scope: str
) -> Iterator[Node]:
  """A graph's nodes, with the bodies of `torch.no_grad` blocks put in line."""
  for item in body["nodes"]:
    target = item["target"].removeprefix("torch.ops.")
    outputs = tuple(map(rename, _names(item["outputs"])))
    given = [_value(entry["arg"]) for entry in item["inputs"]]
    given = _graph.substitute(given, lambda value: Ref(rename(value)))
    if target == "higher_order.wrap_with_set_grad_enabled":
      block = item["inputs"][1]["arg"]["as_graph"]
      yield from _inline(block["graph"], given[2:], outputs, f"{scope}{block['name']}.")
      continue
    inputs = dict(zip((entry["name"] for entry in item["inputs"]), given, strict=True))
    op = target.split(".")[1] if target.startswith("aten.") else target
    in_place = op.endswith("_") and not op.endswith("__")
    yield Node(op[:-1] if in_place else op, inputs, outputs, in_place)


def _inline(
  body: Mapping[str, Any], given: Sequence[Ref], outputs: Sequence[str], scope: str
) -> Iterator[Node]:
  outer = dict(zip(_names(body["inputs"]), given, strict=True))

  def rename(name: str) -> str:
    return outer[name].name if name in outer else scope + name

  yield from _nodes(body, rename, scope)
  for inner, output in zip(_names(body["outputs"]), outputs, strict=False):
    yield Node("alias", {"self": Ref(rename(inner))}, (output,))


def _check_inference(nodes: Sequence[Node], name: object) -> None:
  """A training graph may hold other branches too, so none is converted."""

  def trains(node: Node) -> bool:
    get = node.inputs.get
    measures = get("training") or get("use_input_stats") or node.op in _UPDATING
    updates = measures and get("running_mean")
    drops = (get("train") and get("p")) or get("dropout_p")
    return bool(updates or drops or node.op in _RANDOM)

  if found := sorted({node.op for node in nodes if trains(node)}):
    raise _errors.InputError(
      f"{name} was exported in training mode ({', '.join(found)}), so its answers are "
      "random or depend on the batch. Pass training=self.training to any F.dropout, "
      "and start from the original module if this is a TorchScript trace. Export "
      f"model.eval():{_advice.EXPORT_LINES}"
    )


def _check_views(nodes: Sequence[Node], output: str, name: object) -> None:
  """Refuses a graph that changes a tensor in place and reads it by an older name."""
  sharing: dict[str, set[str]] = {}
  stale: set[str] = set()
  for node in (*nodes, Node("alias", {"self": Ref(output)}, ())):
    if node.op in ("sym_size", "_assert_tensor_metadata"):
      continue
    if stale.intersection(node.reads):
      raise NeedsDecomposingError(
        f"{name} changes part of a tensor in place, as x[:, 0] += 1 does. Save "
        "program.run_decompositions(), which rewrites that."
      )
    views = node.op in _ops.VIEWS or node.op in _layers.DROPOUTS
    if (views or node.in_place) and isinstance(node.first, Ref):
      group = sharing.setdefault(node.first.name, {node.first.name})
      if node.in_place and node.op not in (*_layers.DROPOUTS, "detach"):
        stale |= group
      group.update(node.outputs)
      sharing.update(dict.fromkeys(node.outputs, group))
