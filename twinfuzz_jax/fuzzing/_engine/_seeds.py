"""Makes seeds as they are needed: candidates from attacks, then the seed filters."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from twinfuzz_jax import _files, attacks, data, evaluation, kernels
from twinfuzz_jax._runtime import _chunks, _progress
from twinfuzz_jax.fuzzing import _cases, _options, _parts, _snapshot
from twinfuzz_jax.fuzzing._engine import _crafted, _step
from twinfuzz_jax.fuzzing._observation import Context, Observation

MISCLASSIFIED = "correct_only"
_BLOCK = 256
_TABLES = (
  "images",
  "rows",
  "targets",
  "origin_predictions",
  "origin_hashes",
  "finished",
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Filters:
  filters: tuple[_parts.Filter, ...]


def _look_at(shared: tuple[_Filters, Context], row: Any) -> Any:
  (wanted, context), (image, origin, label) = shared, row
  with jax.default_matmul_precision("highest"):
    seen = Observation(image, origin, label, label, context)
    seen = seen.replace(target=kernels.top_class(seen.logits))
    return seen.target, {each.name: _step.score(each, seen) for each in wanted.filters}


class Seeds:
  """The seeds made so far, numbered in order. Each array has a row per seed."""

  def __init__(
    self,
    fuzzer: _parts.Fuzzer,
    context: Context,
    split: data.Split,
    starts: np.ndarray | None,
    seed_attack: Sequence[attacks.Attack],
    options: _options.Options,
    cache: _crafted.CandidateCache | None,
  ) -> None:
    self._fuzzer, self._context, self._options = fuzzer, context, options
    self._starts, self._attacks = starts, seed_attack if starts is None else ()
    self._are_clean = starts is None and not seed_attack
    self._shared, self._warned = cache or _crafted.current.get(), False
    self.removed: collections.Counter[str] = collections.Counter()
    self.candidates = self.count = self._next = 0
    self.thresholds = {
      name: each.minimum
      for name, each in _parts.filters_of(fuzzer).items()
      if each.drop is None
    }

    predictions = None
    if split.labels is None or options.correct_only:
      predictions = self._predict(split)
    self.split = split.with_labels(predictions) if split.labels is None else split
    # A split over row numbers picks rows by the same rule as any other.
    rows = dataclasses.replace(self.split, indices=np.arange(len(split)))
    if options.correct_only:
      rows = rows[predictions == self.split.labels]
      self.candidates = self.removed[MISCLASSIFIED] = len(split) - len(rows)
    pool = rows.first(options.num_seeds).indices
    self._unused = np.random.default_rng(options.seed).permutation(pool)

    self.capacity = len(pool) * max(len(self._attacks), 1)
    self.images = _files.scratch((self.capacity, *split.image_shape), sparse=True)
    self.rows, self.targets, self.origin_predictions = np.zeros((3, self.capacity), "i")
    self.origin_hashes = np.zeros(self.capacity, np.uint64)
    self.finished = np.zeros(self.capacity, bool)  # It has all the cases it may have.

  @property
  def all_visited(self) -> bool:
    return not len(self._unused) and self._next >= self.count

  def draw(self, count: int, *, cycle: bool) -> np.ndarray:
    """Up to `count` distinct seeds: new ones while they last, then old ones in turn."""
    while len(self._unused) and self.count - self._next < count:
      self._make(self._options.batch_size or count)
    if not self.count:
      return np.zeros(0, np.int32)
    # It looks only as far as it must, so that a step's work is not the corpus's size.
    most = self.count if cycle else self.count - self._next
    span, turns = 0, np.zeros(0, np.int64)
    while len(turns) < count and span < most:
      span = min(2 * span + count, most)
      turns = self._next + np.arange(span)
      turns = turns[~self.finished[turns % self.count]][:count]
    self._next = int(turns[-1]) + 1 if len(turns) else self._next
    return (turns % self.count).astype(np.int32)

  def state(self) -> dict[str, np.ndarray]:
    counts = _snapshot.pack(
      [self.candidates, self._next, self.removed, self.thresholds]
    )
    tables = {name: getattr(self, name)[: self.count] for name in _TABLES}
    if self._are_clean:  # They are most of the state, and the data has them.
      tables["images"] = self.images[:0]
    return {**tables, "unused": self._unused, "counts": counts}

  def restore(self, state: dict[str, np.ndarray]) -> None:
    self.count, self._unused = len(state["rows"]), state["unused"]
    _files.reserve(self.images, 0, self.count)
    for name in _TABLES:
      getattr(self, name)[: len(state[name])] = state[name]
    for start in range(len(state["images"]), self.count, _BLOCK):
      part = slice(start, min(start + _BLOCK, self.count))
      self.images[part] = self.split.take(self.rows[part])
    self.candidates, self._next, removed, self.thresholds = _snapshot.unpack(
      state["counts"]
    )
    self.removed = collections.Counter(removed)

  def _predict(self, split: data.Split) -> np.ndarray:
    size = self._options.chunk_size
    return evaluation.predict(self._context.subject, split, chunk_size=size)

  def _make(self, count: int) -> None:
    rows, self._unused = np.split(self._unused, [count])
    part = self.split[rows]
    origins, labels = part.images, part.require_labels()
    candidates = self._candidates(rows, origins, labels)  # [N, attacks, H, W, C]
    each = np.repeat(np.arange(len(rows)), candidates.shape[1])
    images = candidates.reshape(len(each), *part.image_shape)
    inputs = (images, origins[each], labels[each])
    targets, scores = self._look(inputs)
    self._calibrate(scores, inputs)

    alive = np.ones(len(each), bool)
    for seed_filter in self._fuzzer.seed_filters:
      passed = scores[seed_filter.name] >= np.float32(self.thresholds[seed_filter.name])
      self.removed[seed_filter.name] += int((alive & ~passed).sum())
      alive &= passed
    kept, new = each[alive], slice(self.count, self.count + int(alive.sum()))
    _files.reserve(self.images, new.start, new.stop)
    self.images[new], self.targets[new] = images[alive], targets[alive]
    self.rows[new], self.origin_predictions[new] = rows[kept], self._predict(part)[kept]
    self.origin_hashes[new] = _cases.hashes(origins)[kept]
    self.candidates, self.count = self.candidates + len(each), new.stop

  def _candidates(
    self, rows: np.ndarray, origins: np.ndarray, labels: np.ndarray
  ) -> np.ndarray:
    if self._starts is not None:
      images = data.from_arrays(self._starts[rows]).images
      if self._fuzzer.bounded:
        images = np.asarray(kernels.project(images, origins, self._context.budget))  # type: ignore[arg-type]
      return images[:, None]
    if not self._attacks:
      return origins[:, None]
    craft = functools.partial(self._craft, rows, origins, labels)
    return self._shared.take(rows, len(self.split), craft) if self._shared else craft()

  def _craft(
    self, rows: np.ndarray, origins: np.ndarray, labels: np.ndarray
  ) -> np.ndarray:
    context, options = self._context, self._options
    inputs = (context.vulnerable or context.subject, origins, labels, context.budget)
    made = [
      attacks.run_with_warnings(
        attack,
        *inputs,
        seed=options.seed,
        ids=rows,
        project=self._fuzzer.bounded,
        chunk_size=options.chunk_size,
      )
      for attack in self._attacks
    ]
    if not self._warned:  # The first block with a warning speaks for the rest.
      for warning in (text for _, warnings in made for text in warnings):
        _progress.log.warning(warning)
        self._warned = True
    return np.stack([result.images for result, _ in made], axis=1)

  def _look(self, inputs: tuple[np.ndarray, ...]) -> Any:
    fuzzer = self._fuzzer
    wanted = tuple(
      each
      for each in _parts.filters_of(fuzzer).values()
      if each in fuzzer.seed_filters or each.drop is not None
    )
    return _chunks.map_blocks(
      _look_at,
      (_Filters(wanted), self._context),
      lambda part: tuple(a[part] for a in inputs),
      len(inputs[0]),
      self._options.chunk_size or 1,
      "judging candidates",
    )

  def _calibrate(self, scores: Any, inputs: tuple[np.ndarray, ...]) -> None:
    """Sets each quantile threshold, once, from the first candidates."""
    filters = _parts.filters_of(self._fuzzer)
    if not (pending := [n for n in filters if n not in self.thresholds]):
      return
    images, origins, labels = inputs
    moved = (images != origins).any((1, 2, 3))
    if not moved.any():
      # Clean images score perfectly, and no mutant could match them. Random steps
      # to the edge of the ball show what the budget allows.
      noise = np.random.default_rng(self._options.seed).normal(size=images.shape)
      budget = self._context.budget
      step = kernels.steepest(noise.astype(np.float32), budget.norm)  # type: ignore[arg-type]
      edge = kernels.mutate(origins, step, budget.eps, origins, budget)  # type: ignore[arg-type]
      scores, moved = self._look((np.asarray(edge), origins, labels))[1], ~moved
    for name in pending:
      values = scores[name][moved & np.isfinite(scores[name])]
      quantile = np.quantile(values, filters[name].drop or 0) if len(values) else 0
      self.thresholds[name] = float(quantile)
