"""The one device step: B parents in, [B, C] judged children out."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors, kernels, threats
from twinfuzz_jax._runtime import _chunks, _devices
from twinfuzz_jax.fuzzing import _mutation, _observation, _parts
from twinfuzz_jax.fuzzing._observation import Context, Observation, PyTree

# Why a child is no case, besides the fuzzer's own filters.
UNMOVED = "unmoved"  # It equals its parent: no usable gradient, or no room to move.
UNDECIDED = "undecided"  # Rounding could change its class, so it might not replay.
FEEDBACK = "feedback"  # The feedback's `keep` was false for it.


class Parents(NamedTuple):
  """The queue entries to mutate; every leaf has a leading axis `[B]`."""

  parameters: threats.Parameters  # For the ball, the images.
  labels: np.ndarray
  targets: np.ndarray
  seeds: np.ndarray  # Each one's root seed.
  energy: np.ndarray  # How many children count; zero for padding.
  is_seed: np.ndarray  # Its `entry_state` is still to be made.
  is_first: np.ndarray  # Its `seed_state` is still to be made.
  entry_state: PyTree
  seed_state: PyTree


class Batch(NamedTuple):
  """Parents, padded to the step's size."""

  parents: Parents
  origins: np.ndarray | jax.Array  # Clean images, or their rows in `Shared.origins`.
  numbers: np.ndarray  # Each one's position before padding, which decides its key.


class Shared(NamedTuple):
  """What all rows of a step read."""

  context: Context
  thresholds: Mapping[str, np.float32]
  origins: jax.Array | None  # All clean images, if they stay on the devices.
  seed: np.uint32
  step_number: np.uint32


class Offspring(NamedTuple):
  """What the host needs of a child that it stores or queues."""

  images: np.ndarray
  parameters: threats.Parameters  # None for the ball, whose parameters are `images`.
  columns: dict[str, np.ndarray]  # What is stored with a case.
  entry_state: PyTree


class Outcome(NamedTuple):
  """A step's children, `[B, C]`, and the state after it."""

  offspring: Offspring
  passed: jax.Array  # How many of `case_checks` it passed before it failed one.
  queue: jax.Array
  seed_state: PyTree  # [B]
  run_state: PyTree


class _Judged(NamedTuple):
  offspring: Offspring
  filter_scores: dict[str, jax.Array]
  measure: PyTree
  moved: jax.Array
  decided: jax.Array


def case_checks(fuzzer: _parts.Fuzzer) -> list[str]:
  """The names of all that a child must pass to be a case, in order."""
  return [UNMOVED, *(f.name for f in fuzzer.case_filters), FEEDBACK, UNDECIDED]


def filter_score(part: _parts.Filter, observation: Observation) -> jax.Array:
  value = _parts.one_number(f"The filter {part.name}", part.score(observation))
  return jnp.asarray(value, jnp.float32)


def scores(
  fuzzer: _parts.Fuzzer, threat: threats.Threat
) -> dict[str, _parts.Objective]:
  """The scores that cases store and schedulers see."""
  own: dict[str, _parts.Objective]
  own = {"ssim": lambda child: child.ssim, "distance": lambda child: child.distance}
  if not threats.is_ball(threat):
    own["severity"] = lambda child: jnp.asarray(child.severity, jnp.float32)
  if isinstance(threat, threats.AnyOf):
    own["threat"] = lambda child: child.parameters[threats.KIND]
  return own | dict(fuzzer.scores)


def categories(fuzzer: _parts.Fuzzer, threat: threats.Threat) -> dict[str, np.ndarray]:
  """For each score that is an index, the names that cases store in its place."""
  names = {"threat": threat.names} if isinstance(threat, threats.AnyOf) else {}
  return {k: np.array(v, str) for k, v in (names | dict(fuzzer.categories)).items()}


def initial_state(fuzzer: _parts.Fuzzer, seed: Observation) -> tuple[PyTree, PyTree]:
  """A seed's `entry_state` and `seed_state`."""
  return (
    fuzzer.mutator.init(seed) if fuzzer.mutator else None,
    fuzzer.feedback.init_seed(seed) if fuzzer.feedback else None,
  )


def _is_decided(logits: jax.Array) -> jax.Array:
  gap = -kernels.margin(logits, logits.argmax())
  return jnp.isfinite(logits).all() & (gap > kernels.slack(logits))


def _has_moved(child: Observation, parent: Observation) -> jax.Array:
  if threats.is_ball(child.budget):
    return (child.image != parent.image).any()
  changed = jax.tree.map(jnp.not_equal, child.parameters, parent.parameters)
  moved = jnp.array([leaf.any() for leaf in jax.tree.leaves(changed)]).any()
  # With few parameters, an attack often leaves a seed at the limit, where no mutation
  # can move it further. It may still be a case, and its copies are dropped as repeats.
  is_changed = threats.strength(child.budget, child.origin, child.parameters) > 0
  return moved | (child.is_seed & is_changed)


def _judge(fuzzer: _parts.Fuzzer, child: Observation, parent: Observation) -> _Judged:
  columns = {"predictions": child.prediction}
  columns |= {name: f(child) for name, f in scores(fuzzer, child.budget).items()}
  decided = _is_decided(child.logits)
  if child._context.twin:
    decided &= _is_decided(child.vulnerable_logits)
    other = child.logits if child._context.resistant else child.vulnerable_logits
    columns["twin_predictions"] = kernels.top_class(other)
  filters = dict.fromkeys((*fuzzer.case_filters, *fuzzer.queue_filters))
  return _Judged(
    Offspring(child.image, child._parameters, columns, child.entry_state),  # type: ignore[arg-type]
    filter_scores={f.name: filter_score(f, child) for f in filters},
    measure=fuzzer.feedback.measure(child) if fuzzer.feedback else None,
    moved=_has_moved(child, parent),
    decided=decided,
  )


def _visit(
  fuzzer: _parts.Fuzzer, uneven: bool, shared: tuple[Context, jax.Array], row: PyTree
) -> tuple[_Judged, PyTree]:
  """One row of a `Batch`: its judged children, and its root seed's state."""
  (context, key), (p, origin, number) = shared, row
  parent = _observation.observe(context, p.parameters, origin, p.labels, p.targets)
  parent = parent.replace(is_seed=p.is_seed)
  entry_state, seed_state = initial_state(fuzzer, parent)
  if fuzzer.scheduler.admit:  # Screening has made it, so the compiler drops this one.
    seed_state = p.seed_state
  parent = parent.replace(
    entry_state=jax.tree.map(
      functools.partial(jnp.where, p.is_seed), entry_state, p.entry_state
    ),
    seed_state=jax.tree.map(
      functools.partial(jnp.where, p.is_first), seed_state, p.seed_state
    ),
  )
  judged = _mutation.visit(
    fuzzer.mutator,
    parent,
    jax.random.fold_in(key, number),
    functools.partial(_judge, fuzzer),
    bounded=fuzzer.bounded,
    energy=p.energy if uneven else None,
  )
  return judged, parent.seed_state


def _by_energy(energy: jax.Array) -> jax.Array:
  """An order of rows in which a chunk has like energies, and devices have like work."""
  devices = _chunks.mesh(len(energy)).size
  dealt = np.argsort(np.arange(len(energy)) % devices, kind="stable")
  return jnp.argsort(-energy, stable=True)[dealt]


def _survivors(
  filters: Sequence[_parts.Filter],
  scores: Mapping[str, jax.Array],
  thresholds: Mapping[str, np.float32],
  alive: jax.Array,
) -> list[jax.Array]:
  """`alive`, `[B, C]`, then what is left of it after each filter."""
  masks = [alive]
  for part in filters:
    alive &= scores[part.name] >= thresholds[part.name]
    if part.top is not None:
      order = jnp.argsort(jnp.where(alive, -scores[part.name], jnp.inf), axis=1)
      alive &= jnp.argsort(order, axis=1) < part.top
    masks.append(alive)
  return masks


def _merge(feedback: _parts.Feedback, children: _parts.Children) -> _parts.Merged:
  merged = feedback.merge(children)
  if not isinstance(merged, _parts.Merged):
    raise _errors.InputError("A feedback's merge must return a fuzzing.Merged.")
  keep = children.real if jnp.ndim(merged.keep) == 0 else merged.keep
  wanted = (children.real, children.seed_state, children.run_state, children.real)
  for name, *pair in zip(merged._fields, wanted, (*merged[:3], keep), strict=True):
    expected, found = map(threats.shapes_of, pair)
    if found != expected:
      raise _errors.InputError(
        f"A feedback's merge must return a {name} of shape {expected}, not {found}."
      )
  # The next step may take it as it is, and a weak type would compile that step anew.
  run_state = jax.tree.map(
    lambda a: jnp.asarray(a, jnp.result_type(a)), merged.run_state
  )
  return merged._replace(run_state=run_state)


def _advance(
  fuzzer: _parts.Fuzzer, chunk_size: int, shared: Shared, batch: Batch, uneven: bool
) -> Outcome:
  context, parents = shared.context, batch.parents
  key = jax.random.fold_in(jax.random.key(shared.seed), shared.step_number)
  key, merge_key = jax.random.split(key)
  order = _by_energy(jnp.asarray(parents.energy)) if uneven else None
  rows = batch if order is None else jax.tree.map(lambda a: a[order], batch)
  if shared.origins is not None:
    rows = rows._replace(origins=shared.origins[rows.origins])
  # Accelerators round float32 products by default, and finds must replay.
  with jax.default_matmul_precision(_devices.policy().judging_precision):
    visited = _chunks.map_rows(
      functools.partial(_visit, fuzzer, uneven),
      (context, key),
      rows,
      jnp.asarray(rows.parents.energy > 0),
      chunk_size,
    )
  if order is not None:
    visited = jax.tree.map(lambda a: a[jnp.argsort(order)], visited)
  judged, seed_state = visited
  states = (judged.offspring.entry_state, parents.entry_state)
  if len({jax.tree.structure(state) for state in states}) > 1:
    raise _errors.InputError(
      "A mutator must keep the structure of the entry_state that its `init` returns."
    )

  real = jnp.arange(judged.moved.shape[1]) < parents.energy[:, None]
  may_rest = fuzzer.mutator is None or fuzzer.mutator.may_rest
  moved = real & (may_rest | judged.moved)
  filtered = (judged.filter_scores, shared.thresholds, moved)
  eligible = _survivors(fuzzer.queue_filters, *filtered)[-1]
  merged = _parts.Merged(jnp.zeros_like(real), seed_state, context.run_state)
  if fuzzer.feedback:
    children = _parts.Children(
      measures=judged.measure,
      eligible=eligible,
      real=real,
      seeds=jnp.where(parents.energy > 0, parents.seeds, -1),
      seed_state=seed_state,
      run_state=context.run_state,
      keys=jax.vmap(jax.random.fold_in, (None, 0))(merge_key, batch.numbers),
    )
    merged = _merge(fuzzer.feedback, children)

  masks = _survivors(fuzzer.case_filters, *filtered)
  kept = masks[-1] & merged.keep
  outcome = Outcome(
    judged.offspring,
    passed=jnp.stack([*masks, kept, kept & judged.decided]).sum(0),
    queue=merged.queue & eligible,
    seed_state=merged.seed_state,
    run_state=merged.run_state,
  )
  return _chunks.on_every_host(outcome, _chunks.mesh(len(real)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def step(
  fuzzer: _parts.Fuzzer, chunk_size: int, shared: Shared, batch: Batch
) -> Outcome:
  """Mutates and judges a batch. A parent's randomness is (seed, step, its number)."""
  return _advance(fuzzer, chunk_size, shared, batch, uneven=False)


@functools.partial(jax.jit, static_argnums=(0, 1))
def uneven_step(
  fuzzer: _parts.Fuzzer, chunk_size: int, shared: Shared, batch: Batch
) -> Outcome:
  """`step`, but a chunk skips the children that none of its rows has the energy for.

  It is a program of its own, since its branches keep a mutation from reusing the passes
  that judged its parent.
  """
  return _advance(fuzzer, chunk_size, shared, batch, uneven=True)
