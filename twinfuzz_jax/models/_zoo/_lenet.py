"""LeNet-1, -4 and -5 as DeepXplore defines them: same padding, ReLU, max pooling."""

import itertools

import jax
from flax import nnx

from twinfuzz_jax.models._zoo import _blocks

_GLOROT = nnx.initializers.glorot_uniform()


class LeNet(nnx.Module):
  """Two 5x5 convolutions with pooling, then dense layers."""

  def __init__(
    self,
    input_shape: tuple[int, ...],
    num_classes: int,
    *,
    filters: tuple[int, int],
    hidden: tuple[int, ...],
    rngs: nnx.Rngs,
  ) -> None:
    height, width, channels = input_shape
    _blocks.check_size("A LeNet", input_shape, 4)
    self.conv1 = _blocks.ConvPool(channels, filters[0], 5, init=_GLOROT, rngs=rngs)
    self.conv2 = _blocks.ConvPool(*filters, 5, init=_GLOROT, rngs=rngs)
    widths = ((height // 4) * (width // 4) * filters[1], *hidden)
    self.hidden = nnx.List(
      nnx.Linear(*sizes, kernel_init=_GLOROT, rngs=rngs)
      for sizes in itertools.pairwise(widths)
    )
    self.head = nnx.Linear(widths[-1], num_classes, kernel_init=_GLOROT, rngs=rngs)

  def __call__(self, x: jax.Array, run: _blocks.Pass) -> jax.Array:
    x = self.conv2.pooled(self.conv1.pooled(x, run), run)
    x = jax.lax.collapse(x, 1)
    for dense in self.hidden:
      x = run.record("dense", nnx.relu(dense(x)), dense)
    return run.record("dense", self.head(x), self.head)
