"""Convolution, bias, ReLU and 2x2 max pooling as one differentiable block.

The forward primitive also returns each output's winner. Given the winners the
block is trilinear, which yields every derivative. Float32 on a CPU runs the
C++ kernel; all else runs the plain forms here.
"""

import functools
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax._runtime import _chunks
from twinfuzz_jax._runtime import _jax_internals as internals
from twinfuzz_jax.kernels._conv import _dense, _native, _trilinear

_CLOSED = 4  # Winners 0 to 3 number a window's pixels, row by row.


def _convolve(x: jax.Array, w: jax.Array, **settings: Any) -> list[jax.Array]:
  """The convolution at each of the four pixels of every window."""
  full = _dense.plain(x, w, wanted=_trilinear.OUTPUT, shape=(), **settings)
  rows, cols = (n // 2 * 2 for n in full.shape[1:3])
  return [full[:, i:rows:2, j:cols:2] for i in (0, 1) for j in (0, 1)]


def _plain_forward(
  x: jax.Array,
  w: jax.Array,
  bias: jax.Array,
  *,
  shape: tuple[int, ...],
  **settings: Any,
) -> tuple[jax.Array, jax.Array]:
  best, *others = _convolve(x, w, **settings)
  winners = jnp.zeros(shape, jnp.uint8)
  for k, other in enumerate(others, start=1):
    winners = jnp.where(other > best, k, winners)
    best = jnp.maximum(best, other)
  best += bias
  return jnp.maximum(best, 0), jnp.where(best <= 0, _CLOSED, winners)


def _plain_linear(
  a: jax.Array,
  b: jax.Array,
  winners: jax.Array,
  *,
  wanted: int,
  shape: tuple[int, ...],
  **rest: Any,
) -> jax.Array:
  if wanted == _trilinear.OUTPUT:
    pixels = _convolve(a, b, **rest)
    return jnp.select([winners == k for k in range(4)], pixels)
  n, rows, cols, filters = b.shape
  places = jnp.arange(4, dtype=jnp.uint8).reshape(2, 1, 2, 1)
  full = jnp.where(winners[:, :, None, :, None] == places, b[:, :, None, :, None], 0)
  full = full.reshape(n, 2 * rows, 2 * cols, filters)
  return _dense.plain(a, full, wanted=wanted, shape=shape, **rest)


def _cpu_forward(*operands: jax.Array, shape: tuple[int, ...], **settings: Any) -> Any:
  if not _native.takes(operands[0]):
    return _plain_forward(*operands, shape=shape, **settings)
  results = [jax.ShapeDtypeStruct(shape, t) for t in (jnp.float32, jnp.uint8)]
  call = jax.ffi.ffi_call("twinfuzz_forward", results)
  return call(*operands, **_native.corner(settings["padding"]))


def _cpu_linear(
  *operands: jax.Array, wanted: int, shape: tuple[int, ...], **rest: Any
) -> jax.Array:
  if not _native.takes(operands[0]):
    return _plain_linear(*operands, wanted=wanted, shape=shape, **rest)
  call = jax.ffi.ffi_call("twinfuzz_linear", jax.ShapeDtypeStruct(shape, jnp.float32))
  return call(*operands, wanted=np.int32(wanted), **_native.corner(rest["padding"]))


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
  (x, w, _), (dx, dw, dbias) = primals, tangents
  y, winners = _forward_p.bind(*primals, **params)
  pick = functools.partial(_linear_p.bind, wanted=_trilinear.OUTPUT, **params)
  terms = []
  if not isinstance(dx, internals.Zero):
    terms.append(pick(dx, w, winners))
  if not isinstance(dw, internals.Zero):
    terms.append(pick(x, dw, winners))
  if not isinstance(dbias, internals.Zero):
    terms.append(jnp.where(winners == _CLOSED, 0, dbias))
  dy = _trilinear.total(terms, y)
  return (y, winners), (dy, internals.Zero(jax.typeof(winners).to_tangent_aval()))


def _batched(
  operands: Any, axes: Any, *, shape: tuple[int, ...], **rest: Any
) -> tuple[Any, Any]:
  def bind(x: jax.Array, *weights: jax.Array) -> Any:
    return _forward_p.bind(x, *weights, shape=(len(x), *shape[1:]), **rest)

  return _trilinear.batch(bind, operands, axes, (True, False, False)), (0, 0)


_linear_p = _trilinear.primitive("twinfuzz_winners", _plain_linear, _cpu_linear)
_forward_p = internals.Primitive("twinfuzz_conv_relu_pool")
_forward_p.multiple_results = True
_trilinear.define(_forward_p, _plain_forward, _cpu_forward)
_forward_p.def_abstract_eval(
  lambda x, *_, shape, **__: [
    x.update(shape=shape, dtype=np.dtype(t), weak_type=False)
    for t in (x.dtype, np.uint8)
  ]
)
internals.set_rules(_forward_p, jvp=_jvp, vmap=_batched)


def conv_relu_pool(
  images: jax.Array,
  kernel: jax.Array,
  bias: jax.Array,
  *,
  padding: _dense.Padding = "SAME",
) -> jax.Array:
  """`max_pool(relu(conv(images, kernel) + bias))`, at stride 1 with 2x2 pooling.

  Args:
    images: `[B, H, W, C]`.
    kernel: `[h, w, C, filters]`.
    bias: `[filters]`.
    padding: "SAME", "VALID", or the zeros before and after each spatial axis.

  Returns:
    `[B, H' // 2, W' // 2, filters]`. A tie's gradient goes to the first pixel.
  """
  chex.assert_rank([images, kernel, bias], [4, 4, 1])
  chex.assert_shape(kernel, (None, None, images.shape[3], len(bias)))
  padding = _dense.explicit_padding(padding, images.shape[1:3], kernel.shape[:2])
  sides = list(zip(images.shape[1:3], padding, kernel.shape[:2], strict=True))
  size = [(n + sum(p) - k + 1) // 2 for n, p, k in sides]
  # The C++ kernel trusts these bounds.
  if min(*size, *kernel.shape) < 1 or not all(
    0 <= min(p) <= max(p) < k for _, p, k in sides
  ):
    raise ValueError(
      f"Cannot pool images {images.shape} under a kernel {kernel.shape} with padding "
      f"{padding}: the output must not be empty, and each pad in [0, kernel size)."
    )
  dtype = jnp.result_type(images, kernel, bias, float)

  def bind(x: jax.Array, *weights: jax.Array) -> jax.Array:
    shape, precision = (len(x), *size, len(bias)), internals.matmul_precision()
    return _forward_p.bind(
      x, *weights, shape=shape, padding=padding, precision=precision
    )[0]

  return _chunks.by_device(
    bind, *(jnp.asarray(a, dtype) for a in (images, kernel, bias))
  )
