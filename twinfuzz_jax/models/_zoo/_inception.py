"""Inception-v3 (Szegedy et al., 2016), without the auxiliary classifier."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from twinfuzz_jax import kernels
from twinfuzz_jax.models._zoo import _blocks

MIN_SIDE = 75  # The published strides leave nothing of a smaller image.


class _Conv(NamedTuple):
  filters: int
  size: int | tuple[int, int] = 1
  stride: int = 1
  padding: str = "SAME"


class _Pool(NamedTuple):
  """3x3: the mean at stride 1, or the maximum at stride 2."""

  stride: int
  padding: str = "SAME"


# A step is a layer, or a list of branches to concatenate, each a list of steps.
_Step = _Conv | _Pool | Sequence[Sequence["_Step"]]


def _plan(small: bool) -> list[_Step]:
  """The whole network. For small images, the stem halves once, not three times."""
  edge = "SAME" if small else "VALID"
  mean, halve = _Pool(1), _Pool(2, edge)

  def down(filters: int) -> _Conv:
    return _Conv(filters, 3, 2, edge)

  def fine(pooled: int) -> _Step:
    return [
      [_Conv(64)],
      [_Conv(48), _Conv(64, 5)],
      [_Conv(64), _Conv(96, 3), _Conv(96, 3)],
      [mean, _Conv(pooled)],
    ]

  def middle(n: int) -> _Step:
    row, column = _Conv(n, (1, 7)), _Conv(n, (7, 1))
    return [
      [_Conv(192)],
      [_Conv(n), row, _Conv(192, (7, 1))],
      [_Conv(n), column, row, column, _Conv(192, (1, 7))],
      [mean, _Conv(192)],
    ]

  fork: _Step = [[_Conv(384, (1, 3))], [_Conv(384, (3, 1))]]
  coarse: _Step = [
    [_Conv(320)],
    [_Conv(384), fork],
    [_Conv(448), _Conv(384, 3), fork],
    [mean, _Conv(192)],
  ]
  return [
    _Conv(32, 3) if small else down(32),
    _Conv(32, 3, padding=edge),
    _Conv(64, 3),
    *([] if small else [halve]),
    _Conv(80),
    _Conv(192, 3, padding=edge),
    halve,
    *map(fine, (32, 64, 64)),
    [[down(384)], [_Conv(64), _Conv(96, 3), down(96)], [halve]],
    *map(middle, (128, 160, 160, 192)),
    [
      [_Conv(192), down(320)],
      [_Conv(192), _Conv(192, (1, 7)), _Conv(192, (7, 1)), down(192)],
      [halve],
    ],
    coarse,
    coarse,
  ]


class Chain(nnx.Module):
  """Runs steps in turn; `channels` is the width of its output."""

  def __init__(self, channels: int, plan: Sequence[_Step], rngs: nnx.Rngs) -> None:
    self.steps: nnx.List = nnx.List()
    for step in plan:
      if isinstance(step, _Conv):
        layer = _blocks.ConvNorm(channels, **step._asdict(), epsilon=1e-3, rngs=rngs)
        self.steps.append(layer)
        channels = step.filters
      elif isinstance(step, _Pool):
        self.steps.append(Pool(*step))
      else:
        branches = [Chain(channels, branch, rngs) for branch in step]
        self.steps.append(nnx.List(branches))
        channels = sum(branch.channels for branch in branches)
    self.channels: int = channels

  def __call__(self, x: jax.Array, run: _blocks.Pass) -> jax.Array:
    for step in self.steps:
      if isinstance(step, _blocks.ConvNorm):
        x = step.relu(x, run)
      elif isinstance(step, Pool):
        x = run.record("pool", step(x))
      else:
        x = run.record("merge", jnp.concatenate([path(x, run) for path in step], -1))
    return x


class Pool(nnx.Module):
  def __init__(self, stride: int, padding: str) -> None:
    self.stride, self.padding = stride, padding

  def __call__(self, x: jax.Array) -> jax.Array:
    if self.stride == 1:
      return kernels.sum_pool(x, (3, 3), (1, 1), self.padding) / 9
    return kernels.max_pool(x, (3, 3), (2, 2), self.padding)


class InceptionV3(nnx.Module):
  """A stem, eleven mixed blocks, global pooling and dropout."""

  def __init__(
    self, input_shape: tuple[int, ...], num_classes: int, *, small: bool, rngs: nnx.Rngs
  ) -> None:
    if not small:
      _blocks.check_size("This Inception-v3", input_shape, MIN_SIDE)
    self.body = Chain(input_shape[-1], _plan(small), rngs)
    self.head = nnx.Linear(self.body.channels, num_classes, rngs=rngs)

  def __call__(self, x: jax.Array, run: _blocks.Pass) -> jax.Array:
    x = run.dropout(run.record("pool", self.body(x, run).mean((1, 2))), 0.2)
    return run.record("dense", self.head(x), self.head)
