"""The order that adds the most coverage at each step."""

import heapq

import numpy as np

from twinfuzz_jax import _files, evaluation
from twinfuzz_jax.selection._pool import Pool, Ranking


def greedy(bits: np.ndarray, covered: np.ndarray) -> np.ndarray:
  """Orders the rows of a criterion's `[B, N]` bits, filling the table `covered`."""
  own = np.array([np.count_nonzero(row >= 0) for row in bits], int)
  # A row's gain can only fall, so only the best-looking one needs a fresh count.
  heap, taken = sorted((-gain, row) for row, gain in enumerate(own.tolist())), []
  while heap:
    row = heapq.heappop(heap)[1]
    places = np.flatnonzero(bits[row] >= 0), bits[row][bits[row] >= 0]
    if not (gain := np.count_nonzero(~covered[places])):
      continue
    if heap and (-gain, row) > heap[0]:
      heapq.heappush(heap, (-gain, row))
    else:
      covered[places] = True
      taken.append(row)
  rest = np.argsort(-own, kind="stable")
  return np.concatenate([taken, rest[~np.isin(rest, taken)]]).astype(int)


def coverage(
  pool: Pool, *, criterion: str = "nc", parameter: float | None = None
) -> Ranking:
  """Greedily takes the input that adds the most coverage.

  Once no input adds any, the rest follow in the order of their own coverage.

  Args:
    pool: KMNC, NBC and SNAC read its `train`.
    criterion: "nc", "kmnc", "nbc", "snac" or "tknc".
    parameter: As in `evaluation.Criterion`, which names the papers.

  Example:
    >>> ranking = selection.coverage(selection.Pool(split, model), criterion="tknc")
  """
  model, measure = pool.classifier, evaluation.Criterion(criterion, parameter)
  covered, ranges, size = measure.empty(model), None, pool.chunk_size
  if measure.needs_ranges and pool.inputs:
    ranges = evaluation.neuron_ranges(model, pool.require_train(), chunk_size=size)
  bits, done = _files.scratch((len(pool.inputs), len(covered)), np.int16), 0
  for (block,) in evaluation.coverage_blocks(
    model, pool.inputs, [measure], ranges, size
  ):
    bits[done : done + len(block)] = block
    done += len(block)
  return Ranking.of_order(greedy(bits, covered))
