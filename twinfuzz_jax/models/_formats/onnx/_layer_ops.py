"""ONNX's layers as PyTorch's, called as the operators of `_tensor_ops` are."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from twinfuzz_jax import kernels
from twinfuzz_jax.models._formats._program._graph import Ref
from twinfuzz_jax.models._formats.onnx import _resizing
from twinfuzz_jax.models._formats.onnx._builder import (
  Builder,
  UnsupportedError,
  Value,
  ints,
  known,
)
from twinfuzz_jax.models._formats.onnx._tensor_ops import Translation, unary

Sizes = Sequence[int]
AutoPad = Literal["", "NOTSET", "SAME_LOWER", "SAME_UPPER", "VALID"]
_TRAINING = "it was exported in training mode; export the model for inference"


def _window(
  size: Sizes,
  kernel_shape: Sizes,
  strides: Sizes,
  dilations: Sizes,
  pads: Sizes,
  auto_pad: AutoPad,
) -> dict[str, Any]:
  """How a convolution or a pooling moves over an image, in PyTorch's terms."""
  rank = len(size)
  if rank not in (1, 2):
    raise UnsupportedError("only windows of one or two dimensions are supported")
  strides, dilations = (list(given or [1] * rank) for given in (strides, dilations))
  pads = pads or [0] * 2 * rank
  sides: Sequence[kernels.Pair] = list(zip(pads[:rank], pads[rank:], strict=True))
  if auto_pad.startswith("SAME"):
    sides = []
    for n, k, stride, d in zip(size, kernel_shape, strides, dilations, strict=True):
      total = max((-(-n // stride) - 1) * stride + (k - 1) * d + 1 - n, 0)
      low = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
      sides.append((low, total - low))
  return {"stride": strides, "padding": sides, "dilation": dilations}


def _conv(
  b: Builder,
  x: Value,
  w: Value,
  bias: Any = None,
  *,
  group: int = 1,
  kernel_shape: Sizes = (),  # The weights show it too.
  strides: Sizes = (),
  dilations: Sizes = (),
  pads: Sizes = (),
  auto_pad: AutoPad = "NOTSET",
) -> Ref:
  size = b.shape(x)[2:]
  moves = _window(size, b.shape(w)[2:], strides, dilations, pads, auto_pad)
  return b(f"conv{len(size)}d", x, weight=w, bias=bias, groups=group, **moves)


def _pool(kind: str) -> Translation:
  def translate(
    b: Builder,
    x: Value,
    *,
    kernel_shape: Sizes,
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    storage_order: int = 0,  # Of the indices, which are never returned.
  ) -> Ref:
    size = b.shape(x)[2:]
    settings = _window(size, kernel_shape, strides, dilations, pads, auto_pad)
    if set(settings.pop("dilation")) != {1}:
      raise UnsupportedError("dilated pooling is not supported")
    settings["ceil_mode"] = bool(ceil_mode)
    if kind == "avg":
      settings["count_include_pad"] = bool(count_include_pad)
    return b(f"{kind}_pool{len(size)}d", x, kernel_size=kernel_shape, **settings)

  return translate


def _global(op: str) -> Translation:
  return lambda b, x: b(op, x, dim=list(range(2, len(b.shape(x)))), keepdim=True)


def _gemm(
  b: Builder,
  x: Value,
  w: Value,
  bias: Any = None,
  alpha: float = 1,
  beta: float = 1,
  transA: int = 0,
  transB: int = 0,
  broadcast: int = 1,  # Left over from opset 6; the bias always broadcasts.
) -> Ref:
  x = b("t", x) if transA else x
  w = b("t", w) if transB else w
  return b("addmm", 0 if bias is None else bias, mat1=x, mat2=w, beta=beta, alpha=alpha)


def _batch_norm(
  b: Builder,
  x: Value,
  scale: Value,
  bias: Value,
  mean: Value,
  variance: Value,
  epsilon: float = 1e-5,
  momentum: float = 0.9,
  training_mode: int = 0,
  spatial: int = 1,
) -> Ref:
  if training_mode or any(b.outputs[1:]):
    raise UnsupportedError(_TRAINING)
  if len(b.shape(mean)) != 1:
    raise UnsupportedError("statistics for each pixel are not supported")
  # ONNX's momentum is the share of the old statistics, and PyTorch's that of the new.
  # One of 1 would read as PyTorch's mark for a cumulative average.
  statistics = {"running_mean": mean, "running_var": variance}
  settings = {"eps": epsilon, "momentum": max(1 - momentum, 1e-12)}
  return b("batch_norm", x, weight=scale, bias=bias, **statistics, **settings)


def _instance_norm(
  b: Builder, x: Value, scale: Value, bias: Value, epsilon: float = 1e-5
) -> Ref:
  return b("instance_norm", x, weight=scale, bias=bias, eps=epsilon)


def _group_norm(
  b: Builder,
  x: Value,
  scale: Value,
  bias: Value,
  *,
  num_groups: int,
  epsilon: float = 1e-5,
  stash_type: int = 1,
) -> Ref:
  if b.opset < 21:  # Until then, it had one weight for each group.
    group = np.repeat(np.arange(num_groups), b.shape(x)[1] // num_groups)
    scale, bias = (b("index_select", w, dim=0, index=group) for w in (scale, bias))
  return b("group_norm", x, weight=scale, bias=bias, eps=epsilon, num_groups=num_groups)


def _over_last_axes(op: str) -> Translation:
  def translate(
    b: Builder,
    x: Value,
    *weights: Value,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
  ) -> Ref:
    named = dict(zip(("weight", "bias"), weights, strict=False))
    return b(op, x, normalized_shape=b.shape(x)[axis:], eps=epsilon, **named)

  return translate


def _lp_norm(b: Builder, x: Value, axis: int = -1, p: int = 2) -> Ref:
  length = b("linalg_vector_norm", x, dim=[axis], keepdim=True, ord=p)
  return b("div", x, other=b("clamp", length, min=1e-30))


def _lrn(
  b: Builder,
  x: Value,
  size: int,
  alpha: float = 1e-4,
  beta: float = 0.75,
  bias: float = 1,
) -> Ref:
  return b("local_response_norm", x, size=size, alpha=alpha, beta=beta, k=bias)


def _dropout(
  b: Builder, x: Value, ratio: Any = None, training_mode: Any = None, seed: int = 0
) -> Ref:
  if any(ints(training_mode)):
    raise UnsupportedError(_TRAINING)
  return b("dropout", x, p=0.5 if ratio is None else known(ratio).item(), train=False)


def _softmax(op: str) -> Translation:
  def translate(b: Builder, x: Value, axis: int | None = None) -> Ref:
    if b.opset >= 13:
      return b(op, x, dim=-1 if axis is None else axis)
    # Until then, it ran over all the axes from `axis` on.
    shape, axis = b.shape(x), 1 if axis is None else axis
    rows = b("reshape", x, shape=[*shape[:axis], math.prod(shape[axis:])])
    return b("reshape", b(op, rows, dim=-1), shape=list(shape))

  return translate


def _clip(b: Builder, x: Value, min: Any = None, max: Any = None) -> Ref:
  if min is None or max is None or Ref in (type(min), type(max)):
    return b("clamp", x, min=min, max=max)
  return b("clip_layer", x, min=known(min).item(), max=known(max).item())


def _gelu(b: Builder, x: Value, approximate: Literal["none", "tanh"] = "none") -> Ref:
  return b("gelu", x, approximate=approximate)


def _hard_sigmoid(b: Builder, x: Value, alpha: float = 0.2, beta: float = 0.5) -> Ref:
  line = b("add", b("mul", x, other=alpha), other=beta)
  return b("hardtanh", line, min_val=0, max_val=1)


def _attention(
  b: Builder,
  query: Value,
  key: Value,
  value: Value,
  mask: Any = None,
  *,
  is_causal: int = 0,
  scale: float | None = None,
  q_num_heads: int = 0,
  kv_num_heads: int = 0,
  softcap: float = 0,
  left_window_size: Literal[-1] = -1,
  right_window_size: Literal[-1] = -1,
  softmax_precision: int = 1,  # All floats are float32 here.
  qk_matmul_output_mode: int = 0,  # Of a result that is never returned.
) -> Ref:
  if softcap or (is_causal and mask is not None):
    raise UnsupportedError("capped scores, or two masks at once, are not supported")

  def swapped(x: Value) -> Ref:
    return b("transpose", x, dim0=1, dim1=2)

  def by_head(x: Value, heads: int) -> Ref:
    return swapped(b("unflatten", x, dim=2, sizes=[heads, -1]))

  if joined := len(b.shape(query)) == 3:
    query = by_head(query, q_num_heads)
    key, value = by_head(key, kv_num_heads), by_head(value, kv_num_heads)
  settings = {"attn_mask": mask, "is_causal": bool(is_causal), "scale": scale}
  y = b("scaled_dot_product_attention", query, key=key, value=value, **settings)
  return b("flatten", swapped(y), start_dim=2) if joined else y


_SELU_ALPHA, _SELU_GAMMA = 1.6732632423543772, 1.0507009873554805
_ACTIVATIONS = ("HardSwish", "Mish", "Relu", "Sigmoid", "Softplus", "Tanh")
TABLE: dict[str, Translation] = {
  **{name: unary(name.lower()) for name in _ACTIVATIONS},
  **dict.fromkeys(("Resize", "Upsample"), _resizing.resize),
  "Attention": _attention,
  "AveragePool": _pool("avg"),
  "BatchNormalization": _batch_norm,
  "Celu": lambda b, x, alpha=1: b("elu", x, alpha=alpha, input_scale=1 / alpha),
  "Clip": _clip,
  "Conv": _conv,
  "Dropout": _dropout,
  "Elu": lambda b, x, alpha=1: b("elu", x, alpha=alpha),
  "Gelu": _gelu,
  "Gemm": _gemm,
  "GlobalAveragePool": _global("mean"),
  "GlobalMaxPool": _global("amax"),
  "GroupNormalization": _group_norm,
  "HardSigmoid": _hard_sigmoid,
  "InstanceNormalization": _instance_norm,
  "LayerNormalization": _over_last_axes("layer_norm"),
  "LeakyRelu": lambda b, x, alpha=0.01: b("leaky_relu", x, negative_slope=alpha),
  "LogSoftmax": _softmax("log_softmax"),
  "LpNormalization": _lp_norm,
  "LRN": _lrn,
  "MatMul": lambda b, x, y: b("matmul", x, other=y),
  "MaxPool": _pool("max"),
  "PRelu": lambda b, x, slope: b("leaky_relu", x, negative_slope=slope),
  "RMSNormalization": _over_last_axes("rms_norm"),
  "Selu": lambda b, x, alpha=_SELU_ALPHA, gamma=_SELU_GAMMA: b(
    "elu", x, alpha=alpha, scale=gamma
  ),
  "Softmax": _softmax("softmax"),
  "Softsign": lambda b, x: b("div", x, other=b("add", b("abs", x), other=1)),
  "Swish": lambda b, x, alpha=1: b(
    "mul", x, other=b("sigmoid", b("mul", x, other=alpha))
  ),
}
