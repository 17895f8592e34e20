"""The seeds: candidates that passed the seed filters, made as they are needed."""

import collections
import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from twinfuzz_jax import data, evaluation, threats
from twinfuzz_jax.fuzzing import _cases, _observation, _options, _parts, _snapshot
from twinfuzz_jax.fuzzing._engine import _candidates, _queue, _step, _tables
from twinfuzz_jax.fuzzing._observation import Context, PyTree

MISCLASSIFIED = "correct_only"


class Shapes(NamedTuple):
  """The shapes and types of one seed's pytrees."""

  parameters: threats.Parameters
  entry_state: PyTree
  seed_state: PyTree


def _shapes(fuzzer: _parts.Fuzzer, context: Context, image: tuple[int, ...]) -> Shapes:
  def example(context: Context, origin: jax.Array, label: jax.Array) -> Shapes:
    parameters = threats.identity(context.budget, jax.random.key(0), origin)
    seed = _observation.observe(context, parameters, origin, label, label)
    return Shapes(parameters, *_step.initial_state(fuzzer, seed))

  return jax.eval_shape(example, context, np.zeros(image, "f"), np.zeros((), "i"))


class Seeds:
  """The seeds made so far, numbered in order, and what became of each.

  Attributes:
    start_rows: The rows of `split` that seeds may come from, sorted.
    rows: By seed, as are the other tables: its origin's row in `split`.
    retired: It has all the cases that it may have, or a scheduler retired it.
    feedback_state: Its `seed_state`, once it is `visited`.
    cases: How many its lineage has found; likewise `faults`.
  """

  def __init__(
    self,
    fuzzer: _parts.Fuzzer,
    context: Context,
    split: data.Split,
    source: _candidates.Source,
    options: _options.Options,
  ) -> None:
    self._fuzzer, self._source, self._options = fuzzer, source, options
    self._are_origins = (
      source.are_clean and threats.is_ball(context.budget) and not fuzzer.fresh_attack
    )
    self.removed: collections.Counter[str] = collections.Counter()
    self.candidates = self.count = self._next = 0
    filters = _parts.filters_of(fuzzer).values()
    self.thresholds = {f.name: f.minimum for f in filters if f.drop is None}

    predictions = None
    if split.labels is None or options.correct_only:
      size = options.chunk_size
      predictions = evaluation.predict(context.subject, split, chunk_size=size)
    self.split = split.with_labels(predictions) if split.labels is None else split
    # A split over row numbers picks rows by the same rule as any other.
    rows = dataclasses.replace(self.split, indices=np.arange(len(split)))
    if options.correct_only:
      rows = rows[np.asarray(predictions == self.split.labels)]
      self.candidates = self.removed[MISCLASSIFIED] = len(split) - len(rows)
    start_rows = rows.first(options.num_seeds).indices
    self._unused = np.random.default_rng(options.seed).permutation(start_rows)
    self.start_rows = np.sort(start_rows)

    self.capacity = size = len(start_rows) * source.per_origin
    self.shapes = _shapes(fuzzer, context, split.image_shape)
    # Clean images are read from the data, where they take less room.
    kept = None if self._are_origins else self.shapes.parameters
    self._parameters = _tables.rows_like(kept, size, sparse=True)
    self.rows, self.targets, self.origin_predictions = np.zeros((3, size), "i")
    self.origin_hashes = np.zeros(size, np.uint64)
    self.feedback_state = _tables.rows_like(self.shapes.seed_state, size)
    self.visited, self.retired = np.zeros((2, size), bool)
    self.cases, self.faults = np.zeros((2, size), np.int64)

  @property
  def all_visited(self) -> bool:
    return not len(self._unused) and self._next >= self.count

  @property
  def unscreened(self) -> int:
    return len(self._unused)

  def parameters(self, ids: np.ndarray) -> threats.Parameters:
    """For the ball, the images."""
    if self._are_origins:
      return self.origins(ids)
    return _tables.select(self._parameters, ids)

  def origins(self, ids: np.ndarray) -> np.ndarray:
    return self.split.take(self.rows[ids])

  def labels(self, ids: np.ndarray) -> np.ndarray:
    return self.split.require_labels()[self.rows[ids]]

  def entries(self, ids: np.ndarray) -> _queue.Entries:
    """These seeds for the queue. The step makes their `entry_state`."""
    blank = _tables.rows_like(self.shapes.entry_state, len(ids))
    return _queue.Entries(self.parameters(ids), ids, np.ones(len(ids), bool), blank)

  def draw(self, count: int, *, cycle: bool) -> np.ndarray:
    """Up to `count` seeds: new ones while they last, then old ones in turn.

    They are distinct, unless the scheduler repeats seeds that have all been visited.
    """
    while len(self._unused) and self.count - self._next < count:
      self.screen(self._options.batch_size or count)
    if not self.count:
      return np.zeros(0, np.int32)
    # The span doubles until it holds enough seeds that are not retired, so that a
    # step's work does not grow with the number of seeds.
    most = self.count if cycle else self.count - self._next
    span, turns = 0, np.zeros(0, np.int64)
    while len(turns) < count and span < most:
      span = min(2 * span + count, most)
      turns = self._next + np.arange(span)
      turns = turns[~self.retired[turns % self.count]][:count]
    repeats = cycle and self._fuzzer.scheduler.repeats and self.all_visited
    self._next = int(turns[-1]) + 1 if len(turns) else self._next
    drawn = (turns % self.count).astype(np.int32)
    return np.resize(drawn, count) if repeats and len(drawn) else drawn

  def warm_up(self) -> None:
    """Compiles the ways of making seeds whose time counts as the run's."""
    rows = self.start_rows[: self._options.batch_size]
    if self._fuzzer.scheduler.admit and len(rows):
      self._source.score(self._source.make(self.split, rows))
    if self._fuzzer.fresh_attack and len(rows):
      self._source.make_fresh(self.split, rows, 0)

  def screen(self, count: int) -> None:
    """Adds the seeds that the next `count` unused images give."""
    rows, self._unused = np.split(self._unused, [count])
    self._add(rows.repeat(self._source.per_origin), self._source.make(self.split, rows))

  def draw_fresh(self, count: int) -> np.ndarray:
    """Attacks `count` of the images that have given no seed; returns the new seeds."""
    before, first = self.count, len(self.split) + self.candidates
    rows = np.setdiff1d(self.start_rows, self.rows[:before])
    rows = np.random.default_rng([self._options.seed, first]).permutation(rows)[:count]
    if len(rows):
      self._add(rows, self._source.make_fresh(self.split, rows, first))
    self._next = self.count + self._next % max(before, 1)
    return np.arange(before, self.count, dtype=np.int32)

  @property
  def progress(self) -> tuple[PyTree, np.ndarray, np.ndarray]:
    """The tables that checkpoints hold apart from `state`."""
    return self.feedback_state, self.visited, self.cases

  def _columns(self) -> dict[str, np.ndarray]:
    """Tables by their names in a checkpoint."""
    names = ("rows", "targets", "origin_predictions", "origin_hashes", "faults")
    return {name: getattr(self, name) for name in names} | {"finished": self.retired}

  def state(self) -> dict[str, PyTree]:
    counts = [self.candidates, self._next, self.removed, self.thresholds]
    return _tables.select(self._columns(), slice(self.count)) | {
      "images": _tables.select(self._parameters, slice(self.count)),
      "unused": self._unused,
      "counts": _snapshot.pack(counts),
    }

  def restore(self, state: dict[str, PyTree]) -> None:
    self.count, self._unused = len(state["rows"]), state["unused"]
    for name, column in self._columns().items():
      column[: len(state[name])] = state[name]
    _tables.reserve(self._parameters, 0, self.count)
    _tables.assign(self._parameters, slice(self.count), state["images"])
    self.candidates, self._next, removed, self.thresholds = _snapshot.unpack(
      state["counts"]
    )
    self.removed = collections.Counter(removed)

  def _add(self, rows: np.ndarray, candidates: _candidates.Candidates) -> None:
    """Makes seeds of the candidates that pass; `rows` holds each one's origin."""
    scored = self._source.score(candidates)
    if _parts.filters_of(self._fuzzer).keys() - self.thresholds.keys():
      self.thresholds |= self._source.quantiles(candidates, scored)

    alive = np.ones(len(scored.targets), bool)
    for name in (part.name for part in self._fuzzer.seed_filters):
      passed = scored.scores[name] >= np.float32(self.thresholds[name])
      self.removed[name] += int((alive & ~passed).sum())
      alive &= passed
    new = slice(self.count, self.count + int(alive.sum()))
    if not self._are_origins:
      made = candidates.parameters
      made = candidates.origins if made is None else made
      _tables.reserve(self._parameters, new.start, new.stop)
      _tables.assign(self._parameters, new, _tables.select(made, alive))
    if scored.seed_state is not None:
      _tables.assign(self.feedback_state, new, _tables.select(scored.seed_state, alive))
    self.rows[new], self.targets[new] = rows[alive], scored.targets[alive]
    self.origin_predictions[new] = scored.origin_predictions[alive]
    self.origin_hashes[new] = _cases.image_hashes(candidates.origins)[alive]
    self.candidates, self.count = self.candidates + len(alive), new.stop
