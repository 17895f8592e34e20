"""Loads the C++ kernel, where it was built."""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Sequence

import jax
import numpy as np

from twinfuzz_jax import _errors
from twinfuzz_jax._runtime import _devices, _progress

PLAIN = "plain"


@functools.cache
def load() -> str:
  """Registers the kernel with XLA; returns its instruction set, or `PLAIN`."""
  wanted = os.environ.get("TWINFUZZ_KERNEL", "")
  if wanted == PLAIN:
    return PLAIN
  spec = importlib.util.find_spec("twinfuzz_jax.kernels._cpu")
  if spec is None:
    _progress.log.warning(
      "The CPU kernel was not built, so convolutions run up to several times slower. "
      "Install a C++17 compiler, then reinstall twinfuzz_jax with pip's --no-cache-dir."
    )
    return PLAIN
  library = ctypes.CDLL(spec.origin)
  library.twinfuzz_select.restype = ctypes.c_char_p
  selected = library.twinfuzz_select(wanted.encode())
  if selected is None:
    raise _errors.InputError(
      f"TWINFUZZ_KERNEL={wanted} cannot run on this processor. Unset it, or choose "
      "avx512, avx2, portable or plain."
    )
  for name in ("twinfuzz_conv", "twinfuzz_forward", "twinfuzz_linear"):
    handler = jax.ffi.pycapsule(getattr(library, name))
    jax.ffi.register_ffi_target(name, handler, platform="cpu")
  return selected.decode()


def takes(a: jax.Array) -> bool:
  """Whether the kernel is there, and serves arrays of this type."""
  return a.dtype == np.float32 and load() != PLAIN


def corner(padding: Sequence[tuple[int, int]]) -> dict[str, np.int32]:
  return {"top": np.int32(padding[0][0]), "left": np.int32(padding[1][0])}


def convolve(
  a: jax.Array,
  b: jax.Array,
  *,
  wanted: int,
  shape: tuple[int, ...],
  strides: tuple[int, int],
  padding: Sequence[tuple[int, int]],
) -> jax.Array:
  """A dense or depthwise convolution, or either gradient. It checks no bounds."""
  call = jax.ffi.ffi_call("twinfuzz_conv", jax.ShapeDtypeStruct(shape, a.dtype))
  numbers = {"wanted": wanted, "stride_h": strides[0], "stride_w": strides[1]}
  attributes = {name: np.int32(value) for name, value in numbers.items()}
  return call(a, b, **attributes, **corner(padding))


def kernel_path() -> str:
  """Which code runs the convolutions: avx512, avx2, portable or plain."""
  return load() if _devices.policy().kind == "cpu" else PLAIN
