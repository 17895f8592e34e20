"""Works out which images an ONNX model takes, and in what order of axes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from twinfuzz_jax import _errors
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.models._formats.onnx import _file, _weights
from twinfuzz_jax.models._formats.onnx._file import Call

_MAX_CHANNELS = 4
_GIVE_SHAPE = "Give `input_shape=(HEIGHT, WIDTH, CHANNELS)`."
# Whether each exporter's framework lays out a flattened image channel by channel.
_CHANNELS_FIRST = {"pytorch": True, "tf2onnx": False, "keras2onnx": False}


class Input(NamedTuple):
  name: str
  sizes: tuple[int, ...]  # As the graph takes it. A free batch is one image.
  image_shape: tuple[int, ...]  # Height, width and channels.
  channels_first: bool


def _order_in_graph(name: str, calls: Sequence[Call]) -> bool | None:
  """Whether channels come first, if the layers before any dense one show it."""
  reached = {name}
  for call in calls:
    if reached.isdisjoint(call.inputs) or call.op in _weights.SIZES:
      continue
    if call.op in ("Conv", "MaxPool", "AveragePool"):
      return True
    if call.op == "Transpose" and call.attributes.get("perm") == [0, 3, 1, 2]:
      return False
    if call.op in ("Gemm", "MatMul"):
      break
    reached.update(call.outputs)
  return None


def _unflattened(count: int, hint: Sequence[int] | None, path: object) -> Sequence[int]:
  if hint and math.prod(hint) == count:
    return hint
  for channels in (1, 3):
    if (side := math.isqrt(count // channels)) ** 2 * channels == count:
      return side, side, channels
  raise _errors.InputError(
    f"{path} takes {count} numbers in a row, which is no square image. {_GIVE_SHAPE}"
  )


def find(
  model: Any, calls: Sequence[Call], hint: Sequence[int] | None, path: object
) -> Input:
  """The model's one input. `hint` fills in what it leaves open."""
  weights = {tensor.name for tensor in model.graph.initializer}
  inputs = [value for value in model.graph.input if value.name not in weights]
  if len(inputs) != 1:
    raise _errors.InputError(
      f"{path} takes {len(inputs)} inputs ({', '.join(v.name for v in inputs)}). "
      "Export a model that takes only the images."
    )
  name, tensor = inputs[0].name, inputs[0].type.tensor_type
  dims = [max(dim.dim_value, 0) for dim in tensor.shape.dim]  # Zero if it is free.
  dtype = _file.package().helper.tensor_dtype_to_np_dtype(tensor.elem_type)
  if not (2 <= len(dims) <= 4 and jnp.issubdtype(dtype, jnp.floating)):
    raise _errors.InputError(
      f"{path} takes {dtype} of shape {tuple(n or '?' for n in dims)}, not a batch of "
      "float images. Export the model with such an input."
    )
  batch, rest = dims[0] or 1, dims[1:]
  first = _order_in_graph(name, calls)
  if first is None:
    first = _CHANNELS_FIRST.get(model.producer_name)

  if 0 not in rest and max(rest) == math.prod(rest):  # A row, with axes of one.
    shape = tuple(_unflattened(max(rest), hint, path))
    if first is None and shape[2] > 1:
      _progress.log.warning(
        f"{path} takes flattened colour images, and does not show in which order. It "
        "gets all red values first, as in PyTorch. Check the clean accuracy."
      )
    return Input(name, (batch, *rest), shape, first is not False)
  if len(rest) == 1:
    rest = [math.prod(hint)] if hint else rest
    shape, first = tuple(hint or (0,)), first is not False
  elif len(rest) == 2:  # Grey, without an axis for the channel.
    rest = [n or (hint[i] if hint else 0) for i, n in enumerate(rest)]
    shape, first = (*rest, 1), True
  else:
    leading, trailing = (0 < rest[i] <= _MAX_CHANNELS for i in (0, 2))
    first = leading if leading != trailing else first is not False
    order = (2, 0, 1) if first else (0, 1, 2)
    rest = [n or (hint[i] if hint else 0) for i, n in zip(order, rest, strict=True)]
    shape = tuple(rest[order.index(i)] for i in range(3))
  if 0 in shape:
    raise _errors.InputError(
      f"{path} does not say what size of image it takes. {_GIVE_SHAPE}"
    )
  return Input(name, (batch, *rest), shape, first)
