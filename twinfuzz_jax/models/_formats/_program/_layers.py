"""PyTorch's layers in JAX, called as the operators of `_ops` are."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import kernels
from twinfuzz_jax.models._formats._program import _ops, _pooling
from twinfuzz_jax.models._formats._program._ops import (
  Image,
  Operator,
  Tensor,
  channels_last,
)
from twinfuzz_jax.models._formats._program._windows import (
  Pads,
  Sizes,
  on_rows,
  pair,
  sides_of,
)
from twinfuzz_jax.models._jaxpr import _fusion

BATCH = "torch_batch"  # The axis that `vmap` adds to a graph of one image.
DROPOUTS = ("dropout", "feature_dropout")


def _affine(
  x: jax.Array, weight: Tensor | None = None, bias: Tensor | None = None
) -> jax.Array:
  x = x if weight is None else x * _ops.plain(weight)
  return x if bias is None else x + _ops.plain(bias)


def _kernel(weight: Tensor) -> jax.Array:
  return _ops.plain(weight).transpose(2, 3, 1, 0)  # Cancels the stored transpose.


def _padding(padding: Pads | str) -> kernels.Padding:
  return padding.upper() if isinstance(padding, str) else sides_of(padding)


def fused(x: Tensor, conv: dict[str, Any], pool: dict[str, Any]) -> jax.Array | None:
  """`_fusion.block`, given the arguments of a convolution and of its pooling."""
  ones = (*conv.get("stride", ()), *conv.get("dilation", ()), conv.get("groups", 1))
  twos = {*pool["kernel_size"], *pool.get("stride", ())}
  padded = np.any(pool.get("padding", ())) or pool.get("ceil_mode")
  if set(ones) != {1} or twos != {2} or padded:
    return None
  weights = (_kernel(conv["weight"]), conv.get("bias"))
  return _fusion.block(channels_last(x), *weights, _padding(conv.get("padding", (0,))))


def _conv(
  x: Tensor,
  weight: Tensor,
  bias: Tensor | None = None,
  stride: Sizes = (1,),
  padding: Pads | str = (0,),
  dilation: Sizes = (1,),
  groups: int = 1,
  transposed: bool = False,
  output_padding: Sizes = (),
) -> Tensor:
  if len(x.shape) == 3 and not transposed:
    sizes = {"stride": stride, "padding": padding, "dilation": dilation}
    return on_rows(_conv)(x, weight=weight, bias=bias, groups=groups, **sizes)
  if transposed or len(x.shape) != 4:
    raise ValueError("transposed and three-dimensional convolutions are not supported")
  y = kernels.grouped_conv(
    channels_last(x),
    _kernel(weight),
    strides=pair(stride),
    padding=_padding(padding),
    dilation=pair(dilation),
    groups=groups,
  )
  return Image(_affine(y, bias=bias))


def _attention(
  query: jax.Array,
  key: jax.Array,
  value: jax.Array,
  attn_mask: jax.Array | None = None,
  dropout_p: float = 0.0,
  is_causal: bool = False,
  scale: float | None = None,
) -> jax.Array:
  scale = query.shape[-1] ** -0.5 if scale is None else scale
  scores = query * scale @ key.mT
  if is_causal:
    attn_mask = jnp.tri(query.shape[-2], key.shape[-2], dtype=bool)
  if attn_mask is None:
    return jax.nn.softmax(scores) @ value
  if attn_mask.dtype == bool:
    return jax.nn.softmax(scores, where=attn_mask) @ value
  return jax.nn.softmax(scores + attn_mask) @ value


def _standardise(x: jax.Array, axes: Sizes, eps: float) -> jax.Array:
  centred = x - x.mean(axes, keepdims=True)
  return centred * jax.lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + eps)


def _batch_norm(
  x: Tensor,
  running_mean: jax.Array | None = None,
  running_var: jax.Array | None = None,
  weight: Tensor | None = None,
  bias: Tensor | None = None,
  eps: float = 1e-5,
  **_: object,
) -> Tensor:
  x = channels_last(x)
  if (
    running_mean is None or running_var is None
  ):  # As used to standardise a convolution's weights.
    y = _affine(_standardise(x, tuple(range(x.ndim - 1)), eps), weight, bias)
  else:
    scale = _affine(jax.lax.rsqrt(running_var + eps), weight)
    y = _affine(x - running_mean, scale, bias)
  return _ops.channels_first(y)


def train_batch_norm(
  x: Tensor,
  running_mean: jax.Array,
  running_var: jax.Array,
  momentum: float,
  **keywords: Any,
) -> tuple[Tensor, jax.Array, jax.Array]:
  """Normalises over all of `BATCH`; also returns the new running statistics."""
  array = channels_last(x)
  axes = tuple(range(array.ndim - 1))
  mean = jax.lax.pmean(array.mean(axes), BATCH)
  variance = jax.lax.pmean(jnp.square(array - mean).mean(axes), BATCH)
  count = math.prod(array.shape[:-1]) * jax.lax.axis_size(BATCH)
  unbiased = variance * (count / max(count - 1, 1))
  momentum = momentum or 0.1  # A cumulative average is exported as zero.
  return (
    _batch_norm(x, mean, variance, **keywords),
    running_mean + momentum * (mean - running_mean),
    running_var + momentum * (unbiased - running_var),
  )


def train_dropout(
  x: Tensor, key: jax.Array, rate: float, whole_channels: bool
) -> Tensor:
  shape = (*x.shape[:2], *(1 for _ in x.shape[2:])) if whole_channels else x.shape
  mask = jax.random.bernoulli(key, 1 - rate, shape) / (1 - rate or 1)
  return _ops.TABLE["mul"](x, other=mask)


def _layer_norm(
  x: Tensor,
  normalized_shape: Sizes,
  weight: Tensor | None = None,
  bias: Tensor | None = None,
  eps: float = 1e-5,
  **_: object,
) -> Tensor:
  axes = tuple(range(-len(normalized_shape), 0))
  y = _affine(_standardise(_ops.plain(x), axes, eps), weight, bias)
  return Image(channels_last(y)) if isinstance(x, Image) else y


def _group_norm(
  x: Tensor,
  weight: Tensor | None = None,
  bias: Tensor | None = None,
  eps: float = 1e-5,
  **sizes: int,
) -> Tensor:
  x, groups = channels_last(x), sizes.get("num_groups") or sizes["group"]
  split = x.reshape(len(x), -1, groups, x.shape[-1] // groups)
  y = _standardise(split, (1, 3), eps).reshape(x.shape)
  return _ops.channels_first(_affine(y, weight, bias))


def _instance_norm(x: Tensor, use_input_stats: bool = True, **keywords: Any) -> Tensor:
  if not use_input_stats:
    return _batch_norm(x, **keywords)
  given = {k: v for k, v in keywords.items() if k in ("weight", "bias", "eps")}
  return _group_norm(x, num_groups=x.shape[1], **given)


def _rms_norm(
  x: Tensor,
  normalized_shape: Sizes,
  weight: Tensor | None = None,
  eps: float | None = None,
) -> jax.Array:
  x, axes = _ops.plain(x), tuple(range(-len(normalized_shape), 0))
  power = jnp.square(x).mean(axes, keepdims=True)
  return _affine(x * jax.lax.rsqrt(power + (eps or jnp.finfo(x.dtype).eps)), weight)


def _local_response_norm(
  x: Tensor, size: int, alpha: float, beta: float, k: float
) -> Tensor:
  x = channels_last(x)
  edges = [(0, 0)] * (x.ndim - 1) + [((size - 1) // 2, size // 2)]
  squares = jnp.pad(jnp.square(x), edges)
  sums = sum(squares[..., i : i + x.shape[-1]] for i in range(size))
  return _ops.channels_first(x * (k + alpha / size * sums) ** -beta)


def _hardtanh(x: jax.Array, min_val: float = -1, max_val: float = 1) -> jax.Array:
  return jnp.where(x <= min_val, min_val, jnp.where(x >= max_val, max_val, x))


def _hardsigmoid(x: jax.Array) -> jax.Array:
  return _hardtanh(x + 3, 0, 6) / 6


def _elu(
  x: jax.Array, alpha: float = 1, scale: float = 1, input_scale: float = 1
) -> jax.Array:
  return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.minimum(x, 0) * input_scale))


def _gelu(x: jax.Array, approximate: str = "none") -> jax.Array:
  if approximate == "tanh":
    return jax.nn.gelu(x)
  # As PyTorch computes it. JAX's own uses erfc, which takes several times as long.
  return x * (0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5))


def _leaky_relu(x: jax.Array, negative_slope: jax.typing.ArrayLike = 0.01) -> jax.Array:
  return jnp.where(x > 0, x, x * negative_slope)


def _prelu(x: Tensor, weight: jax.Array) -> Tensor:
  return _ops.channels_first(_leaky_relu(channels_last(x), weight))


def _softplus(x: jax.Array, beta: float = 1, threshold: float = 20) -> jax.Array:
  return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


_ACTIVATIONS: dict[str, Operator] = {
  **{n: getattr(jax.nn, n) for n in ("relu", "selu", "sigmoid", "silu", "mish")},
  # Not PyTorch's: ONNX writes ReLU6 and `clamp` alike. At a bound, where black and
  # white pixels lie, it passes the gradient that `hardtanh` would hide from attacks.
  "clip_layer": _ops.clamp,
  "elu": _elu,
  "gelu": _gelu,
  "hardsigmoid": _hardsigmoid,
  "hardswish": lambda x: x * _hardsigmoid(x),
  "hardtanh": _hardtanh,
  "leaky_relu": _leaky_relu,
  "relu6": functools.partial(_hardtanh, min_val=0, max_val=6),
  "softplus": _softplus,
  "tanh": jnp.tanh,
}
_PRODUCTS: dict[str, Operator] = {
  **dict.fromkeys(("mm", "bmm"), lambda x, mat2: x @ mat2),
  "addmm": lambda x, mat1, mat2, beta=1, alpha=1: beta * x + alpha * (mat1 @ mat2),
  "linear": lambda x, weight, bias=None: _affine(x @ weight.T, bias=bias),
  "matmul": lambda x, other: x @ other,
}
_NORMS: dict[str, Operator] = {
  "batch_norm": _batch_norm,
  "_native_batch_norm_legit": _batch_norm,
  "_native_batch_norm_legit_no_training": _batch_norm,
  "group_norm": _group_norm,
  "native_group_norm": _group_norm,
  "instance_norm": _instance_norm,
  "layer_norm": _layer_norm,
  "native_layer_norm": _layer_norm,
  "local_response_norm": _local_response_norm,
  "rms_norm": _rms_norm,
}
_BY_KIND: dict[str, dict[str, Operator]] = {
  "conv": dict.fromkeys(("conv2d", "convolution"), _conv),
  "dense": {name: _ops.in_order(f) for name, f in _PRODUCTS.items()},
  "norm": _NORMS,
  "pool": _pooling.LAYERS,
  "activation": {
    **{name: _ops.pointwise(f) for name, f in _ACTIVATIONS.items()},
    "prelu": _prelu,
  },
}
KINDS = {name: kind for kind, table in _BY_KIND.items() for name in table}
TABLE: dict[str, Operator] = {
  **{name: f for table in _BY_KIND.values() for name, f in table.items()},
  **{name: lambda x, p, train: x for name in DROPOUTS},
  **_pooling.ON_ROWS,
  "conv1d": _conv,
  "scaled_dot_product_attention": _ops.in_order(_attention),
}
