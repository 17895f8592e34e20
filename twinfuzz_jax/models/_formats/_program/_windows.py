"""How PyTorch gives the sizes of a convolution's or a pooling's window."""

from collections.abc import Sequence
from typing import Any

import jax

from twinfuzz_jax import kernels
from twinfuzz_jax.models._formats._program import _ops
from twinfuzz_jax.models._formats._program._ops import Operator

Sizes = Sequence[int]
Pads = Sequence[int | kernels.Pair]  # For each axis: both sides alike, or each its own.


def pair(sizes: Sizes) -> kernels.Pair:
  return sizes[0], sizes[-1]


def sides_of(padding: Pads) -> list[kernels.Pair]:
  return [(p, p) if isinstance(p, int) else p for p in (padding[0], padding[-1])]


def on_rows(function: Operator) -> Operator:
  """The one-dimensional form of a layer: the same on an image one pixel high."""

  def call(x: jax.Array, **keywords: Any) -> jax.Array:
    for name, value in keywords.items():
      if name == "weight":
        keywords[name] = value[:, :, None]
      elif isinstance(value, list) and value:
        keywords[name] = [0 if name == "padding" else 1, *value]
    return _ops.plain(function(x[:, :, None], **keywords))[:, :, 0]

  return call
