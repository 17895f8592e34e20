"""Finds which value of an ONNX graph scores the classes.

A file may return the best classes, a table of probabilities by name, a confidence or
an embedding, with or without the scores themselves. None of those is taken for them.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from twinfuzz_jax.models._formats._program._logits import UnclearError
from twinfuzz_jax.models._formats.onnx import _file, _weights
from twinfuzz_jax.models._formats.onnx._file import Call

# These rank or name the classes, so their first input is the scores.
_DECIDING = {"ArgMax", "ArgMin", "Hardmax", "TopK", "ai.onnx.ml.ZipMap"}
_THRESHOLDS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Round", "Sign"}
COPYING = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_SOFTMAX = {"Softmax", "LogSoftmax"}
_KEEPING_ORDER = {*COPYING, *_SOFTMAX, "Exp", "Log", "Sigmoid", "ai.onnx.ml.Normalizer"}
_LAYER = re.compile(r".*(Conv|Gemm|MatMul|Einsum|Pool|Normalization|Classifier).*")
_MAX_CANDIDATES = 32  # Each is compared with every other.
_NAME_OF_SCORES = re.compile(r"logits?|probs|probabilit(y|ies)", re.IGNORECASE)
_NAME_OF_OTHERS = re.compile(r"(.*_)?(aux|embed|feat).*", re.IGNORECASE)


class Scores(NamedTuple):
  name: str
  deciders: Sequence[Call] = ()  # The nodes that rank or name these classes.


class _Wiring:
  """Answers questions about how a graph's values come from each other."""

  def __init__(self, calls: Sequence[Call], arrays: Mapping[str, np.ndarray]) -> None:
    self.calls, self.arrays = calls, arrays
    self.makers = {name: call for call in calls for name in call.outputs}
    self.constants = set(arrays)
    for call in calls:
      if call.op in _weights.SIZES or call.reads <= self.constants:
        self.constants.update(call.outputs)

  def back_from(
    self, name: str, stops: Callable[[Call], object]
  ) -> tuple[list[Call], set[str]]:
    """The calls behind a value until those that stop it, and the values it stops at."""
    needed, passed = {name}, []
    for call in reversed(self.calls):
      if needed.intersection(call.outputs) and not stops(call):
        needed = (needed | call.reads) - self.constants - set(call.outputs)
        passed.append(call)
    return passed, needed

  def deciders(self, name: str) -> list[Call]:
    """The nodes after the last layer that rank or name classes for this output."""
    passed, ends = self.back_from(
      name, lambda call: call.op in _DECIDING or _LAYER.fullmatch(call.op)
    )
    pools = any(call.op.startswith("Reduce") for call in passed)  # As top-k pooling.
    makers = (self.makers[end] for end in sorted(ends) if end in self.makers)
    return [c for c in makers if c.op in _DECIDING and not (pools and c.op == "TopK")]

  def thresholds(self, name: str) -> list[Call]:
    passed, _ = self.back_from(name, lambda call: _LAYER.fullmatch(call.op))
    return [call for call in passed if call.op in _THRESHOLDS]

  def _keeps_order(self, call: Call) -> bool:
    names = {"Mul": call.inputs, "Div": call.inputs[1:]}.get(call.op, ())
    factors = (self.arrays[name] for name in names if name in self.arrays)
    return call.op in _KEEPING_ORDER or any(
      a.size == 1 and a.item() > 0 for a in factors
    )

  def root(self, name: str) -> str:
    """The earliest value that ranks the classes as this one does."""
    _, ends = self.back_from(name, lambda call: not self._keeps_order(call))
    return min(ends, default=name)

  def is_softmax(self, name: str) -> bool:
    passed, _ = self.back_from(name, lambda call: not self._keeps_order(call))
    return any(call.op in _SOFTMAX for call in passed)

  def is_dense(self, name: str) -> bool:
    """Whether it comes straight from a dense layer, as logits mostly do."""
    _, ends = self.back_from(name, lambda call: call.op != "Add")
    makers = (self.makers[end] for end in ends if end in self.makers)
    return any(call.op in ("Einsum", "Gemm", "MatMul") for call in makers)

  def feeds(self, name: str, later: str) -> bool:
    return any(name in call.reads for call in _file.leading_to(later, self.calls))

  def follows_from(self, name: str, source: str) -> bool:
    """Whether `source` alone decides it, without further layers or weights."""

    def stops(call: Call) -> object:
      arrays = (self.arrays[read] for read in call.reads if read in self.arrays)
      weighs = any(a.size > 1 and jnp.issubdtype(a.dtype, jnp.floating) for a in arrays)
      return source in call.outputs or weighs or _LAYER.fullmatch(call.op)

    return self.back_from(name, stops)[1] == {source}


def float_outputs(graph: Any) -> list[str]:
  dtype_of = _file.package().helper.tensor_dtype_to_np_dtype
  kinds = {value.name: value.type.tensor_type.elem_type for value in graph.output}
  return [
    n for n, k in kinds.items() if k and jnp.issubdtype(dtype_of(k), jnp.floating)
  ]


def _narrowed(
  wiring: _Wiring, candidates: Sequence[str], decided: Collection[str]
) -> dict[str, list[str]]:
  """The candidates by their root, without those that are clearly something else."""
  groups: dict[str, list[str]] = {}
  for name in candidates:
    groups.setdefault(wiring.root(name), []).append(name)
  if len(groups) > _MAX_CANDIDATES:
    return groups
  ranked = {wiring.root(name) for name in decided}
  marked = ranked | {wiring.root(n) for n in candidates if wiring.is_softmax(n)}

  def gives_way(root: str, other: str) -> bool:
    if root in marked:
      return False
    if wiring.follows_from(root, other):  # Such as a confidence.
      return other in marked or wiring.is_dense(other)
    if wiring.follows_from(other, root):
      return other in ranked
    # Features on their way to the head.
    return wiring.feeds(root, other) and (other in marked or not wiring.is_dense(root))

  kept = {
    root: names
    for root, names in groups.items()
    if not any(gives_way(root, other) for other in groups if other != root)
  }

  def called(pattern: re.Pattern[str]) -> set[str]:
    return {root for root in kept if any(map(pattern.fullmatch, kept[root]))}

  rest = kept.keys() - (called(_NAME_OF_OTHERS) - marked)
  if len(named := called(_NAME_OF_SCORES)) == 1 and not (rest & ranked) - named:
    rest = named
  return {root: kept[root] for root in kept if root in rest} or kept


def find(
  graph: Any, calls: Sequence[Call], arrays: Mapping[str, np.ndarray], path: object
) -> Scores:
  """Raises `UnclearError` unless the outputs point to one set of scores."""
  wiring = _Wiring(calls, arrays)
  outputs = [value.name for value in graph.output if value.name not in wiring.constants]
  behind = {name: wiring.deciders(name) for name in outputs}
  deciders = [call for found in behind.values() for call in found]
  decided = [call.inputs[0] for call in deciders]
  candidates = [n for n in float_outputs(graph) if behind.get(n) == []] + decided
  thresholds = [call for name in outputs for call in wiring.thresholds(name)]
  candidates = candidates or [call.outputs[0] for call in thresholds]
  groups = _narrowed(wiring, candidates, decided)
  if len(groups) != 1:
    names = [names[0] for names in groups.values()]
    found = f"{len(names)} float tensors that may be" if names else "nothing that shows"
    listed = ", ".join((names or outputs)[:8])
    raise UnclearError(
      f"{path} returns {found} its classes' scores ({listed}). Keep only the scores, "
      "as onnx.utils.extract_model can."
    )
  ((root, names),) = groups.items()
  own = [c for c in deciders + thresholds if wiring.root(c.inputs[0]) == root]
  if any(call.op == "ArgMin" or not call.attributes.get("largest", 1) for call in own):
    raise UnclearError(
      f"{path} picks the class with the lowest value of {names[0]}. Export it so that "
      "it returns those values negated, with the highest for the best class."
    )
  return Scores(names[0], own)
