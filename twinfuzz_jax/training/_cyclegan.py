"""CAGFuzz's CycleGAN: two U-Net generators, and two patch discriminators.

Zhu et al., "Unpaired Image-to-Image Translation using Cycle-Consistent Adversarial
Networks", 2017.
"""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from twinfuzz_jax import _errors, models

Weights = dict[str, jax.Array]

_MULTIPLE = 16  # Four halvings.


class _Block(nnx.Module):
  """A 4x4 convolution that halves the image, or one after doubling it."""

  def __init__(
    self, sizes: tuple[int, int], *, up: bool, norm: bool = True, rngs: nnx.Rngs
  ) -> None:
    self.conv, self.up = models.Conv(*sizes, 4, stride=1 if up else 2, rngs=rngs), up
    self.scale = nnx.Param(jnp.ones(())) if norm else None
    self.bias = nnx.Param(jnp.zeros(())) if norm else None

  def __call__(self, x: jax.Array) -> jax.Array:
    x = (
      nnx.relu(self.conv(_doubled(x))) if self.up else nnx.leaky_relu(self.conv(x), 0.2)
    )
    if self.scale is None or self.bias is None:
      return x
    x -= x.mean((1, 2, 3), keepdims=True)
    spread = jnp.sqrt(jnp.square(x).mean((1, 2, 3), keepdims=True) + 1e-12)
    return x * (self.scale[...] / (spread + 1e-3)) + self.bias[...]


def _doubled(x: jax.Array) -> jax.Array:
  return x.repeat(2, 1).repeat(2, 2)


class Generator(nnx.Module):
  def __init__(self, channels: int, width: int, rngs: nnx.Rngs) -> None:
    downs = itertools.pairwise((channels, width, 2 * width, 4 * width, 8 * width))
    ups = [(8 * width, 4 * width), (8 * width, 2 * width), (4 * width, width)]
    self.down = nnx.List(_Block(sizes, up=False, rngs=rngs) for sizes in downs)
    self.up = nnx.List(_Block(sizes, up=True, rngs=rngs) for sizes in ups)
    self.last = models.Conv(2 * width, channels, 4, rngs=rngs)

  def __call__(self, x: jax.Array) -> jax.Array:
    skips = [x := block(x) for block in self.down]
    for block, skip in zip(self.up, skips[-2::-1], strict=True):
      x = jnp.concatenate([block(x), skip], -1)
    return jnp.tanh(self.last(_doubled(x)))


class Discriminator(nnx.Module):
  def __init__(self, channels: int, width: int, rngs: nnx.Rngs) -> None:
    sizes = itertools.pairwise((channels, 2 * width, 4 * width, 8 * width, 16 * width))
    self.blocks = nnx.List(
      _Block(pair, up=False, norm=i > 0, rngs=rngs) for i, pair in enumerate(sizes)
    )
    self.last = models.Conv(16 * width, 1, 4, rngs=rngs)

  def __call__(self, x: jax.Array) -> jax.Array:
    for block in self.blocks:
      x = block(x)
    return self.last(x)


Kind = type[Generator] | type[Discriminator]


@functools.cache
def _structure(kind: Kind, channels: int, width: int) -> tuple[Any, Any]:
  return nnx.split(nnx.eval_shape(lambda: kind(channels, width, nnx.Rngs(0))))


@dataclasses.dataclass(frozen=True)
class CycleGAN:
  """The networks as pure functions. Each weight stacks the two directions' arrays."""

  width: int
  size: int | None  # The side to resize images to; with None they are only padded.

  def __post_init__(self) -> None:
    _errors.check_number("gan_width", self.width, 1, 256, whole=True)
    if self.size is not None:
      _errors.check_number("gan_size", self.size, _MULTIPLE, 1024, whole=True)

  def init(self, kind: Kind, channels: int, seed: int) -> Weights:
    shapes = models.nnx_arrays(_structure(kind, channels, self.width)[1], nnx.Param)
    pair = (models.draw_weights(shapes, seed + i) for i in range(2))
    return jax.tree.map(lambda *both: jnp.stack(both), *pair)

  def run(
    self, kind: Kind, weights: Weights, which: int, images: jax.Array
  ) -> jax.Array:
    own = {name: both[which] for name, both in weights.items()}
    return models.nnx_filled(*_structure(kind, images.shape[-1], self.width), own)(
      images
    )

  def prepare(self, image: jax.Array) -> jax.Array:
    """An image as the networks take it: resized, padded, and in [-1, 1]."""
    if self.size:
      image = jax.image.resize(image, (self.size, self.size, image.shape[2]), "linear")
    pads = [(0, -side % _MULTIPLE) for side in image.shape[:2]]
    return 2 * jnp.pad(image, [*pads, (0, 0)], "edge") - 1

  def there(self, generators: Weights, image: jax.Array) -> jax.Array:
    return self.run(Generator, generators, 0, self.prepare(image)[None])[0]

  def back(
    self, generators: Weights, there: jax.Array, shape: tuple[int, ...]
  ) -> jax.Array:
    image = (self.run(Generator, generators, 1, there[None])[0] + 1) / 2
    image = image[: self.size or shape[0], : self.size or shape[1]]
    return jax.image.resize(image, shape, "linear")
