"""What each derivative of a convolution or a pooling costs, in forward passes.

python -m experiments.benchmarks.derivatives

It sweeps strides, groups and kernel sizes. Every pass is timed on one device and inside
a compiled loop, as the attacks run it. A pooling's gradient includes the part of the
forward pass that finds the winners.
"""

import functools
import itertools
import json
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np

from experiments import RESULTS
from twinfuzz_jax import kernels

IMAGES, LOOPS, REPEATS = 4, 4, 5
STEMS = ((3, 1), (3, 2), (4, 4), (7, 2), (16, 16))  # Each kernel's size and stride.
POOLS = ((2, 2), (3, 1), (3, 2), (7, 7))


def layers() -> Iterator[tuple[str, Callable, list[tuple[int, ...]]]]:
  """Each layer's name, its function, and the shapes of its arguments."""
  body = itertools.product([(28, 64)], (1, 3, 5, 7), (1, 2), (1, 4, 64))
  stems = [((224 if stride > 1 else 64, 3), k, stride, 1) for k, stride in STEMS]
  for (side, channels), size, stride, groups in [*stems, *body]:
    yield (
      f"{channels} channels, {size}x{size}, stride {stride}, {groups} groups",
      functools.partial(kernels.grouped_conv, strides=(stride,) * 2, groups=groups),
      [(IMAGES, side, side, channels), (size, size, channels // groups, 64)],
    )
  for (size, stride), kind in itertools.product(POOLS, ("max", "sum")):
    geometry = {"window": (size,) * 2, "strides": (stride,) * 2, "padding": "SAME"}
    yield (
      f"{kind} pooling, {size}x{size}, stride {stride}",
      functools.partial(getattr(kernels, f"{kind}_pool"), **geometry),
      [(IMAGES, 56, 56, 64)],
    )


def milliseconds(function: Callable, *arguments: np.ndarray) -> float:
  @jax.jit
  def loop(arguments: tuple) -> jax.Array:
    def step(_: int, carried: tuple) -> tuple:
      # The barrier keeps XLA from moving the work out of the loop.
      arguments, _ = jax.lax.optimization_barrier(carried)
      return arguments, function(*arguments)

    result = jax.eval_shape(function, *arguments)
    return jax.lax.fori_loop(0, LOOPS, step, (arguments, jax.numpy.zeros_like(result)))[
      1
    ]

  times, arguments = [], jax.device_put(arguments)
  for _ in range(REPEATS + 1):
    began = time.perf_counter()
    loop(arguments).block_until_ready()
    times.append(time.perf_counter() - began)
  return 1000 * min(times) / LOOPS


def costs(layer: Callable, shapes: list[tuple[int, ...]]) -> dict[str, float]:
  random = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
  arguments = [random(shape) for shape in shapes]
  cotangent = random(jax.eval_shape(layer, *arguments).shape)

  def gradient(which: int, cotangent: jax.Array, *arguments: jax.Array) -> jax.Array:
    return jax.vjp(layer, *arguments)[1](cotangent)[which]

  found = {"forward_ms": milliseconds(layer, *arguments)}
  for which, name in enumerate(("image", "weights")[: len(shapes)]):
    taken = milliseconds(functools.partial(gradient, which), cotangent, *arguments)
    found[name] = taken / found["forward_ms"]
  return {name: round(value, 3) for name, value in found.items()}


def main() -> None:
  found = {}
  for name, layer, shapes in layers():
    found[name] = costs(layer, shapes)
    print(name, found[name], flush=True)
  found = {"kernel": kernels.kernel_path(), "layers": found}
  (RESULTS / "derivatives.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
  main()
