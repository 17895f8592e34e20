"""Tells weights from other constants, which an ONNX file does not."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from twinfuzz_jax.models._formats.onnx._file import Call

# The inputs at which each layer takes its weights.
_PLACES = {
  **dict.fromkeys(("Conv", "LayerNormalization", "GroupNormalization"), (1, 2)),
  **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), (1, 2)),
  **dict.fromkeys(("Gemm", "MatMul", "Einsum"), (0, 1, 2)),
  **dict.fromkeys(("PRelu", "RMSNormalization"), (1,)),
}
_VIEWS = {
  *("Cast", "CastLike", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice"),
  *("Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
SIZES = ("Shape", "Size")  # Their results do not depend on any value.


def find(
  calls: Sequence[Call], arrays: Mapping[str, np.ndarray]
) -> tuple[set[str], set[str]]:
  """The names of the trainable tensors, and of BatchNorm's running statistics.

  A tensor is trainable if a layer takes it as its weights. So is an array that is
  added, multiplied or joined after the first such layer: a bias, a scale or a class
  token. That leaves out the model's own preprocessing, and the numbers in a GELU.
  """
  origins = {
    name: name
    for name, array in arrays.items()
    if jnp.issubdtype(array.dtype, jnp.floating)
  }
  trainable: set[str] = set()
  statistics: set[str] = set()
  deep: set[str] = set()  # The values from the first layer on.
  products: set[str] = set()
  for call in calls:
    found = {i: origins[name] for i, name in enumerate(call.inputs) if name in origins}
    if call.op in _VIEWS and 0 in found:
      origins |= dict.fromkeys(call.outputs, found[0])
      continue
    weights = {found[i] for i in _PLACES.get(call.op, ()) if i in found}
    if call.op == "BatchNormalization":
      statistics.update(found[i] for i in (3, 4) if i in found)
    elif call.op in ("Add", "Mul", "Concat") and deep.intersection(call.inputs):
      # A layer with one unit has a bias of one number.
      is_bias = call.op == "Add" and products.intersection(call.inputs)
      weights = {name for name in found.values() if is_bias or arrays[name].size > 1}
    elif call.op == "MatMul" and weights:
      products.update(call.outputs)
    if weights or (call.op not in SIZES and deep.intersection(call.reads)):
      deep.update(call.outputs)
    trainable |= weights
  # An attention mask may hold -inf, which no optimiser could move.
  masks = {name for name in trainable if np.isneginf(arrays[name].min(initial=0))}
  return trainable - statistics - masks, statistics
