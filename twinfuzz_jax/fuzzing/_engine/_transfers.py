"""Sends a step's parents to the devices, and brings back what the host needs.

A CPU shares its memory with the host, so there all arrays are simply passed. With an
accelerator, what does not change stays there, and only finds and queued children
return.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import numpy as np

from twinfuzz_jax._runtime import _chunks, _devices
from twinfuzz_jax.fuzzing import _options, _parts
from twinfuzz_jax.fuzzing._engine import _seeds, _step, _tables
from twinfuzz_jax.fuzzing._observation import Context, PyTree

_MAX_RESIDENT_BYTES = 2**30  # Of the clean images that each accelerator keeps.
# Children return in pages of this share of a step's, so that one program fetches all.
_PAGES = 16


class Running(NamedTuple):
  """A step that the devices are working on."""

  parents: _step.Parents
  outcome: _step.Outcome
  places: np.ndarray  # The row of the outcome that belongs to each parent.


class Done(NamedTuple):
  """A finished step on the host, without its padding: N parents of C children."""

  parents: _step.Parents
  passed: np.ndarray  # [N, C], as in `Outcome`.
  queue: np.ndarray  # [N, C]
  offspring: _step.Offspring  # A table with at least the finds and queued children,
  offspring_rows: np.ndarray  # [N, C]: and the row at which each of those lies.
  seed_state: PyTree  # A table too,
  places: np.ndarray  # [N]: and each parent's row in it.


@jax.jit
def _gather(offspring: _step.Offspring, rows: jax.Array, children: jax.Array) -> PyTree:
  return jax.tree.map(lambda a: a[rows, children], offspring)


class Devices:
  """Runs one campaign's steps.

  Attributes:
    run_state: The feedback's, after the last step. On an accelerator it stays there.
    padded_size: The rows of a step.
  """

  def __init__(
    self,
    fuzzer: _parts.Fuzzer,
    context: Context,
    seeds: _seeds.Seeds,
    options: _options.Options,
  ) -> None:
    self._fuzzer, self._context, self._seeds = fuzzer, context, seeds
    self._seed, self._chunk_size = options.seed, options.chunk_size or 1
    self._is_remote = _devices.policy().kind != "cpu"
    self._thresholds: dict[str, np.float32] = {}
    self._sent_thresholds: dict[str, np.float32] = {}
    self.run_state, self.padded_size = context.run_state, options.batch_size or 1

  def _send(self, arrays: PyTree, axis: int | None = None) -> PyTree:
    if not self._is_remote:
      return arrays
    return _chunks.put(arrays, _chunks.mesh(self.padded_size), axis)

  @functools.cached_property
  def _sent_context(self) -> Context:
    context = dataclasses.replace(self._context, run_state=None)
    if self._is_remote:
      return self._send(context)
    return _chunks.on_every_device(context, self.padded_size)

  @functools.cached_property
  def _resident_origins(self) -> jax.Array | None:
    """The clean images of `Seeds.start_rows`, if accelerators have room for them."""
    split, rows = self._seeds.split, self._seeds.start_rows
    size = 4 * len(rows) * math.prod(split.image_shape)
    fits = self._is_remote and 0 < size <= _MAX_RESIDENT_BYTES
    return self._send(split.take(rows)) if fits else None

  @property
  def context(self) -> Context:
    """What the next step's rows share."""
    if self._is_remote:
      self.run_state = jax.tree.map(
        lambda a: a if isinstance(a, jax.Array) else self._send(a), self.run_state
      )
      self.run_state = _chunks.on_every_device(self.run_state, self.padded_size)
    return dataclasses.replace(self._sent_context, run_state=self.run_state)

  def arguments(self, parents: _step.Parents, step: int) -> tuple[PyTree, np.ndarray]:
    """The step's arguments, and the row of its batch at which each parent lies."""
    seeds, count, size = self._seeds, len(parents.seeds), self.padded_size
    names = _parts.filters_of(self._fuzzer)
    thresholds = {name: np.float32(seeds.thresholds.get(name, 0)) for name in names}
    if thresholds != self._thresholds:
      self._thresholds, self._sent_thresholds = thresholds, self._send(thresholds)
    if self._resident_origins is None:
      origins = seeds.origins(parents.seeds)
    else:
      origins = np.searchsorted(seeds.start_rows, seeds.rows[parents.seeds])
    places = _chunks.spread(count, size, self._chunk_size)
    batch = _chunks.place(_step.Batch(parents, origins, np.arange(count)), places, size)
    counters = self._send((np.uint32(self._seed), np.uint32(step)))
    shared = _step.Shared(
      self.context, self._sent_thresholds, self._resident_origins, *counters
    )
    return (self._fuzzer, self._chunk_size, shared, self._send(batch, axis=0)), places

  def launch(self, parents: _step.Parents, step: int, *, uneven: bool) -> Running:
    arguments, places = self.arguments(parents, step)
    program = _step.uneven_step if uneven else _step.step
    return Running(parents, program(*arguments), places)

  def wait(self, running: Running) -> Done:
    """A step's results. Call it before the next launch, which would delay it."""
    parents, outcome, places = running
    if not self._is_remote:
      outcome = jax.device_get(outcome)
    passed, queue, seed_state = jax.device_get(
      (outcome.passed, outcome.queue, outcome.seed_state)
    )
    if len(places):  # A step of padding only compiles.
      self.run_state = outcome.run_state
    if self._is_remote:
      wanted = queue | (passed == len(_step.case_checks(self._fuzzer)))
      offspring, rows = self._fetch(outcome.offspring, wanted), np.cumsum(wanted) - 1
    else:
      rows = np.arange(passed.size)
      offspring = jax.tree.map(
        lambda a: a.reshape(passed.size, *a.shape[2:]), outcome.offspring
      )
    rows = rows.reshape(passed.shape)[places]
    return Done(
      parents, passed[places], queue[places], offspring, rows, seed_state, places
    )

  def _fetch(self, offspring: _step.Offspring, wanted: np.ndarray) -> _step.Offspring:
    """The children marked in `wanted`, `[B, C]`, in row order."""
    found, page = np.argwhere(wanted).astype(np.int32), -(-wanted.size // _PAGES)
    padded = np.zeros((max(-(-len(found) // page), 1) * page, 2), np.int32)
    padded[: len(found)] = found
    pages = [
      _gather(offspring, *self._send(tuple(part.T)))
      for part in np.split(padded, len(padded) // page)
    ]
    table = jax.tree.map(lambda *parts: np.concatenate(parts), *jax.device_get(pages))
    return _tables.select(table, slice(len(found)))
