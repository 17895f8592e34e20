"""Reads the names that an ONNX file gives its classes, in its graph or its metadata."""

import ast
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.models._formats.onnx import _file, _scores
from twinfuzz_jax.models._formats.onnx._file import Call

_KEYS = (
  *("names", "class_names", "classes", "labels", "class_labels", "label_names"),
  *("categories", "id2label", "idx_to_class", "label2id", "class_to_idx"),
  "model_info labels",
)
_OWN_LABELS = ("classlabels_strings", "classlabels_int64s", "classlabels_ints")
_MAPPINGS = (  # The attributes of LabelEncoder and CategoryMapper: from, and to.
  ("keys_int64s", "values_strings"),
  ("keys_int64s", "values_int64s"),
  ("cats_int64s", "cats_strings"),
)


def parsed(text: str) -> Any:
  """A value of the metadata, as JSON or as Python prints it; or else the text."""
  for parse in (json.loads, ast.literal_eval):  # Neither runs code.
    try:
      return parse(text.strip())
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
      continue
  return text


def _by_number(table: Mapping[Any, Any]) -> list[Any]:
  """The names in `{0: "cat"}` or `{"cat": 0}`; none unless they count from zero."""
  numbers = list(map(str, range(len(table))))
  for pairs in (table.items(), ((b, a) for a, b in table.items())):
    names = {str(number): name for number, name in pairs}
    if names.keys() == set(numbers):
      return [names[number] for number in numbers]
  return []


def _in_text(text: str, count: int) -> list[Any]:
  value = parsed(text)
  if isinstance(value, dict):
    return _by_number(value)
  if isinstance(value, list | tuple):
    return list(value)
  if isinstance(value, str):
    for separator in ("\n", ";", "|", ",", None):
      if len(names := value.strip().split(separator)) == count:
        return [name.strip() for name in names]
  return []


def _in_graph(
  graph: Any,
  calls: Sequence[Call],
  arrays: Mapping[str, np.ndarray],
  scores: _scores.Scores,
) -> Iterator[Sequence[Any]]:
  """The tables in which the graph looks up the number of a class."""
  for call in (*scores.deciders, *_file.leading_to(scores.name, calls)):
    yield from (call.attributes[key] for key in _OWN_LABELS if key in call.attributes)
  picking = ("ArgMax", "Greater", "GreaterOrEqual", "TopK")
  numbers = {call.outputs[-1] for call in scores.deciders if call.op in picking}
  tables = {name: array for name, array in arrays.items() if array.dtype.kind in "iuO"}
  for call in calls:
    get, op = call.attributes.get, call.op.removeprefix("ai.onnx.ml.")
    if op == "Constant" and (values := get("value_strings") or get("value_ints")):
      tables[call.outputs[0]] = np.array(values)
    elif op in _scores.COPYING and call.inputs[0] in tables:
      tables[call.outputs[0]] = tables[call.inputs[0]]
    elif op in _scores.COPYING and call.inputs[0] in numbers:
      numbers.update(call.outputs)
    elif numbers.isdisjoint(call.inputs):
      continue
    elif op.startswith(("Gather", "ArrayFeature")) and call.inputs[0] in tables:
      yield tables[call.inputs[0]].ravel().tolist()
    elif op in ("CategoryMapper", "LabelEncoder"):
      yield get("classes_strings", ())
      for keys, names in _MAPPINGS:
        yield _by_number(dict(zip(get(keys, ()), get(names, ()), strict=False)))
  returned = (tables[value.name] for value in graph.output if value.name in tables)
  yield from (
    table.ravel().tolist() for table in returned if table.dtype.kind not in "iu"
  )


def _as_text(name: Any) -> str:
  return name.decode(errors="replace") if isinstance(name, bytes) else str(name)


def find(
  model: Any,
  calls: Sequence[Call],
  arrays: Mapping[str, np.ndarray],
  scores: _scores.Scores,
  count: int,
  path: object,
) -> tuple[str, ...]:
  """In the order of the `count` logits; "0", "1", ... if the file names none."""
  metadata = _file.metadata(model)
  stated = {key: _in_text(metadata[key], count) for key in _KEYS if key in metadata}
  lists = [
    tuple(map(_as_text, names))
    for names in (*_in_graph(model.graph, calls, arrays, scores), *stated.values())
    if len(names) == count and all(isinstance(n, bytes | int | str) for n in names)
  ]
  words = [names for names in lists if not all(map(str.isdecimal, names))]
  numbers = [names for names in lists if len(set(names)) == count]
  if stated and not lists:
    _progress.log.warning(
      f"Not using the metadata {next(iter(stated))!r} of {path}, which does not name "
      f"its {count} classes in order. Give their names in `class_names=`."
    )
  return (*words, *numbers, tuple(map(str, range(count))))[0]
