"""Candidates for seeds: how they are made, scored, and used to set thresholds."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from twinfuzz_jax import attacks, data, kernels, threats
from twinfuzz_jax._runtime import _chunks, _devices, _progress
from twinfuzz_jax.fuzzing import _observation, _options, _parts
from twinfuzz_jax.fuzzing._engine import _step, _tables
from twinfuzz_jax.fuzzing._engine._candidate_cache import CandidateCache
from twinfuzz_jax.fuzzing._observation import Context, PyTree


class Candidates(NamedTuple):
  """Changed images that may become seeds; every leaf has a row for each."""

  parameters: threats.Parameters  # None within a ball, if they are the origins.
  origins: np.ndarray
  labels: np.ndarray


class Scored(NamedTuple):
  """What the guiding model makes of candidates."""

  targets: np.ndarray
  scores: dict[str, np.ndarray]  # By the filter's name.
  strengths: np.ndarray | None  # None for the ball.
  origin_predictions: np.ndarray  # The subject's.
  seed_state: PyTree  # Only for a scheduler that admits seeds by it.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Wanted:
  filters: tuple[_parts.Filter, ...]
  feedback: _parts.Feedback | None


def _score_one(shared: tuple[_Wanted, Context], row: PyTree) -> Scored:
  (wanted, context), (parameters, origin, label) = shared, row
  with jax.default_matmul_precision(_devices.policy().judging_precision):
    seed = _observation.observe(context, parameters, origin, label, label)
    seed = seed.replace(target=kernels.top_class(seed.logits))
    is_ball = threats.is_ball(seed.budget)
    fields: PyTree = (
      seed.target,
      {f.name: _step.filter_score(f, seed) for f in wanted.filters},
      None if is_ball else threats.strength(seed.budget, origin, parameters),
      seed.origin_prediction,
      wanted.feedback.init_seed(seed) if wanted.feedback else None,
    )
    return Scored(*fields)


def _draw_one(shared: PyTree, row: PyTree) -> tuple[PyTree, PyTree]:
  """Parameters that leave an origin as it is, and random ones at the threat's limit."""
  (threat, seed), (origin, number) = shared, row
  key = jax.random.fold_in(jax.random.key(seed), number)
  return threats.identity(threat, key, origin), threats.at_edge(threat, key, origin)


class Source:
  """Makes candidates from `starts`, from attacks, or from the clean images."""

  def __init__(
    self,
    fuzzer: _parts.Fuzzer,
    context: Context,
    options: _options.Options,
    starts: np.ndarray | None,
    seed_attacks: Sequence[attacks.Attack],
    cache: CandidateCache | None,
  ) -> None:
    self._fuzzer, self._context, self._options = fuzzer, context, options
    self._starts, self._attacks = starts, seed_attacks if starts is None else ()
    self._cache, self._warned = cache, False
    self.per_origin = max(len(self._attacks), 1)
    self.are_clean = starts is None and not seed_attacks

  def make(self, split: data.Split, rows: np.ndarray) -> Candidates:
    """`per_origin` successive candidates for each of these rows."""
    part, threat = split[rows], self._context.budget
    origins, labels = part.images, part.require_labels()
    if self._attacks:
      craft = functools.partial(self._craft, self._attacks, rows, origins, labels)
      made = self._cache.take(rows, len(split), craft) if self._cache else craft()
      parameters = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), made)
    elif not threats.is_ball(threat):
      parameters, _ = self._draw(origins, rows)
    elif self._starts is None:
      parameters = None
    else:
      parameters = data.from_arrays(self._starts[rows]).images
      if self._fuzzer.bounded:
        parameters = np.asarray(kernels.project(parameters, origins, threat))  # type: ignore[arg-type]
    if (count := self.per_origin) > 1:
      origins, labels = origins.repeat(count, 0), labels.repeat(count)
    return Candidates(parameters, origins, labels)

  def make_fresh(self, split: data.Split, rows: np.ndarray, first: int) -> Candidates:
    """One candidate for each row, by the fresh attack. `first` numbers their starts."""
    assert self._fuzzer.fresh_attack
    part, ids = split[rows], (first + np.arange(len(rows))) % 2**31
    origins, labels = part.images, part.require_labels()
    made = self._craft([self._fuzzer.fresh_attack], ids, origins, labels)
    return Candidates(jax.tree.map(lambda a: a[:, 0], made), origins, labels)

  def _craft(
    self,
    chosen: Sequence[attacks.Attack],
    ids: np.ndarray,
    origins: np.ndarray,
    labels: np.ndarray,
  ) -> threats.Parameters:
    """Parameters whose leaves are `[N, attacks, ...]`."""
    context, options = self._context, self._options
    inputs = (context.vulnerable or context.subject, origins, labels, context.budget)
    made = [
      attacks.run_with_warnings(
        attack,
        *inputs,
        seed=options.seed,
        ids=ids,
        project=self._fuzzer.bounded,
        chunk_size=options.chunk_size,
      )
      for attack in chosen
    ]
    if not self._warned:  # Later blocks would only repeat the first one's warnings.
      for warning in (text for _, warnings in made for text in warnings):
        _progress.log.warning(warning)
        self._warned = True
    by_attack = [result.parameters for result, _ in made]
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis=1), *by_attack)

  @functools.cached_property
  def _sent_context(self) -> Context:
    return _chunks.on_every_device(self._context, jax.device_count())

  def _map(self, function: PyTree, shared: PyTree, table: PyTree) -> PyTree:
    rows, size = functools.partial(_tables.select, table), self._options.chunk_size or 1
    count = len(jax.tree.leaves(table)[0])
    return _chunks.map_blocks(function, shared, rows, count, size, "judging candidates")

  def _draw(self, origins: np.ndarray, numbers: np.ndarray) -> tuple[PyTree, PyTree]:
    shared = (self._context.budget, np.uint32(self._options.seed))
    return self._map(_draw_one, shared, (origins, numbers))

  def score(self, candidates: Candidates) -> Scored:
    """By the seed filters, and by those whose threshold is a quantile."""
    fuzzer = self._fuzzer
    filters = tuple(
      part
      for part in _parts.filters_of(fuzzer).values()
      if part in fuzzer.seed_filters or part.drop is not None
    )
    wanted = _Wanted(filters, fuzzer.feedback if fuzzer.scheduler.admit else None)
    return self._map(_score_one, (wanted, self._sent_context), candidates)

  def quantiles(self, candidates: Candidates, scored: Scored) -> dict[str, float]:
    """The threshold of each filter that drops a share, from the first candidates."""
    rows = _options.calibration_size(self._options, self._fuzzer, self._context.subject)
    first = slice(rows * self.per_origin)
    candidates, scored = _tables.select((candidates, scored), first)
    if candidates.parameters is None:
      moved = np.zeros(len(candidates.origins), bool)
    elif scored.strengths is None:
      moved = (candidates.parameters != candidates.origins).any((1, 2, 3))
    else:
      moved = scored.strengths > 0
    if not moved.any():
      # Clean images score perfectly, and no mutant could match them. Random changes at
      # the threat's limit show what it allows.
      edge = candidates._replace(parameters=self._at_edge(candidates.origins))
      scored, moved = self.score(edge), ~moved
    thresholds = {}
    for name, part in _parts.filters_of(self._fuzzer).items():
      if part.drop is not None:
        values = scored.scores[name][moved & np.isfinite(scored.scores[name])]
        thresholds[name] = float(np.quantile(values, part.drop) if len(values) else 0)
    return thresholds

  def _at_edge(self, origins: np.ndarray) -> threats.Parameters:
    if not threats.is_ball(budget := self._context.budget):
      return self._draw(origins, np.arange(len(origins)))[1]
    noise = np.random.default_rng(self._options.seed).normal(size=origins.shape)
    step = kernels.steepest(noise.astype(np.float32), budget.norm)  # type: ignore[arg-type]
    return np.asarray(kernels.mutate(origins, step, budget.eps, origins, budget))  # type: ignore[arg-type]
