"""Convolution and pooling, with derivatives of any order and a C++ kernel for CPUs."""

from twinfuzz_jax.kernels._conv._dense import Padding, Pair, conv, explicit_padding
from twinfuzz_jax.kernels._conv._fused import conv_relu_pool
from twinfuzz_jax.kernels._conv._grouped import grouped_conv
from twinfuzz_jax.kernels._conv._native import kernel_path
from twinfuzz_jax.kernels._conv._pooling import max_pool, sum_pool

__all__ = [
  "Padding",
  "Pair",
  "conv",
  "conv_relu_pool",
  "explicit_padding",
  "grouped_conv",
  "kernel_path",
  "max_pool",
  "sum_pool",
]
