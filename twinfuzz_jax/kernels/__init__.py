"""Pure, batched building blocks.

Images are `[B, H, W, C]` floats in [0, 1]; every kernel but the convolutions
also takes a single `[H, W, C]` example. Norms and means are per image.
"""

from twinfuzz_jax._runtime._devices import use_all_cores
from twinfuzz_jax.kernels._budget import (
  Budget,
  distance,
  finite,
  length,
  mutate,
  project,
  steepest,
  to_bytes,
  uniform_in_ball,
)
from twinfuzz_jax.kernels._conv import (
  Padding,
  Pair,
  conv,
  conv_relu_pool,
  explicit_padding,
  grouped_conv,
  kernel_path,
  max_pool,
  sum_pool,
)
from twinfuzz_jax.kernels._coverage import cover, kmnc, nbc, nc, neurons, snac, tknc
from twinfuzz_jax.kernels._losses import (
  cross_entropy,
  entropy,
  fol,
  lib,
  log_odds,
  margin,
  slack,
  top_class,
)
from twinfuzz_jax.kernels._ssim import ssim

# The other names above serve this project's own layers, and may change.
__all__ = [
  "Budget",
  "conv",
  "conv_relu_pool",
  "cover",
  "cross_entropy",
  "distance",
  "entropy",
  "fol",
  "kernel_path",
  "kmnc",
  "lib",
  "log_odds",
  "margin",
  "mutate",
  "nbc",
  "nc",
  "neurons",
  "project",
  "snac",
  "ssim",
  "steepest",
  "tknc",
  "to_bytes",
  "use_all_cores",
]
