"""Asks a scheduler what to mutate, and computes what it reads only when it does."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors
from twinfuzz_jax._runtime import _chunks, _devices
from twinfuzz_jax.fuzzing import _observation, _options, _parts, _schedulers
from twinfuzz_jax.fuzzing._engine import _queue, _seeds, _step, _tables
from twinfuzz_jax.fuzzing._observation import Context, PyTree

# Counts the last step's cases, if the loop has not done so yet.
_Collect = Callable[[], object]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
  fuzzer: _parts.Fuzzer


def _score_seed(shared: tuple[_Static, Context], row: PyTree) -> tuple[PyTree, PyTree]:
  """A seed's scores, as at the start of its first visit, and its first `seed_state`."""
  fuzzer, context = shared[0].fuzzer, shared[1]
  with jax.default_matmul_precision(_devices.policy().judging_precision):
    seed = _observation.observe(context, *row)
    entry_state, seed_state = _step.initial_state(fuzzer, seed)
    seed = seed.replace(entry_state=entry_state, seed_state=seed_state)
    if fuzzer.mutator and fuzzer.mutator.begin:
      seed = seed.replace(visit_state=fuzzer.mutator.begin(seed, jax.random.key(0)))
    scores = _step.scores(fuzzer, context.budget)
    return {name: jnp.asarray(f(seed)) for name, f in scores.items()}, seed_state


class Scheduling:
  """A scheduler with its state, and the scores of the seeds that it has asked about."""

  def __init__(
    self,
    fuzzer: _parts.Fuzzer,
    options: _options.Options,
    queue: _queue.Queue,
    seeds: _seeds.Seeds,
    context: Callable[[], Context],
  ) -> None:
    self._fuzzer, self._options, self._queue, self._seeds = (
      fuzzer,
      options,
      queue,
      seeds,
    )
    self._context = context
    self._size = options.batch_size or 1
    self._state = jax.tree.map(np.array, fuzzer.scheduler.init(seeds.capacity))
    self._scores = _tables.Scores(queue.scores.select(slice(0)), seeds.capacity)
    self._is_scored = np.zeros(seeds.capacity, bool)

  def intake(self, step: int, collect: _Collect) -> int:
    """How many seeds are to join the queue."""
    wanted = self._fuzzer.scheduler.intake(self._waiting(step, collect), self._size)
    return min(max(wanted, 0), self._queue.room)

  def admit(self) -> tuple[np.ndarray, int]:
    """The seeds that are to join the queue, or else how many images to screen first."""
    queue, seeds, admit = self._queue, self._seeds, self._fuzzer.scheduler.admit
    assert admit
    made = slice(seeds.count)
    idle = ~seeds.retired[made]
    idle[queue.entries.seeds[queue.order]] = False
    roster = _schedulers.Roster(
      seed_state=_tables.select(seeds.feedback_state, made),
      faults=seeds.faults[made],
      idle=idle,
      unscreened=seeds.unscreened,
      cases_per_seed=self._options.cases_per_seed,
    )
    admission = admit(roster, max(self._size - len(queue), 0))
    if not isinstance(admission, _schedulers.Admission):
      raise _errors.InputError("A scheduler's admit must return a fuzzing.Admission.")
    if self._retire(admission.retire):
      queue.drop_lineages(seeds.retired)
    ids = self._numbers(admission.seeds, "seeds", "np.flatnonzero(roster.idle)")
    ids = ids[~seeds.retired[ids]][: queue.room]
    return ids, min(max(admission.screen, 0), seeds.unscreened)

  def choose(
    self, step: int, collect: _Collect
  ) -> tuple[_queue.Entries, np.ndarray | None]:
    """The next parents and their energy. There are none if seeds were only retired."""
    generator = np.random.default_rng([self._options.seed, step])
    choice = self._fuzzer.scheduler.choose(
      self._waiting(step, collect), self._size, generator
    )
    if not isinstance(choice, _schedulers.Choice):
      choice = _schedulers.Choice(*choice)
    positions, energy, leave = choice
    retired = self._retire(choice.retire)
    if not (0 if retired else 1) <= len(positions) <= self._size:
      raise _errors.InputError(
        f"A scheduler must choose 1 to {self._size} entries, not {len(positions)}."
      )
    if choice.state is not None:
      if len({jax.tree.structure(s) for s in (choice.state, self._state)}) > 1:
        raise _errors.InputError(
          "A scheduler must keep the structure of the state that its `init` returns."
        )
      self._state = jax.tree.map(np.asarray, choice.state)
    positions = positions if len(positions) else np.zeros(0, int)
    entries = self._queue.take(positions, positions if leave is None else leave)
    if retired:
      self._queue.drop_lineages(self._seeds.retired)
    return entries, energy

  def _retire(self, seeds: np.ndarray | None) -> bool:
    """Marks these seeds; returns whether any was still in use."""
    ids = self._numbers(seeds, "retire", "waiting.seeds[waiting.faults > 0]")
    any_new = not self._seeds.retired[ids].all()
    self._seeds.retired[ids] = True
    return any_new

  def _numbers(self, seeds: np.ndarray | None, field: str, example: str) -> np.ndarray:
    if seeds is None or not np.size(seeds):
      return np.zeros(0, np.int32)
    ids, count = np.asarray(seeds), self._seeds.count
    if ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= count:
      raise _errors.InputError(
        f"A scheduler's `{field}=` takes the numbers of seeds, such as {example}."
      )
    return ids.astype(np.int32)

  def _waiting(self, step: int, collect: _Collect) -> _schedulers.Waiting:
    queue, seeds, slots = self._queue, self._seeds, self._queue.order
    ids, is_seed = queue.entries.seeds[slots], queue.entries.is_seed[slots]

    def scores() -> dict[str, np.ndarray]:
      found = queue.scores.select(slots)
      if is_seed.any():
        self._score(ids[is_seed])
        _tables.assign(found, is_seed, self._scores.select(ids[is_seed]))
      return found

    def seed_state() -> PyTree:
      self._score(ids[~seeds.visited[ids]])
      return _tables.select(seeds.feedback_state, ids)

    def finds() -> tuple[np.ndarray, np.ndarray]:
      collect()
      return seeds.cases[ids], seeds.faults[ids]

    ages, visits = step - queue.born[slots], queue.visits[slots]
    waiting = _schedulers.Waiting(ids, ages, visits, is_seed)
    waiting._details = _schedulers.Details(scores, seed_state, finds, self._state)
    return waiting

  def _score(self, ids: np.ndarray) -> None:
    """Runs the model on those of these seeds that have no scores yet."""
    seeds, ids = self._seeds, np.unique(ids[~self._is_scored[ids]])
    if not len(ids):
      return

    def rows(part: slice) -> PyTree:
      some = ids[part]
      images = (seeds.parameters(some), seeds.origins(some))
      return *images, seeds.labels(some), seeds.targets[some]

    shared, size = (_Static(self._fuzzer), self._context()), self._options.chunk_size
    scores, states = _chunks.map_blocks(
      _score_seed, shared, rows, len(ids), size or 1, "scoring seeds"
    )
    self._scores.assign(ids, scores)
    self._is_scored[ids], new = True, ~seeds.visited[ids]
    _tables.assign(seeds.feedback_state, ids[new], _tables.select(states, new))

  def state(self) -> dict[str, PyTree]:
    made = slice(self._seeds.count)
    return {
      "state": jax.tree.map(np.array, self._state),
      "scores": self._scores.select(made),
      "is_scored": self._is_scored[made],
    }

  def restore(self, state: dict[str, PyTree]) -> None:
    self._state = jax.tree.map(np.array, state["state"])
    self._scores.restore(state["scores"])
    self._is_scored[: len(state["is_scored"])] = state["is_scored"]
