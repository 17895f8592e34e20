"""A network for small images with the capacity that robustness needs."""

import jax
from flax import nnx

from twinfuzz_jax.models._zoo import _blocks


class ConvNet4(nnx.Module):
  """Four convolutions, three of them pooled, and two dense layers.

  Its widths are multiples of 16, which fill the vectors of the C++ kernels. It has no
  BatchNorm, so training can split a batch into chunks that fit the cache.
  """

  def __init__(
    self, input_shape: tuple[int, ...], num_classes: int, *, rngs: nnx.Rngs
  ) -> None:
    height, width, channels = input_shape
    _blocks.check_size("convnet4", input_shape, 8)
    self.conv1 = _blocks.ConvPool(channels, 32, 5, rngs=rngs)
    self.conv2 = _blocks.ConvPool(32, 32, 3, rngs=rngs)
    self.conv3 = _blocks.Conv(32, 64, 3, rngs=rngs)
    self.conv4 = _blocks.ConvPool(64, 64, 3, rngs=rngs)
    self.hidden = nnx.Linear((height // 8) * (width // 8) * 64, 128, rngs=rngs)
    self.head = nnx.Linear(128, num_classes, rngs=rngs)

  def __call__(self, x: jax.Array, run: _blocks.Pass) -> jax.Array:
    x = self.conv2.pooled(self.conv1.pooled(x, run), run)
    x = run.record("conv", nnx.relu(self.conv3(x)), self.conv3)
    x = jax.lax.collapse(self.conv4.pooled(x, run), 1)
    x = run.record("dense", nnx.relu(self.hidden(x)), self.hidden)
    return run.record("dense", self.head(x), self.head)
