"""The Vision Transformer (Dosovitskiy et al., 2021), with a class token."""

import jax
import jax.numpy as jnp
from flax import nnx

from twinfuzz_jax.models._zoo import _blocks


def patch_size(side: int) -> int:
  """The paper's 16, or less where that would leave only a few tokens."""
  return 4 if side <= 48 else 8 if side <= 112 else 16


def grid(input_shape: tuple[int, ...], patch: int) -> tuple[int, int]:
  """The rows and columns of patches that cover an image."""
  return -(-input_shape[0] // patch), -(-input_shape[1] // patch)


class Patches(nnx.Module):
  """A convolution whose stride is its size, as one matrix product."""

  def __init__(self, channels: int, width: int, patch: int, rngs: nnx.Rngs) -> None:
    init = nnx.initializers.lecun_normal()
    self.kernel = nnx.Param(init(rngs.params(), (patch, patch, channels, width)))
    self.bias = nnx.Param(jnp.zeros(width))

  def __call__(self, x: jax.Array) -> jax.Array:
    patch, _, channels, _ = self.kernel.shape
    rows, cols = grid(x.shape[1:], patch)
    spare = (0, -x.shape[1] % patch), (0, -x.shape[2] % patch)
    x = jnp.pad(x, ((0, 0), *spare, (0, 0)))
    x = x.reshape(len(x), rows, patch, cols, patch, channels).swapaxes(2, 3)
    kernel = jax.lax.collapse(self.kernel[...], 0, 3)
    return jax.lax.collapse(x, 3) @ kernel + self.bias[...]


def _layer_norm(width: int, epsilon: float, rngs: nnx.Rngs) -> nnx.LayerNorm:
  # The one-pass variance loses digits on the huge outliers of trained ViTs.
  return nnx.LayerNorm(width, epsilon=epsilon, use_fast_variance=False, rngs=rngs)


class Block(nnx.Module):
  """Self-attention, then a perceptron, each after a norm and around a shortcut."""

  def __init__(
    self, width: int, heads: int, hidden: int, epsilon: float, rngs: nnx.Rngs
  ) -> None:
    self.heads = heads
    self.before = _layer_norm(width, epsilon, rngs)
    self.query, self.key, self.value, self.mix = (
      nnx.Linear(width, width, rngs=rngs) for _ in range(4)
    )
    self.after = _layer_norm(width, epsilon, rngs)
    self.expand = nnx.Linear(width, hidden, rngs=rngs)
    self.reduce = nnx.Linear(hidden, width, rngs=rngs)

  def __call__(self, x: jax.Array, run: _blocks.Pass) -> jax.Array:
    y = run.record("norm", self.before(x), self.before)
    query, key, value = (
      run.record("dense", dense(y), dense).reshape(*y.shape[:2], self.heads, -1)
      for dense in (self.query, self.key, self.value)
    )
    scores = jnp.einsum("bqhd,bkhd->bhqk", query * query.shape[-1] ** -0.5, key)
    y = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), value)
    y = run.record("other", y.reshape(x.shape))
    x = run.record("merge", x + run.record("dense", self.mix(y), self.mix))
    y = run.record("norm", self.after(x), self.after)
    y = run.record("dense", nnx.gelu(self.expand(y), approximate=False), self.expand)
    return run.record("merge", x + run.record("dense", self.reduce(y), self.reduce))


class ViT(nnx.Module):
  """Images whose sides are no multiple of the patch are padded with zeros."""

  def __init__(
    self,
    input_shape: tuple[int, ...],
    num_classes: int,
    *,
    patch: int,
    width: int,
    heads: int,
    hidden: int,
    depth: int = 12,
    epsilon: float = 1e-6,
    rngs: nnx.Rngs,
  ) -> None:
    rows, cols = grid(input_shape, patch)
    self.patches = Patches(input_shape[-1], width, patch, rngs)
    self.token = nnx.Param(jnp.zeros((1, 1, width)))
    self.positions = nnx.Param(jnp.zeros((1, 1 + rows * cols, width)))
    self.blocks = nnx.List(
      Block(width, heads, hidden, epsilon, rngs) for _ in range(depth)
    )
    self.norm = _layer_norm(width, epsilon, rngs)
    self.head = nnx.Linear(width, num_classes, rngs=rngs)

  def __call__(self, x: jax.Array, run: _blocks.Pass) -> jax.Array:
    x = jax.lax.collapse(run.record("conv", self.patches(x), self.patches), 1, 3)
    token = jnp.broadcast_to(self.token[...], (len(x), 1, x.shape[-1]))
    x = jnp.concatenate([token, x], 1) + self.positions[...]
    for block in self.blocks:
      x = block(x, run)
    x = run.record("norm", self.norm(x[:, 0]), self.norm)
    return run.record("dense", self.head(x), self.head)
