"""CAGFuzz and DeepHunter, made to try every seed before they follow their coverage.

Left to themselves they revisit their own mutants, and reach few of the seeds.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from twinfuzz_jax import fuzzers, fuzzing


def seeds_first(own: fuzzing.Scheduler) -> fuzzing.Scheduler:
  """Its state is the number of seeds still to try."""

  def intake(waiting: fuzzing.Waiting, size: int) -> int:
    untried = int(waiting.state)
    return min(untried, size) if untried else own.intake(waiting, size)

  def choose(
    waiting: fuzzing.Waiting, size: int, rng: np.random.Generator
  ) -> fuzzing.Choice:
    choice = own.choose(waiting, size, rng)
    if not waiting.state:
      return choice
    new = np.flatnonzero(waiting.is_seed & (waiting.visits == 0))
    return choice._replace(positions=new, state=waiting.state - len(new))

  return dataclasses.replace(own, intake=intake, choose=choose, init=np.int64)


def _with_seeds_first(
  factory: Callable[..., fuzzing.Fuzzer],
) -> Callable[..., fuzzing.Fuzzer]:
  @functools.wraps(factory)
  def made(**settings: object) -> fuzzing.Fuzzer:
    fuzzer = factory(**settings)
    return fuzzer.replace(scheduler=seeds_first(fuzzer.scheduler))

  return made


cagfuzz = _with_seeds_first(fuzzers.cagfuzz)
deephunter = _with_seeds_first(fuzzers.deephunter)
