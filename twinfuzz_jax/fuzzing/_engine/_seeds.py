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
_BLOCK = 256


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
    parameters: By seed, as are the other tables. For the ball, the images.
    rows: Its origin's row in `split`.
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
    self._fuzzer, self._subject = fuzzer, context.subject
    self._source, self._options = source, options
    self._are_origins = source.are_clean and threats.is_ball(context.budget)
    self.removed: collections.Counter[str] = collections.Counter()
    self.candidates = self.count = self._next = 0
    filters = _parts.filters_of(fuzzer).values()
    self.thresholds = {f.name: f.minimum for f in filters if f.drop is None}

    predictions = None
    if split.labels is None or options.correct_only:
      predictions = self._predict(split)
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
    self.parameters = _tables.rows_like(self.shapes.parameters, size, sparse=True)
    self.rows, self.targets, self.origin_predictions = np.zeros((3, size), "i")
    self.origin_hashes = np.zeros(size, np.uint64)
    self.feedback_state = _tables.rows_like(self.shapes.seed_state, size)
    self.visited, self.retired = np.zeros((2, size), bool)
    self.cases, self.faults = np.zeros((2, size), np.int64)

  @property
  def all_visited(self) -> bool:
    return not len(self._unused) and self._next >= self.count

  def origins(self, ids: np.ndarray) -> np.ndarray:
    return self.split.take(self.rows[ids])

  def labels(self, ids: np.ndarray) -> np.ndarray:
    return self.split.require_labels()[self.rows[ids]]

  def entries(self, ids: np.ndarray) -> _queue.Entries:
    """These seeds for the queue. The step makes their `entry_state`."""
    blank = _tables.rows_like(self.shapes.entry_state, len(ids))
    parameters = _tables.select(self.parameters, ids)
    return _queue.Entries(parameters, ids, np.ones(len(ids), bool), blank)

  def draw(self, count: int, *, cycle: bool) -> np.ndarray:
    """Up to `count` distinct seeds: new ones while they last, then old ones in turn."""
    while len(self._unused) and self.count - self._next < count:
      self._make(self._options.batch_size or count)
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
    self._next = int(turns[-1]) + 1 if len(turns) else self._next
    return (turns % self.count).astype(np.int32)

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
    # Clean images would be most of the state, and the data has them.
    stored = slice(0 if self._are_origins else self.count)
    return _tables.select(self._columns(), slice(self.count)) | {
      "images": _tables.select(self.parameters, stored),
      "unused": self._unused,
      "counts": _snapshot.pack(counts),
    }

  def restore(self, state: dict[str, PyTree]) -> None:
    self.count, self._unused = len(state["rows"]), state["unused"]
    for name, column in self._columns().items():
      column[: len(state[name])] = state[name]
    _tables.reserve(self.parameters, 0, self.count)
    if self._are_origins:
      for start in range(0, self.count, _BLOCK):
        ids = np.arange(start, min(start + _BLOCK, self.count))
        self.parameters[ids] = self.origins(ids)
    else:
      _tables.assign(self.parameters, slice(self.count), state["images"])
    self.candidates, self._next, removed, self.thresholds = _snapshot.unpack(
      state["counts"]
    )
    self.removed = collections.Counter(removed)

  def _predict(self, split: data.Split) -> np.ndarray:
    return evaluation.predict(self._subject, split, chunk_size=self._options.chunk_size)

  def _make(self, count: int) -> None:
    """Adds the seeds that the next `count` unused images give."""
    rows, self._unused = np.split(self._unused, [count])
    candidates = self._source.make(self.split, rows)
    scored = self._source.score(candidates)
    if _parts.filters_of(self._fuzzer).keys() - self.thresholds.keys():
      self.thresholds |= self._source.quantiles(candidates, scored)

    alive = np.ones(len(scored.targets), bool)
    for name in (part.name for part in self._fuzzer.seed_filters):
      passed = scored.scores[name] >= np.float32(self.thresholds[name])
      self.removed[name] += int((alive & ~passed).sum())
      alive &= passed
    kept = np.flatnonzero(alive) // self._source.per_origin
    new = slice(self.count, self.count + len(kept))
    _tables.reserve(self.parameters, new.start, new.stop)
    _tables.assign(self.parameters, new, _tables.select(candidates.parameters, alive))
    self.rows[new], self.targets[new] = rows[kept], scored.targets[alive]
    self.origin_predictions[new] = self._predict(self.split[rows])[kept]
    self.origin_hashes[new] = _cases.image_hashes(candidates.origins)[alive]
    self.candidates, self.count = self.candidates + len(alive), new.stop
