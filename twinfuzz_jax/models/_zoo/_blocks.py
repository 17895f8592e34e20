"""Flax NNX layers on the fast convolutions, and the record of one pass."""

from collections.abc import Callable

import jax
from flax import nnx

from twinfuzz_jax import _errors, kernels
from twinfuzz_jax.kernels import Padding

_HE = nnx.initializers.he_normal()


def check_size(model: str, input_shape: tuple[int, ...], least: int) -> None:
  height, width, _ = input_shape
  if min(height, width) < least:
    raise _errors.InputError(
      f"{model} needs images of {least}x{least} pixels or more, not {height}x{width}. "
      f"Give `image_size=({least}, {least})`, or choose another architecture."
    )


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

  def dropout(self, x: jax.Array, rate: float) -> jax.Array:
    if self.key is None:
      return x
    key = jax.random.fold_in(self.key, len(self.records))
    return x * jax.random.bernoulli(key, 1 - rate, x.shape) / (1 - rate)


class Conv(nnx.Module):
  """A convolution on `kernels.conv`."""

  def __init__(
    self,
    channels: int,
    filters: int,
    size: int | tuple[int, int],
    *,
    rngs: nnx.Rngs,
    stride: int = 1,
    padding: Padding = "SAME",
    use_bias: bool = True,
    init: Callable[..., jax.Array] = _HE,
  ) -> None:
    window = (size, size) if isinstance(size, int) else size
    self.kernel = nnx.Param(init(rngs.params(), (*window, channels, filters)))
    self.bias = nnx.Param(jax.numpy.zeros(filters)) if use_bias else None
    self.strides, self.padding = (stride, stride), padding

  def __call__(self, x: jax.Array) -> jax.Array:
    y = kernels.conv(x, self.kernel[...], strides=self.strides, padding=self.padding)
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
    self,
    channels: int,
    filters: int,
    size: int | tuple[int, int],
    *,
    rngs: nnx.Rngs,
    stride: int = 1,
    padding: Padding = "SAME",
    epsilon: float = 1e-5,
  ) -> None:
    self.conv = Conv(
      channels, filters, size, stride=stride, padding=padding, use_bias=False, rngs=rngs
    )
    self.norm = nnx.BatchNorm(filters, momentum=0.9, epsilon=epsilon, rngs=rngs)

  def __call__(self, x: jax.Array, run: Pass) -> jax.Array:
    x = run.record("conv", self.conv(x), self.conv)
    x = self.norm(x, use_running_average=not run.training)
    return run.record("norm", x, self.norm)

  def relu(self, x: jax.Array, run: Pass) -> jax.Array:
    return run.record("activation", nnx.relu(self(x, run)))


class NormRelu(nnx.Module):
  """Batch normalisation, then ReLU."""

  def __init__(self, channels: int, rngs: nnx.Rngs) -> None:
    self.norm = nnx.BatchNorm(channels, momentum=0.9, rngs=rngs)

  def __call__(self, x: jax.Array, run: Pass) -> jax.Array:
    x = self.norm(x, use_running_average=not run.training)
    return run.record("activation", nnx.relu(run.record("norm", x, self.norm)))
