"""ResNet-20 (He et al., 2016), with projection shortcuts where the shape changes."""

import jax
from flax import nnx

from twinfuzz_jax.models import _blocks


class BasicBlock(nnx.Module):
  """Two 3x3 convolutions around a shortcut."""

  def __init__(self, channels: int, filters: int, stride: int, rngs: nnx.Rngs) -> None:
    self.first = _blocks.ConvNorm(channels, filters, 3, stride=stride, rngs=rngs)
    self.second = _blocks.ConvNorm(filters, filters, 3, rngs=rngs)
    self.shortcut = (
      None
      if (channels, stride) == (filters, 1)
      else _blocks.ConvNorm(channels, filters, 1, stride=stride, rngs=rngs)
    )

  def __call__(self, x: jax.Array, run: _blocks.Pass) -> jax.Array:
    y = run.record("activation", nnx.relu(self.first(x, run)))
    y = self.second(y, run)
    if self.shortcut is not None:
      x = self.shortcut(x, run)
    return run.record("merge", nnx.relu(x + y))


class ResNet20(nnx.Module):
  """Three stages of three blocks, with 16, 32 and 64 filters."""

  def __init__(
    self, input_shape: tuple[int, ...], num_classes: int, *, rngs: nnx.Rngs
  ) -> None:
    self.stem = _blocks.ConvNorm(input_shape[-1], 16, 3, rngs=rngs)
    widths = [16] * 4 + [32] * 3 + [64] * 3
    self.blocks = nnx.List(
      BasicBlock(before, after, after // before, rngs)
      for before, after in zip(widths, widths[1:], strict=False)
    )
    self.head = nnx.Linear(widths[-1], num_classes, rngs=rngs)

  def __call__(self, x: jax.Array, run: _blocks.Pass) -> jax.Array:
    x = run.record("activation", nnx.relu(self.stem(x, run)))
    for block in self.blocks:
      x = block(x, run)
    x = run.record("pool", x.mean((1, 2)))
    return run.record("dense", self.head(x), self.head)
