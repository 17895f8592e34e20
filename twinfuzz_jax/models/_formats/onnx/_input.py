"""Works out which images an ONNX model takes, and in what order of axes."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.models._formats.onnx import _file, _weights
from twinfuzz_jax.models._formats.onnx._file import Call

_MAX_CHANNELS = 4
_GIVE_SHAPE = "Give `input_shape=(HEIGHT, WIDTH, CHANNELS)`."
# Whether each exporter's framework lays out a flattened image channel by channel.
_CHANNELS_FIRST = {"pytorch": True, "tf2onnx": False, "keras2onnx": False}
_LAYOUTS = {"NCHW": True, "NHWC": False}
_WINDOWS = ("Conv", "MaxPool", "AveragePool")
_HOLDING_BYTES = (np.uint8, np.int32, np.int64)
# What may be done to integer pixels, since it gives the same on floats.
_MOVING = {
  *("Concat", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape", "Resize"),
  *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
_TO_FLOATS = ("CastLike", "ai.onnx.ml.LinearClassifier", "ai.onnx.ml.Scaler")


class Input(NamedTuple):
  name: str
  batch: int  # One, if it is free.
  sizes: tuple[int, ...]  # As the graph takes it.
  image_shape: tuple[int, ...]  # Height, width and channels.
  channels_first: bool
  is_guess: bool  # Whether nothing in the file shows `channels_first`.
  whole: bool  # Whether the pixels are integers, from 0 to 255.


def before_layers(name: str, calls: Sequence[Call]) -> list[Call]:
  """The calls on the image up to the first layer, and that layer."""
  reached, steps = {name}, []
  for call in calls:
    if reached.isdisjoint(call.inputs) or call.op in _weights.SIZES:
      continue
    steps.append(call)
    if call.op in (*_WINDOWS, "Gemm", "MatMul"):
      break
    reached.update(call.outputs)
  return steps


def _order_in_graph(steps: Sequence[Call]) -> bool | None:
  """Whether channels come first, if the steps before any dense layer show it."""
  for call in steps:
    if call.op in _WINDOWS:
      return True
    if call.op == "Transpose" and call.attributes.get("perm") == [0, 3, 1, 2]:
      return False
  return None


def _lacks_batch(
  dims: Sequence[int], steps: Sequence[Call], arrays: Mapping[str, np.ndarray]
) -> bool:
  """Whether the input is one image, without an axis for the batch."""

  def adds_batch(call: Call) -> bool:
    given = call.attributes.get("axes", arrays.get(call.inputs[-1], ()))
    sizes = np.ravel(given).tolist()
    if call.op == "Unsqueeze":
      return 0 in sizes
    is_whole = sizes[:1] == [-1] and math.prod(sizes[1:]) == math.prod(dims)
    return call.op == "Reshape" and dims[0] > 1 and (sizes[:1] == [1] or is_whole)

  if len(dims) == 1 or (len(dims) == 3 and dims[2] == 3 and dims[0] != 1):
    return True
  if len(dims) == 3:
    may_be_image = dims[0] == 3 or (dims[2] == 1 and dims[0] != 1)
  else:
    may_be_image = len(dims) == 2 and min(dims) > 1
  return may_be_image and any(map(adds_batch, steps))


def _stated_shape(metadata: Mapping[str, str]) -> Sequence[int] | None:
  """Ultralytics leaves the size free on request, but says what it trained on."""
  sides = re.fullmatch(r"\[(\d{1,5}), (\d{1,5})\]", metadata.get("imgsz", ""))
  return (int(sides[1]), int(sides[2]), 3) if sides else None


def _unflattened(count: int, hint: Sequence[int] | None, path: object) -> Sequence[int]:
  if hint and math.prod(hint) == count:
    return hint
  for channels in (1, 3):
    if (side := math.isqrt(count // channels)) ** 2 * channels == count:
      return side, side, channels
  raise _errors.InputError(
    f"{path} takes {count} numbers in a row, which is no square image. {_GIVE_SHAPE}"
  )


def _declared(
  model: Any, calls: Sequence[Call], path: object
) -> tuple[str, list[int], bool]:
  """The input's name, its sizes with zero for a free one, and if it takes integers."""
  weights = {tensor.name for tensor in model.graph.initializer}
  inputs = [value for value in model.graph.input if value.name not in weights]
  # Others may serve only the post-processing, as the k of TopK can.
  inputs = [v for v in inputs if any(v.name in c.reads for c in calls)] or inputs
  if len(inputs) != 1:
    raise _errors.InputError(
      f"{path} takes {len(inputs)} inputs ({', '.join(v.name for v in inputs)}). "
      "Export a model that takes only the images."
    )
  tensor = inputs[0].type.tensor_type
  dims = [max(dim.dim_value, 0) for dim in tensor.shape.dim]
  dtype = _file.package().helper.tensor_dtype_to_np_dtype(tensor.elem_type)
  whole = dtype in _HOLDING_BYTES
  is_file = whole and dims == [0]  # The bytes of a JPEG, which the graph decodes.
  if is_file or not (
    1 <= len(dims) <= 4 and (whole or jnp.issubdtype(dtype, jnp.floating))
  ):
    raise _errors.InputError(
      f"{path} takes {dtype} of shape {tuple(n or '?' for n in dims)}, not pixels as "
      "floats or uint8. Export the model with such an input, or cut off its first "
      "nodes with onnx.utils.extract_model."
    )
  return inputs[0].name, dims, whole


def find(
  model: Any,
  calls: Sequence[Call],
  arrays: Mapping[str, np.ndarray],
  hint: Sequence[int] | None,
  path: object,
) -> Input:
  """The input that `calls` read. `hint` fills in what it leaves open."""
  name, dims, whole = _declared(model, calls, path)
  metadata, steps = _file.metadata(model), before_layers(name, calls)
  hint = hint or _stated_shape(metadata)
  single = _lacks_batch(dims, steps, arrays)
  batch, rest = (1, dims) if single else (dims[0] or 1, dims[1:])
  first = _order_in_graph(steps)
  if first is None:
    first = _LAYOUTS.get(metadata.get("layout", "").upper())
  if first is None:
    first = _CHANNELS_FIRST.get(model.producer_name)

  shape: tuple[int, ...]
  is_row = len(rest) == 1 or (0 not in rest and max(rest) == math.prod(rest))
  if is_row and 0 not in rest:  # Perhaps with axes of one.
    shape = tuple(_unflattened(max(rest), hint, path))
  elif is_row:
    shape = tuple(hint or (0,))
    rest = [math.prod(shape)]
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
  sizes = tuple(rest) if single else (batch, *rest)
  guessed = first is None and shape[2] > 1
  return Input(name, batch, sizes, shape, first is not False, guessed, whole)


def settled(given: Input, model: Any, path: object) -> Input:
  """Chooses the order of a flattened colour image, where the file does not show it."""
  if not given.is_guess:
    return given
  # scikit-learn's users flatten what Pillow or OpenCV gives them.
  by_pixel = model.producer_name == "skl2onnx"
  if by_pixel and "layout" not in _file.metadata(model):
    model.metadata_props.add(key="layout", value="NHWC")  # For the model's folder.
    given = given._replace(channels_first=False)
  order = "all red values first" if given.channels_first else "one pixel after another"
  _progress.log.warning(
    f"{path} takes flattened colour images, and does not show in which order. It gets "
    f"{order}. If the clean accuracy is low, add layout="
    f"{'NHWC' if given.channels_first else 'NCHW'} to its metadata_props."
  )
  return given


def on_floats(given: Input, calls: Sequence[Call], path: object) -> list[Call]:
  """The calls for a model that takes integers, made to run on unrounded pixels.

  Rounding would leave attacks without a gradient.
  """
  dtype_of = _file.package().helper.tensor_dtype_to_np_dtype
  whole, result = {given.name} if given.whole else set(), []
  for call in calls:
    if whole.intersection(call.inputs) and call.op not in _weights.SIZES:
      to = dtype_of(call.attributes["to"]) if call.op == "Cast" else np.dtype(object)
      if to in _HOLDING_BYTES:
        call = dataclasses.replace(call, op="Identity", attributes={})
      if call.op in _MOVING and (call.inputs[0] in whole or call.op == "Concat"):
        whole.update(call.outputs)
      elif not (jnp.issubdtype(to, jnp.floating) or call.op in _TO_FLOATS):
        raise _errors.InputError(
          f"{path} computes with integer pixels ({call.op}), which has no gradient. "
          "Export a model that first casts them to float."
        )
    result.append(call)
  return result
