"""Flax NNX layers on the fast convolutions, and the record of one pass."""

from collections.abc import Callable

import jax
from flax import nnx

from twinfuzz_jax import kernels

_HE = nnx.initializers.he_normal()


class Pass:
  """Goes through an architecture's call: the mode in, each layer's output out."""

  def __init__(self, key: jax.Array | None) -> None:
    self.training = key is not None
    self.key = key
    self.records: list[tuple[str, jax.Array, nnx.Module | None]] = []

  def record(
    self, kind: str, x: jax.Array, module: nnx.Module | None = None
  ) -> jax.Array:
    """Notes a layer's output, and the module that holds its weights."""
    self.records.append((kind, x, module))
    return x


class Conv(nnx.Module):
  """A convolution on `kernels.conv`."""

  def __init__(
    self,
    channels: int,
    filters: int,
    size: int,
    *,
    rngs: nnx.Rngs,
    stride: int = 1,
    use_bias: bool = True,
    init: Callable[..., jax.Array] = _HE,
  ) -> None:
    self.kernel = nnx.Param(init(rngs.params(), (size, size, channels, filters)))
    self.bias = nnx.Param(jax.numpy.zeros(filters)) if use_bias else None
    self.stride = stride

  def __call__(self, x: jax.Array) -> jax.Array:
    y = kernels.conv(x, self.kernel[...], strides=(self.stride, self.stride))
    return y if self.bias is None else y + self.bias[...]


class ConvPool(Conv):
  """Convolution, ReLU and 2x2 max pooling on the fused kernel."""

  def pooled(self, x: jax.Array, run: Pass) -> jax.Array:
    assert self.bias is not None
    # The fused kernel never stores this; it is computed only if someone reads it.
    run.record("conv", nnx.relu(self(x)), self)
    return run.record(
      "pool", kernels.conv_relu_pool(x, self.kernel[...], self.bias[...])
    )


class ConvNorm(nnx.Module):
  """A convolution followed by batch normalisation."""

  def __init__(
    self, channels: int, filters: int, size: int, *, rngs: nnx.Rngs, stride: int = 1
  ) -> None:
    self.conv = Conv(channels, filters, size, stride=stride, use_bias=False, rngs=rngs)
    self.norm = nnx.BatchNorm(filters, momentum=0.9, rngs=rngs)

  def __call__(self, x: jax.Array, run: Pass) -> jax.Array:
    x = run.record("conv", self.conv(x), self.conv)
    x = self.norm(x, use_running_average=not run.training)
    return run.record("norm", x, self.norm)
