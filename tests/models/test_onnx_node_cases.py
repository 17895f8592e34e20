"""The `onnx` package's own cases: each one matches, or is refused."""

import importlib
import pkgutil
import warnings

import jax
import numpy as np
import pytest

from twinfuzz_jax import _errors
from twinfuzz_jax.models._formats._program import _ops
from twinfuzz_jax.models._formats._program._graph import Ref
from twinfuzz_jax.models._formats.onnx import _builder, _file, _folding, _translate

onnx = pytest.importorskip("onnx")

# How many of the first inputs are data. Later ones set options, so they are constants.
DATA_INPUTS = {
  **dict.fromkeys(("Clip", "Dropout", "Expand", "Pad", "Reshape", "Resize"), 1),
  **dict.fromkeys(("Slice", "Split", "Squeeze", "Tile", "Unsqueeze", "Upsample"), 1),
  **{op: 1 for op in _translate.OPERATORS if op.startswith("Reduce")},
}


def as_array(value):
  is_tensor = isinstance(value, onnx.TensorProto)
  return onnx.numpy_helper.to_array(value) if is_tensor else value


def cases(ops):
  """Each case of one node of these operators, whose inputs and outputs are tensors."""
  package = importlib.import_module("onnx.backend.test.case.node")
  with warnings.catch_warnings(action="ignore"):
    for module in pkgutil.iter_modules(
      package.__path__
    ):  # Importing one makes its cases.
      if len(ops) > 1 or module.name in map(str.lower, ops):
        importlib.import_module(f"{package.__name__}.{module.name}")
  for case in package._NodeTestCases:
    call, *others = _file.calls(case.model.graph)
    inputs, outputs = (list(map(as_array, part)) for part in case.data_sets[0])
    tensors = all(isinstance(x, np.ndarray | np.generic) for x in inputs + outputs)
    if call.op in ops and not others and tensors and _file.opset(case.model) >= 7:
      given = zip(
        (x.name for x in case.model.graph.input), map(np.asarray, inputs), strict=False
      )
      yield case, call, dict(given), outputs


def is_number(array):
  """As a classifier's tensors are."""
  return array.dtype.name in ("bool", "int32", "int64", "float16", "float32", "float64")


def translated(case, call, given):
  """The results by name, computed as they would be from an image."""
  data = call.inputs[: DATA_INPUTS.get(call.op)]
  arrays = {
    k: a.astype(_ops.working_dtype(a.dtype)) for k, a in given.items() if k in data
  }

  def compute(arrays):
    b = _builder.Builder(_file.opset(case.model), 1, call.inputs[0], 0)
    b.values |= arrays
    values = given | {name: Ref(name) for name in arrays}
    _translate.run(b, [call], values)
    results = {name: values[name] for name in call.outputs if name in values}
    return {
      name: _ops.plain(b.values[x.name]) if isinstance(x, Ref) else x
      for name, x in results.items()
    }

  return jax.jit(compute)(arrays)


def outcome(case, call, given, expected):
  try:
    ours = translated(case, call, given)
  except _errors.InputError:
    return "refused"
  # A result that is left out, such as MaxPool's indices, is refused where it is read.
  for name, theirs in zip(filter(None, call.outputs), expected, strict=True):
    if name in ours:
      rough = theirs.dtype.itemsize == 2  # Such as float16.
      tolerance = (
        {"rtol": 1e-2, "atol": 1e-2} if rough else {"rtol": 1e-3, "atol": 1e-5}
      )
      pair = np.asarray(ours[name], float), theirs.astype(float)
      if pair[0].shape != theirs.shape or not np.allclose(
        *pair, equal_nan=True, **tolerance
      ):
        return "wrong"
  return "matches"


def count_matches(ops):
  found = {
    case.name: outcome(case, call, given, expected)
    for case, call, given, expected in cases(ops)
    if all(map(is_number, given.values()))
  }
  assert [name for name, result in found.items() if result == "wrong"] == []
  return list(found.values()).count("matches")


# The floors leave room for an older onnx, which has fewer cases.
@pytest.mark.parametrize(
  ("op", "floor"), [("Clip", 8), ("Conv", 6), ("Pad", 4), ("Resize", 35)]
)
def test_the_operators_with_many_options(op, floor):
  assert count_matches({op}) >= floor


@pytest.mark.slow
def test_all_operators():
  newest = onnx.defs.onnx_opset_version() >= 29
  assert count_matches(_translate.OPERATORS.keys()) >= (560 if newest else 480)


@pytest.mark.slow
def test_no_constant_is_larger_than_foreseen():
  seen = set()
  for case, call, given, expected in cases(_folding.COUNTS.keys() - {"Constant"}):
    foreseen = _folding.COUNTS[call.op](*map(given.get, call.inputs), **call.attributes)
    assert sum(map(np.size, expected)) <= foreseen, case.name
    seen.add(call.op)
  assert len(seen) > 90
