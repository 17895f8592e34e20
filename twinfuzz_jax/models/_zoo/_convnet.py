"""A network for small images with the capacity that robustness needs."""

import jax
import jax.numpy as jnp
from flax import nnx

from twinfuzz_jax.models._zoo import _blocks

_SEGMENTS = 20
_LEAST_SLOPE = 0.1


class ToneCurve(nnx.Module):
  """A learnt curve that every pixel goes through: piecewise linear, from 0 to 1.

  Hardening makes it flat at the grey levels that most pixels have, so that a small
  change to them does little. It never becomes quite flat, which would hide the
  gradient from attacks.
  """

  def __init__(self) -> None:
    self.bias = nnx.Param(jnp.zeros(_SEGMENTS))  # The logits of the segments' rises.

  def rises(self) -> jax.Array:
    learnt = jax.nn.softmax(self.bias[...])
    return (1 - _LEAST_SLOPE) * learnt + _LEAST_SLOPE / _SEGMENTS

  def __call__(self, x: jax.Array) -> jax.Array:
    rises = self.rises()
    intercepts = rises.cumsum() - rises * jnp.arange(1, _SEGMENTS + 1)
    segment = jnp.clip((x * _SEGMENTS).astype(int), 0, _SEGMENTS - 1)

    def of_segment(table: jax.Array) -> jax.Array:
      return table.at[segment].get(mode="promise_in_bounds")

    return of_segment(intercepts) + of_segment(rises) * _SEGMENTS * x


class ConvNet4(nnx.Module):
  """Four convolutions, three of them pooled, and two dense layers.

  Its widths are multiples of 16, which fill the vectors of the C++ kernels. It has no
  BatchNorm, so training can split a batch into chunks that fit the cache.
  """

  def __init__(
    self,
    input_shape: tuple[int, ...],
    num_classes: int,
    *,
    rngs: nnx.Rngs,
    tone: bool = False,
  ) -> None:
    height, width, channels = input_shape
    _blocks.check_size("convnet4", input_shape, 8)
    self.tone = ToneCurve() if tone else None
    self.conv1 = _blocks.ConvPool(channels, 32, 5, rngs=rngs)
    self.conv2 = _blocks.ConvPool(32, 32, 3, rngs=rngs)
    self.conv3 = _blocks.Conv(32, 64, 3, rngs=rngs)
    self.conv4 = _blocks.ConvPool(64, 64, 3, rngs=rngs)
    self.hidden = nnx.Linear((height // 8) * (width // 8) * 64, 128, rngs=rngs)
    self.head = nnx.Linear(128, num_classes, rngs=rngs)

  def __call__(self, x: jax.Array, run: _blocks.Pass) -> jax.Array:
    x = self.tone(x) if self.tone else x
    x = self.conv2.pooled(self.conv1.pooled(x, run), run)
    x = run.record("conv", nnx.relu(self.conv3(x)), self.conv3)
    x = jax.lax.collapse(self.conv4.pooled(x, run), 1)
    x = run.record("dense", nnx.relu(self.hidden(x)), self.hidden)
    return run.record("dense", self.head(x), self.head)
