"""ResNets (He et al., 2016), with projection shortcuts where the shape changes."""

import functools
import itertools
from collections.abc import Callable

import jax
from flax import nnx

from twinfuzz_jax import kernels
from twinfuzz_jax.models._zoo import _blocks


def _centred(size: int) -> kernels.Padding:
  """PyTorch's padding. At stride 2, "SAME" would shift pretrained kernels."""
  return ((size // 2, size // 2),) * 2


_ONE_PIXEL = _centred(3)


def _shortcut(
  channels: int, filters: int, stride: int, rngs: nnx.Rngs
) -> _blocks.ConvNorm | None:
  if (channels, stride) == (filters, 1):
    return None
  return _blocks.ConvNorm(channels, filters, 1, stride=stride, rngs=rngs)


class BasicBlock(nnx.Module):
  """Two 3x3 convolutions around a shortcut."""

  def __init__(
    self,
    channels: int,
    filters: int,
    stride: int,
    rngs: nnx.Rngs,
    padding: kernels.Padding = _ONE_PIXEL,
  ) -> None:
    self.first = _blocks.ConvNorm(
      channels, filters, 3, stride=stride, padding=padding, rngs=rngs
    )
    self.second = _blocks.ConvNorm(filters, filters, 3, rngs=rngs)
    self.shortcut = _shortcut(channels, filters, stride, rngs)

  def __call__(self, x: jax.Array, run: _blocks.Pass) -> jax.Array:
    y = self.second(self.first.relu(x, run), run)
    if self.shortcut is not None:
      x = self.shortcut(x, run)
    return run.record("merge", nnx.relu(x + y))


class Bottleneck(nnx.Module):
  """1x1, 3x3 and 1x1 convolutions around a shortcut. The 3x3 has the stride."""

  def __init__(self, channels: int, filters: int, stride: int, rngs: nnx.Rngs) -> None:
    narrow = filters // 4
    self.first = _blocks.ConvNorm(channels, narrow, 1, rngs=rngs)
    self.second = _blocks.ConvNorm(
      narrow, narrow, 3, stride=stride, padding=_ONE_PIXEL, rngs=rngs
    )
    self.third = _blocks.ConvNorm(narrow, filters, 1, rngs=rngs)
    self.shortcut = _shortcut(channels, filters, stride, rngs)

  def __call__(self, x: jax.Array, run: _blocks.Pass) -> jax.Array:
    y = self.third(self.second.relu(self.first.relu(x, run), run), run)
    if self.shortcut is not None:
      x = self.shortcut(x, run)
    return run.record("merge", nnx.relu(x + y))


class PreActivation(nnx.Module):
  """The bottleneck of version 2: norm and ReLU come before each convolution."""

  def __init__(self, channels: int, filters: int, stride: int, rngs: nnx.Rngs) -> None:
    narrow = filters // 4
    self.before = _blocks.NormRelu(channels, rngs)
    self.first = _blocks.ConvNorm(channels, narrow, 1, rngs=rngs)
    self.second = _blocks.ConvNorm(
      narrow, narrow, 3, stride=stride, padding=_ONE_PIXEL, rngs=rngs
    )
    self.third = _blocks.Conv(narrow, filters, 1, use_bias=False, rngs=rngs)
    self.shortcut = (
      None
      if (channels, stride) == (filters, 1)
      else _blocks.Conv(channels, filters, 1, stride=stride, use_bias=False, rngs=rngs)
    )

  def __call__(self, x: jax.Array, run: _blocks.Pass) -> jax.Array:
    y = self.before(x, run)
    if self.shortcut is not None:
      x = run.record("conv", self.shortcut(y), self.shortcut)
    y = self.second.relu(self.first.relu(y, run), run)
    return run.record("merge", x + run.record("conv", self.third(y), self.third))


class ResNet(nnx.Module):
  """The ImageNet ResNets: a stem, then four stages that each double the width.

  The `small` stem is one 3x3 convolution; the published one divides the size by 4.
  """

  def __init__(
    self,
    input_shape: tuple[int, ...],
    num_classes: int,
    *,
    block: Callable[[int, int, int, nnx.Rngs], nnx.Module],
    depths: tuple[int, ...],
    width: int,
    small: bool,
    rngs: nnx.Rngs,
  ) -> None:
    self.small = small
    size, stride = (3, 1) if small else (7, 2)
    channels = 64
    stem = functools.partial(_blocks.Conv, use_bias=False)
    self.stem = (stem if block is PreActivation else _blocks.ConvNorm)(
      input_shape[-1], channels, size, stride=stride, padding=_centred(size), rngs=rngs
    )
    self.stages: nnx.List = nnx.List()
    for i, depth in enumerate(depths):
      filters = width * 2**i
      first = block(channels, filters, 2 if i else 1, rngs)
      rest = [block(filters, filters, 1, rngs) for _ in range(depth - 1)]
      self.stages.append(nnx.List([first, *rest]))
      channels = filters
    self.last = _blocks.NormRelu(channels, rngs) if block is PreActivation else None
    self.head = nnx.Linear(channels, num_classes, rngs=rngs)

  def __call__(self, x: jax.Array, run: _blocks.Pass) -> jax.Array:
    if isinstance(self.stem, _blocks.ConvNorm):
      x = self.stem.relu(x, run)
    else:
      x = run.record("conv", self.stem(x), self.stem)
    if not self.small:
      x = run.record("pool", kernels.max_pool(x, (3, 3), (2, 2), _ONE_PIXEL))
    for block in itertools.chain(*self.stages):
      x = block(x, run)
    if self.last is not None:
      x = self.last(x, run)
    x = run.record("pool", x.mean((1, 2)))
    return run.record("dense", self.head(x), self.head)


class ResNet20(nnx.Module):
  """Three stages of three blocks, with 16, 32 and 64 filters."""

  def __init__(
    self, input_shape: tuple[int, ...], num_classes: int, *, rngs: nnx.Rngs
  ) -> None:
    self.stem = _blocks.ConvNorm(input_shape[-1], 16, 3, rngs=rngs)
    widths = [16] * 4 + [32] * 3 + [64] * 3
    self.blocks = nnx.List(
      BasicBlock(before, after, after // before, rngs, "SAME")
      for before, after in itertools.pairwise(widths)
    )
    self.head = nnx.Linear(widths[-1], num_classes, rngs=rngs)

  def __call__(self, x: jax.Array, run: _blocks.Pass) -> jax.Array:
    x = self.stem.relu(x, run)
    for block in self.blocks:
      x = block(x, run)
    x = run.record("pool", x.mean((1, 2)))
    return run.record("dense", self.head(x), self.head)
