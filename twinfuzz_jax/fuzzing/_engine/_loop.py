"""The one host loop: seeds in, a step on the device, cases and new entries out."""

import collections
import dataclasses
import functools
import math
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from twinfuzz_jax import _errors, attacks, data, kernels, models
from twinfuzz_jax._runtime import _chunks, _progress
from twinfuzz_jax.fuzzing import _cases, _options, _parts, _snapshot, _stats
from twinfuzz_jax.fuzzing._engine import _crafted, _harvest, _queue, _seeds, _step
from twinfuzz_jax.fuzzing._engine._harvest import Batch
from twinfuzz_jax.fuzzing._observation import Context, Observation

# The queue's capacity. Its last batch is kept for seeds, and children that do not fit
# are not queued.
_QUEUED_BATCHES = 9
_DRY_STEPS = 10  # The fewest steps without a case after which it gives up.


def _check(fuzzer: _parts.Fuzzer, context: Context, split: data.Split) -> None:
  if context.vulnerable and context.resistant:
    raise _errors.InputError("The subject is one twin; pass only the other.")
  if fuzzer.needs_twin and not context.twin:
    raise _errors.InputError(
      "This fuzzer needs two models. Pass the subject's twin as `vulnerable` or "
      "`resistant`; training.adversarial_examples helps derive one."
    )
  for model in filter(None, (context.subject, context.twin)):
    labels = np.zeros(0) if split.labels is None else split.labels
    attacks.check_inputs(model, split.image_shape, labels)
  fuzzer.check(context.subject)
  for name in fuzzer.scores.keys() & {*_cases.COLUMNS, "twin_predictions"}:
    raise _errors.InputError(f"A case already has {name!r}. Rename that score.")
  host = (_step.UNMOVED, _step.FEEDBACK, _step.UNDECIDED, *_harvest.REFUSALS)
  for name in _parts.filters_of(fuzzer).keys() & {*host, _seeds.MISCLASSIFIED}:
    raise _errors.InputError(f"The name {name!r} is taken. Rename that filter.")


class Campaign:
  """A fuzzing run. Iterating runs it, and yields each step's `Cases`.

  Nothing is kept of them, so memory does not grow; `stats` is always current.
  The arguments are those of `fuzz`.
  """

  def __init__(
    self,
    fuzzer: _parts.Fuzzer,
    subject: models.Classifier,
    split: data.Split,
    budget: kernels.Budget,
    options: _options.Options | None = None,
    *,
    vulnerable: models.Classifier | None = None,
    resistant: models.Classifier | None = None,
    starts: np.ndarray | None = None,
    prepared: Any = None,
    candidates: _crafted.CandidateCache | None = None,
  ) -> None:
    context = Context(subject, budget, vulnerable, resistant)
    _check(fuzzer, context, split)
    if starts is not None and starts.shape != (len(split), *split.image_shape):
      raise _errors.InputError(
        f"`starts` has shape {starts.shape}, but needs an image for each of {split}."
      )
    options = options or _options.Options()
    options = _options.with_defaults(options, fuzzer, subject, len(split))
    if prepared is None and fuzzer.prepare:
      prepared = fuzzer.prepare(subject, split, options.seed)
    prepared, run_state = {**(prepared or {}), **fuzzer.given}, None
    if fuzzer.feedback:
      run_state = fuzzer.feedback.init_run(resistant or subject, prepared)
    self._context = dataclasses.replace(
      context,
      prepared=prepared,
      run_state=jax.tree.map(np.asarray, run_state),
      search_precision=kernels.BFLOAT16 if options.bfloat16 else None,
    )
    self._fuzzer, self._options = fuzzer, options
    self._size, self._chunk_size = options.batch_size or 1, options.chunk_size or 1
    self._padded_size = self._size
    self.stats = _stats.Stats()

    began = time.perf_counter()
    chosen = fuzzer.seed_attack if options.seed_attack is None else options.seed_attack
    seed_attack = [
      attacks.named([a], {})[0] if isinstance(a, str) else a for a in chosen
    ]
    self._seeds = _seeds.Seeds(
      fuzzer, self._context, split, starts, seed_attack, options, candidates
    )
    self.stats.seed_seconds = time.perf_counter() - began

    image, number = np.zeros(split.image_shape, np.float32), np.zeros((), np.int32)
    self._entry_state, seed_state = jax.eval_shape(
      lambda *fields: _step.initial_state(fuzzer, Observation(*fields)),
      *(image, image, number, number, self._context),
    )
    entry = _queue.Entries(image, number, np.zeros((), bool), self._entry_state)
    self._queue = _queue.Queue(entry, _QUEUED_BATCHES * self._size)
    self._seed_state = _queue.rows_like(seed_state, self._seeds.capacity)
    self._visited = np.zeros(self._seeds.capacity, bool)
    self._harvest = _harvest.Harvest(_step.hurdles(fuzzer), self._seeds, options)
    self._tally = _stats.Tally(self.stats)
    self._dry_steps = self._dry_visits = 0
    self._ahead = self._no_parents()  # Of the step that the device is working on.

  def __iter__(self) -> Iterator[_cases.Cases]:
    stats, began = self.stats, time.perf_counter()
    # A step of padding alone compiles, and gives an empty result its shapes.
    none_found = self._collect(self._wait(self._launch(self._no_parents())))
    stats.compile_seconds = time.perf_counter() - began
    yield none_found

    began = time.perf_counter() - stats.seed_seconds - stats.seconds
    running = self._launch(self._ahead) if len(self._ahead.seeds) else self._next()
    with _progress.bar("fuzzing", self._options.num_cases, "cases") as bar:
      bar.update(stats.cases)
      while running:
        asked = time.perf_counter()
        done = self._wait(running)
        stats.waiting_seconds += time.perf_counter() - asked
        self._remember(done)
        stats.seconds = time.perf_counter() - began - stats.seed_seconds
        # The device goes on while the host sorts these cases, unless it needs them.
        if self._cases_may_steer(done):
          cases, running = self._collect(done), self._next()
        else:
          running, cases = self._next(), self._collect(done)
        bar.update(len(cases))
        stats.seconds = time.perf_counter() - began - stats.seed_seconds
        self._tally.mark()
        yield cases
    self._tally.close()

  def _next(self) -> Batch | None:
    """Starts the next step on the device, unless the run is over."""
    stats, self._ahead = self.stats, self._no_parents()
    stats.stopped_by = self._limit_reached() or self._refill()
    if stats.stopped_by:
      return None
    scheduler, seed = self._fuzzer.scheduler, self._options.seed
    chosen = self._queue.ask(scheduler, self._size, stats.steps, seed)
    self._ahead = self._parents(*chosen)
    return self._launch(self._ahead)

  def _cases_may_steer(self, done: Batch) -> bool:
    """Whether this step's cases could retire a seed or end the run."""
    options, most = self._options, self.stats.cases + self._harvest.at_most(done)
    return bool(
      options.cases_per_seed
      or most >= (options.num_cases or math.inf)
      or self._dry_steps + 1 >= _DRY_STEPS
    )

  def state(self) -> dict[str, Any]:
    """All that the run has come to, as a pytree of arrays. Take it between steps."""
    made = slice(self._seeds.count)
    by_seed = (self._seed_state, self._visited, self._harvest.found)
    return {
      "seeds": self._seeds.state(),
      "by_seed": _queue.select(by_seed, made),
      "queue": self._queue.state(),
      "ahead": self._ahead,
      "run_state": self._context.run_state,
      "seen": self._harvest.seen.bytes,
      "tally": self._tally.state(),
      "counts": _snapshot.pack(
        [self._harvest.removed, self._dry_steps, self._dry_visits]
      ),
    }

  def restore(self, state: dict[str, Any]) -> None:
    """Goes on from the `state` of a campaign with the same arguments."""
    self._seeds.restore(state["seeds"])
    by_seed = (self._seed_state, self._visited, self._harvest.found)
    _queue.assign(by_seed, slice(self._seeds.count), state["by_seed"])
    self._queue.restore(state["queue"])
    self._ahead = state["ahead"]
    self._context = dataclasses.replace(self._context, run_state=state["run_state"])
    self._harvest.seen.bytes = state["seen"]
    self._tally.restore(state["tally"])
    removed, self._dry_steps, self._dry_visits = _snapshot.unpack(state["counts"])
    self._harvest.removed = collections.Counter(removed)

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
    stats, seeds, began = self.stats, self._seeds, time.perf_counter()
    wanted = self._fuzzer.scheduler.intake(self._queue.waiting(stats.steps), self._size)
    wanted = min(max(wanted, 0), self._queue.room)
    drawn = seeds.draw(wanted, cycle=self._fuzzer.mutator is not None)
    stats.seed_seconds += time.perf_counter() - began
    stats.candidates, stats.seeds = seeds.candidates, seeds.count
    stats.candidates_removed = dict(seeds.removed)
    stats.thresholds = dict(seeds.thresholds)
    self._queue.tell(self._seed_entries(drawn), stats.steps)
    return "" if len(self._queue) else "exhausted" if seeds.count else "no_seeds"

  def _seed_entries(self, ids: np.ndarray) -> _queue.Entries:
    blank = _queue.rows_like(self._entry_state, len(ids))
    return _queue.Entries(self._seeds.images[ids], ids, np.ones(len(ids), bool), blank)

  def _parents(self, entries: _queue.Entries, energy: Any) -> _step.Parents:
    ids, mutator, seeds = entries.seeds, self._fuzzer.mutator, self._seeds
    most = mutator.children if mutator else 1
    energy = np.clip(
      np.broadcast_to(most if energy is None else energy, len(ids)), 1, most
    )
    left = (self._options.max_mutations or math.inf) - self.stats.mutations
    energy = np.clip(left - (np.cumsum(energy) - energy), 0, energy).astype(np.int32)
    origins = seeds.split[seeds.rows[ids]]
    return _step.Parents(
      images=entries.images,
      origins=origins.images,
      labels=origins.labels,
      targets=seeds.targets[ids],
      seeds=ids,
      energy=energy,
      is_seed=entries.is_seed,
      is_first=~self._visited[ids],
      entry_state=entries.state,
      seed_state=_queue.select(self._seed_state, ids),
    )

  def trace(self) -> None:
    """Traces the parts without running them, which shows their mistakes."""
    _step.step.trace(*self._arguments(self._no_parents())[0])

  def _no_parents(self) -> _step.Parents:
    return self._parents(self._seed_entries(np.zeros(0, np.int32)), None)

  def _arguments(self, parents: _step.Parents) -> tuple[tuple[Any, ...], np.ndarray]:
    """The step's arguments, and the row of its batch at which each parent lies."""
    count, known = len(parents.seeds), self._seeds.thresholds
    places = _chunks.spread(count, self._padded_size, self._chunk_size)
    batch, rows = _chunks.place((parents, np.arange(count)), places, self._padded_size)
    thresholds = {
      n: np.float32(known.get(n, 0)) for n in _parts.filters_of(self._fuzzer)
    }
    numbers = (np.uint32(self._options.seed), np.uint32(self.stats.steps), rows)
    static = (self._fuzzer, self._chunk_size)
    context = dataclasses.replace(self._fixed, run_state=self._context.run_state)
    return (*static, context, thresholds, batch, *numbers), places

  @functools.cached_property
  def _fixed(self) -> Context:
    return _chunks.on_every_device(self._context, self._padded_size)

  def _launch(self, parents: _step.Parents) -> Batch:
    arguments, places = self._arguments(parents)
    return Batch(parents, _step.step(*arguments), places)

  def _wait(self, running: Batch) -> Batch:
    return running._replace(outcome=jax.device_get(running.outcome))

  def _remember(self, done: Batch) -> None:
    """Keeps the feedback's state, and queues the children that it chose."""
    parents, outcome, places = done
    self.stats.steps += 1
    self.stats.mutations += int(parents.energy.sum()) if self._fuzzer.mutator else 0
    self._context = dataclasses.replace(self._context, run_state=outcome.run_state)
    live = np.flatnonzero(parents.energy)[::-1]
    ids, last = np.unique(parents.seeds[live], return_index=True)
    states = _queue.select(outcome.seed_state, places[live[last]])
    _queue.assign(self._seed_state, ids, states)
    self._visited[ids] = True
    room = max(self._queue.room - self._size, 0)
    rows, children = np.argwhere(outcome.queue[places])[:room].T
    images, state = _queue.select(
      (outcome.images, outcome.entry_state), (places[rows], children)
    )
    entries = _queue.Entries(
      images, parents.seeds[rows], np.zeros(len(rows), bool), state
    )
    self._queue.tell(entries, self.stats.steps)
    self.stats.queued += len(rows)

  def _collect(self, done: Batch) -> _cases.Cases:
    cases = self._harvest.collect(done, self.stats.cases)
    if self._options.cases_per_seed:
      self._queue.drop_lineages(self._seeds.finished)
    self._tally.add(cases)
    self.stats.mutants_removed = dict(self._harvest.removed)
    if len(cases):
      self._dry_steps = self._dry_visits = 0
    elif len(done.parents.seeds):  # Not the padding, which a resumed run repeats.
      self._dry_steps += 1
      self._dry_visits += int(done.parents.is_seed.sum())
    return cases
