"""VGG-16 and -19 (Simonyan and Zisserman, 2015)."""

import jax
from flax import nnx

from twinfuzz_jax import kernels
from twinfuzz_jax.models._zoo import _blocks

_FILTERS = (64, 128, 256, 512, 512)
_HIDDEN = 4096


class VGG(nnx.Module):
  """Five stages of 3x3 convolutions and a pooling, then three dense layers.

  The `small` form adds BatchNorm to every hidden layer, as is usual on CIFAR-10.
  Pooling rounds odd sizes up, so that 28 pixels survive five halvings.
  """

  def __init__(
    self,
    input_shape: tuple[int, ...],
    num_classes: int,
    *,
    depths: tuple[int, ...],
    small: bool,
    rngs: nnx.Rngs,
  ) -> None:
    height, width, channels = input_shape
    layer = _blocks.ConvNorm if small else _blocks.Conv
    self.stages: nnx.List = nnx.List()
    for depth, filters in zip(depths, _FILTERS, strict=True):
      inputs = [channels] + [filters] * (depth - 1)
      self.stages.append(nnx.List(layer(n, filters, 3, rngs=rngs) for n in inputs))
      height, width, channels = -(-height // 2), -(-width // 2), filters
    self.hidden = nnx.List(
      nnx.Linear(n, _HIDDEN, rngs=rngs) for n in (height * width * channels, _HIDDEN)
    )
    self.norms = nnx.List(
      _blocks.NormRelu(_HIDDEN, rngs) for _ in range(2 if small else 0)
    )
    self.head = nnx.Linear(_HIDDEN, num_classes, rngs=rngs)

  def __call__(self, x: jax.Array, run: _blocks.Pass) -> jax.Array:
    for stage in self.stages:
      for conv in stage:
        if isinstance(conv, _blocks.ConvNorm):
          x = conv.relu(x, run)
        else:
          x = run.record("conv", nnx.relu(conv(x)), conv)
      x = run.record("pool", kernels.max_pool(x, (2, 2), (2, 2), "SAME"))
    x = jax.lax.collapse(x, 1)
    for i, dense in enumerate(self.hidden):
      if self.norms:
        x = self.norms[i](run.record("dense", dense(x), dense), run)
      else:
        x = run.record("dense", nnx.relu(dense(x)), dense)
      x = run.dropout(x, 0.5)
    return run.record("dense", self.head(x), self.head)
