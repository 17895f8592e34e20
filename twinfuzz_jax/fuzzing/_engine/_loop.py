"""The one host loop: seeds in, a step on the device, cases and new entries out."""

import collections
import dataclasses
import math
import time
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from twinfuzz_jax import attacks, data, models, threats
from twinfuzz_jax._runtime import _chunks, _devices
from twinfuzz_jax.fuzzing import _cases, _options, _parts, _snapshot, _stats
from twinfuzz_jax.fuzzing._engine import (
  _candidates,
  _checks,
  _collector,
  _display,
  _queue,
  _scheduling,
  _seeds,
  _step,
  _tables,
  _transfers,
)
from twinfuzz_jax.fuzzing._engine._candidate_cache import CandidateCache
from twinfuzz_jax.fuzzing._observation import Context, PyTree

# The queue's capacity. Its last batch is kept for seeds, and children that do not fit
# are not queued.
_QUEUED_BATCHES = 9
_DRY_STEPS = 10  # The fewest steps without a case after which it gives up.


class Campaign:
  """A fuzzing run. Iterating runs it, and yields each step's `Cases`.

  Nothing is kept of them, so memory does not grow; `stats` is always current. The
  arguments are those of `fuzz`, and `candidates`: a cache through which the cells of a
  sweep share their seed attack's results.
  """

  def __init__(
    self,
    fuzzer: _parts.Fuzzer,
    subject: models.Classifier,
    split: data.Split,
    budget: threats.Threat,
    options: _options.Options | None = None,
    *,
    vulnerable: models.Classifier | None = None,
    resistant: models.Classifier | None = None,
    starts: np.ndarray | None = None,
    prepared: Mapping[str, PyTree] | None = None,
    candidates: CandidateCache | None = None,
  ) -> None:
    options = options or _options.Options()
    chosen = fuzzer.seed_attack if options.seed_attack is None else options.seed_attack
    seed_attacks = [
      attacks.named([a], {})[0] if isinstance(a, str) else a for a in chosen
    ]
    context = Context(subject, budget, vulnerable, resistant)
    _checks.check(fuzzer, context, split, starts, seed_attacks)
    options = _options.with_defaults(options, fuzzer, subject, len(split))
    if prepared is None and fuzzer.prepare:
      prepared = fuzzer.prepare(subject, split, options.seed)
    prepared, run_state = {**(prepared or {}), **fuzzer.given}, None
    if fuzzer.feedback:
      run_state = fuzzer.feedback.init_run(resistant or subject, prepared)
    policy = _devices.policy()
    with jax.default_matmul_precision(policy.judging_precision):
      precision = policy.search_precision(options.bfloat16)
    context = dataclasses.replace(
      context,
      prepared=prepared,
      run_state=jax.tree.map(np.asarray, run_state),
      search_precision=precision,
    )
    self._fuzzer, self._options = fuzzer, options
    self._full_energy = fuzzer.mutator.children if fuzzer.mutator else 1
    self.stats = _stats.Stats()

    began = time.perf_counter()
    source = _candidates.Source(
      fuzzer, context, options, starts, seed_attacks, candidates
    )
    seeds = _seeds.Seeds(fuzzer, context, split, source, options)
    self._seeds, self.stats.seed_seconds = seeds, time.perf_counter() - began

    shapes, number, flag = seeds.shapes, np.zeros((), "i"), np.zeros((), bool)
    entry = _queue.Entries(shapes.parameters, number, flag, shapes.entry_state)
    capacity = _QUEUED_BATCHES * (options.batch_size or 1)
    self._queue = _queue.Queue(entry, _step.scores(fuzzer, budget), capacity)
    self._devices = devices = _transfers.Devices(fuzzer, context, seeds, options)
    checks, categories = _step.case_checks(fuzzer), _step.categories(fuzzer, budget)
    self._collector = _collector.Collector(checks, categories, seeds, options)
    self._scheduling = _scheduling.Scheduling(
      fuzzer, options, self._queue, seeds, lambda: devices.context
    )
    self._tally = _stats.Tally(self.stats)
    self._dry_steps = self._dry_visits = 0
    self._ahead = self._no_parents()  # Of the step that the device is working on.
    self._uncollected: _transfers.Done | None = None
    self._last_cases: _cases.Cases
    self._compiled: set[bool] = set()  # Whether `uneven`, for each program.
    self._zero = 0.0  # What `_clock` read when `stats.seconds` was zero.

  def __iter__(self) -> Iterator[_cases.Cases]:
    stats, began = self.stats, time.perf_counter()
    self._seeds.warm_up()
    stats.compile_seconds = time.perf_counter() - began
    self._uncollected = self._compile(uneven=False)
    self._enqueue(self._uncollected)  # Nothing, but the queue learns the scores' types.
    yield self._collect()

    self._zero = self._clock() - stats.seconds
    running = self._launch() if len(self._ahead.seeds) else self._next()
    with _display.Display(stats, self._options, self._fuzzer, self._seeds) as display:
      while running:
        asked = time.perf_counter()
        self._uncollected = done = self._devices.wait(running)
        stats.waiting_seconds += time.perf_counter() - asked
        self._remember(done)
        self._read_clock()
        # The device goes on while the host sorts these cases, unless it needs them.
        if self._cases_may_steer(done):
          self._collect()
        running, cases = self._next(), self._collect()
        self._read_clock()
        self._tally.mark()
        display.update()
        yield cases
    self._tally.close()

  def trace(self) -> None:
    """Traces the parts without running them, which shows their mistakes."""
    _step.step.trace(*self._devices.arguments(self._no_parents(), 0)[0])

  def state(self) -> dict[str, PyTree]:
    """All that the run has come to, as a pytree of arrays. Take it between steps."""
    seeds, counts = self._seeds, (self._dry_steps, self._dry_visits)
    origins = seeds.origins(self._ahead.seeds)
    return {
      "seeds": seeds.state(),
      "by_seed": _tables.select(seeds.progress, slice(seeds.count)),
      "queue": self._queue.state(),
      "scheduler": self._scheduling.state(),
      "ahead": _tables.as_saved(self._ahead) | {"origins": origins},
      "run_state": jax.device_get(self._devices.run_state),
      "seen": self._collector.known.bytes,
      "tally": self._tally.state(),
      "counts": _snapshot.pack([self._collector.removed, *counts]),
    }

  def restore(self, state: dict[str, PyTree]) -> None:
    """Goes on from the `state` of a campaign with the same arguments."""
    self._seeds.restore(state["seeds"])
    _tables.assign(self._seeds.progress, slice(self._seeds.count), state["by_seed"])
    self._queue.restore(state["queue"])
    self._scheduling.restore(state["scheduler"])
    self._ahead = _tables.from_saved(_step.Parents, state["ahead"])
    self._devices.run_state = state["run_state"]
    self._collector.known.bytes = state["seen"]
    self._tally.restore(state["tally"])
    removed, self._dry_steps, self._dry_visits = _snapshot.unpack(state["counts"])
    self._collector.removed = collections.Counter(removed)

  def _clock(self) -> float:
    return time.perf_counter() - self.stats.seed_seconds - self.stats.compile_seconds

  def _read_clock(self) -> None:
    self.stats.seconds = self._clock() - self._zero

  def _next(self) -> _transfers.Running | None:
    """Starts the next step on the device, unless the run is over."""
    stats, self._ahead = self.stats, self._no_parents()
    stats.stopped_by = self._limit_reached()
    while not stats.stopped_by and not len(self._ahead.seeds):
      stats.stopped_by = self._refill()
      if not stats.stopped_by:
        entries, energy = self._scheduling.choose(stats.steps, self._collect)
        self._ahead = self._parents(entries, energy)
    return None if stats.stopped_by else self._launch()

  def _launch(self) -> _transfers.Running:
    energy = self._ahead.energy[self._ahead.energy > 0]
    if self.stats.mutations + energy.sum() == self._options.max_mutations:
      energy = energy[:-1]  # One row that the limit cut short is not worth a program.
    uneven = bool((energy < self._full_energy).any())
    if uneven not in self._compiled:
      self._compile(uneven=uneven)
    return self._devices.launch(self._ahead, self.stats.steps, uneven=uneven)

  def _compile(self, *, uneven: bool) -> _transfers.Done:
    """Runs a step of padding alone, whose empty result has the shapes of any other."""
    began, devices = time.perf_counter(), self._devices
    done = devices.wait(devices.launch(self._no_parents(), 0, uneven=uneven))
    self._compiled.add(uneven)
    self.stats.compile_seconds += time.perf_counter() - began
    return done

  def _cases_may_steer(self, done: _transfers.Done) -> bool:
    """Whether this step's cases could retire a seed or end the run."""
    options, most = self._options, self.stats.cases + self._collector.at_most(done)
    return bool(
      options.cases_per_seed
      or self._fuzzer.scheduler.admit
      or most >= (options.num_cases or math.inf)
      or self._dry_steps + 1 >= _DRY_STEPS
    )

  def _limit_reached(self) -> str:
    stats, options = self.stats, self._options
    spent = {
      "num_cases": stats.cases,
      "max_mutations": stats.mutations,
      "max_seconds": options.max_seconds and _chunks.of_first_process(stats.seconds),
    }
    for name, amount in spent.items():
      if getattr(options, name) is not None and amount >= getattr(options, name):
        return name
    cycles = self._dry_visits / max(stats.seeds, 1)
    dry = self._dry_steps >= _DRY_STEPS and cycles >= self._fuzzer.scheduler.patience
    return "no_new_cases" if dry and self._seeds.all_visited else ""

  def _refill(self) -> str:
    """Lets seeds into the queue; returns why it stays empty, if it does."""
    stats, seeds = self.stats, self._seeds
    drawn = self._admitted() if self._fuzzer.scheduler.admit else self._drawn()
    stats.candidates, stats.seeds = seeds.candidates, seeds.count
    stats.candidates_removed = dict(seeds.removed)
    stats.thresholds = dict(seeds.thresholds)
    if drawn is None:
      return "max_seconds"
    self._queue.add(seeds.entries(drawn), stats.steps)
    return "" if len(self._queue) else "exhausted" if seeds.count else "no_seeds"

  def _drawn(self) -> np.ndarray:
    """The seeds whose turn it is, after any fresh ones."""
    wanted = self._scheduling.intake(self.stats.steps, self._collect)
    fresh = np.zeros(0, np.int32)
    if self._fuzzer.fresh_attack and self._seeds.all_visited:
      fresh = self._seeds.draw_fresh(min(self._options.batch_size or 1, wanted))
    began = time.perf_counter()
    old = self._seeds.draw(wanted - len(fresh), cycle=self._fuzzer.mutator is not None)
    self.stats.seed_seconds += time.perf_counter() - began
    return np.concatenate([fresh, old])

  def _admitted(self) -> np.ndarray | None:
    """The seeds that the scheduler picks; None if time ran out as it screened more."""
    while True:
      chosen, wanted = self._scheduling.admit()
      if not wanted:
        return chosen
      size = self._options.batch_size or 1
      for _ in range(0, wanted, size):
        self._seeds.screen(size)
        self._read_clock()
        if self._limit_reached() == "max_seconds":
          return None

  def _parents(
    self, entries: _queue.Entries, wanted: np.ndarray | None
  ) -> _step.Parents:
    ids, seeds, full = entries.seeds, self._seeds, self._full_energy
    energy = np.broadcast_to(full if wanted is None else wanted, len(ids)).clip(1, full)
    left = (self._options.max_mutations or math.inf) - self.stats.mutations
    energy = np.clip(left - (np.cumsum(energy) - energy), 0, energy).astype(np.int32)
    return _step.Parents(
      parameters=entries.parameters,
      labels=seeds.labels(ids),
      targets=seeds.targets[ids],
      seeds=ids,
      energy=energy,
      is_seed=entries.is_seed,
      is_first=~seeds.visited[ids],
      entry_state=entries.state,
      seed_state=_tables.select(seeds.feedback_state, ids),
    )

  def _no_parents(self) -> _step.Parents:
    return self._parents(self._seeds.entries(np.zeros(0, np.int32)), None)

  def _remember(self, done: _transfers.Done) -> None:
    """Keeps the feedback's state, and queues the children that it chose."""
    parents = done.parents
    self.stats.steps += 1
    self.stats.mutations += int(parents.energy.sum()) if self._fuzzer.mutator else 0
    live = np.flatnonzero(parents.energy)[::-1]
    ids, last = np.unique(parents.seeds[live], return_index=True)
    states = _tables.select(done.seed_state, done.places[live[last]])
    _tables.assign(self._seeds.feedback_state, ids, states)
    self._seeds.visited[ids] = True
    self.stats.seeds_tried = int(self._seeds.visited[: self._seeds.count].sum())
    self._enqueue(done)

  def _enqueue(self, done: _transfers.Done) -> None:
    room = max(self._queue.room - (self._options.batch_size or 1), 0)
    wanted = done.queue & ~self._seeds.retired[done.parents.seeds, None]
    rows, children = np.argwhere(wanted)[:room].T
    new = _tables.select(done.offspring, done.offspring_rows[rows, children])
    entries = _queue.Entries(
      parameters=new.images if new.parameters is None else new.parameters,
      seeds=done.parents.seeds[rows],
      is_seed=np.zeros(len(rows), bool),
      state=new.entry_state,
    )
    self._queue.add(entries, self.stats.steps, new.columns)
    self.stats.queued += len(rows)

  def _collect(self) -> _cases.Cases:
    """The last step's cases. Only the first call sorts and counts them."""
    done, self._uncollected = self._uncollected, None
    if done is None:
      return self._last_cases
    self._last_cases = self._collector.collect(done, self.stats.cases)
    if self._options.cases_per_seed:
      self._queue.drop_lineages(self._seeds.retired)
    self._tally.add(self._last_cases)
    self.stats.mutants_removed = dict(self._collector.removed)
    if len(self._last_cases):
      self._dry_steps = self._dry_visits = 0
    elif len(done.parents.seeds):  # Not the padding, which a resumed run repeats.
      self._dry_steps += 1
      self._dry_visits += int(done.parents.is_seed.sum())
    return self._last_cases
