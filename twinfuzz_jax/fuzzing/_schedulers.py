"""A pool that parents are drawn from at random."""

from collections.abc import Callable

import numpy as np

from twinfuzz_jax.fuzzing import _parts

_POOL_BATCHES = 4


def weighted_pool(priority: Callable[[_parts.Waiting], np.ndarray]) -> _parts.Scheduler:
  """Draws parents without replacement, by the softmax of their priority.

  Entries stay until newer ones push them out of a pool of four batches. Half a
  batch of seeds joins at each step, so that no few lineages take over.
  """

  def choose(
    waiting: _parts.Waiting, size: int, rng: np.random.Generator
  ) -> _parts.Choice:
    count = len(waiting.seeds)
    drawn = np.argsort(-priority(waiting) - rng.gumbel(size=count))[:size]
    return _parts.Choice(np.sort(drawn), leave=np.arange(count - _POOL_BATCHES * size))

  def intake(waiting: _parts.Waiting, size: int) -> int:
    return max(size - len(waiting.seeds), (size + 1) // 2)

  return _parts.Scheduler(choose=choose, intake=intake)
