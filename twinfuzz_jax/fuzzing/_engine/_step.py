"""The one device step: B parents in, [B, C] judged children out."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors, kernels
from twinfuzz_jax._runtime import _chunks
from twinfuzz_jax.fuzzing import _parts
from twinfuzz_jax.fuzzing._observation import Context, Observation, PyTree

# What a child must be besides past the fuzzer's own filters.
UNMOVED = "unmoved"  # Its gradient was zero or not finite, or it is in a corner.
UNDECIDED = "undecided"  # Rounding could change its class, so it might not replay.
FEEDBACK = "feedback"  # It turned the child down.
# Unrolled, a child's judging passes also serve the next mutation.
_MAX_UNROLLED = 5


class Parents(NamedTuple):
  """A batch from the queue; every leaf has a leading axis `[B]`."""

  images: Any
  origins: Any
  labels: Any
  targets: Any
  seeds: Any  # Each one's root seed.
  energy: Any  # How many children count; zero for padding.
  is_seed: Any  # Its `entry_state` is still to be made.
  is_first: Any  # Its `seed_state` is still to be made.
  entry_state: PyTree
  seed_state: PyTree


class Outcome(NamedTuple):
  """A step's children, `[B, C]`, and the state after it."""

  images: Any
  columns: dict[str, Any]  # What is stored with a case.
  failed: Any  # The index in `hurdles` of the first one failed; their count if none.
  queue: Any
  entry_state: PyTree
  seed_state: PyTree  # [B]
  run_state: PyTree


def hurdles(fuzzer: _parts.Fuzzer) -> list[str]:
  """The names of all that a child must pass to be a case, in order."""
  return [UNMOVED, *(each.name for each in fuzzer.case_filters), FEEDBACK, UNDECIDED]


def score(each: _parts.Filter, seen: Observation) -> jax.Array:
  value = _parts.one_number(f"The filter {each.name}", each.score(seen))
  return jnp.asarray(value, jnp.float32)


def make_child(
  fuzzer: _parts.Fuzzer, parent: Observation, key: jax.Array
) -> Observation:
  """One mutation, held to the pixel range and the budget whatever the mutator did."""
  if fuzzer.mutator is None:
    return parent
  child = fuzzer.mutator.step(parent, key)
  if not isinstance(child, Observation) or child.image.shape != parent.image.shape:
    raise _errors.InputError(
      "A mutator's step must return parent.replace(image=...), with an image of shape "
      f"{parent.image.shape}."
    )
  image = jnp.where(jnp.isfinite(child.image), child.image, parent.image)
  if fuzzer.bounded:
    return child.replace(image=kernels.project(image, parent.origin, parent.budget))
  return child.replace(image=jnp.clip(image, 0, 1))


def _is_decided(logits: jax.Array) -> jax.Array:
  gap = -kernels.margin(logits, logits.argmax())
  return jnp.isfinite(logits).all() & (gap > kernels.slack(logits))


def _judge(fuzzer: _parts.Fuzzer, child: Observation, before: jax.Array) -> Any:
  columns = {"predictions": child.prediction}
  columns |= {"ssim": child.ssim, "distance": child.distance}
  columns |= {name: function(child) for name, function in fuzzer.scores.items()}
  decided = _is_decided(child.logits)
  if child._context.twin:
    decided &= _is_decided(child.vulnerable_logits)
    other = child.logits if child._context.resistant else child.vulnerable_logits
    columns["twin_predictions"] = kernels.top_class(other)
  filters = (*fuzzer.case_filters, *fuzzer.queue_filters)
  return {
    "image": child.image,
    "entry_state": child.entry_state,
    "columns": columns,
    "scores": {each.name: score(each, child) for each in dict.fromkeys(filters)},
    "measure": fuzzer.feedback.measure(child) if fuzzer.feedback else None,
    UNMOVED: (child.image != before).any(),
    UNDECIDED: decided,
  }


def _children(fuzzer: _parts.Fuzzer, parent: Observation, key: jax.Array) -> Any:
  """`_judge` of each of a parent's children, stacked."""
  mutator, (begin_key, key) = fuzzer.mutator, jax.random.split(key)
  if mutator and mutator.begin:
    parent = parent.replace(visit_state=mutator.begin(parent, begin_key))
  keys = jax.random.split(key, mutator.children if mutator else 1)
  if mutator and mutator.chained and mutator.children > _MAX_UNROLLED:

    def follow(last: Any, key: jax.Array) -> Any:
      child = make_child(fuzzer, parent.replace(**last), key)
      now = {"image": child.image, "entry_state": child.entry_state}
      return now, _judge(fuzzer, child, last["image"])

    first = {"image": parent.image, "entry_state": parent.entry_state}
    return jax.lax.scan(follow, first, keys)[1]
  if mutator and not mutator.chained:
    # A copy, so that what is cached inside the loop stays inside it.
    return jax.lax.map(
      lambda k: _judge(fuzzer, make_child(fuzzer, parent.replace(), k), parent.image),
      keys,
    )
  judged = []
  for each in keys:
    child = make_child(fuzzer, parent, each)
    judged.append(_judge(fuzzer, child, parent.image))
    parent = child
  return jax.tree.map(lambda *leaves: jnp.stack(leaves), *judged)


def initial_state(fuzzer: _parts.Fuzzer, seed: Observation) -> tuple[PyTree, PyTree]:
  """A seed's `entry_state` and `seed_state`."""
  return (
    fuzzer.mutator.init(seed) if fuzzer.mutator else None,
    fuzzer.feedback.init_seed(seed) if fuzzer.feedback else None,
  )


def last_child(fuzzer: _parts.Fuzzer, seed: Observation, key: jax.Array) -> jax.Array:
  """The image that one whole visit to a seed ends on. Judging it costs nothing."""
  seed = seed.replace(entry_state=initial_state(fuzzer, seed)[0])
  return _children(fuzzer, seed, key)["image"][-1]


def _visit(fuzzer: _parts.Fuzzer, shared: Any, row: tuple[Parents, jax.Array]) -> Any:
  (context, key), (p, number) = shared, row
  parent = Observation(
    p.images, p.origins, p.labels, p.targets, context, is_seed=p.is_seed
  )
  entry_state, seed_state = initial_state(fuzzer, parent)
  parent = parent.replace(
    entry_state=jax.tree.map(
      functools.partial(jnp.where, p.is_seed), entry_state, p.entry_state
    ),
    seed_state=jax.tree.map(
      functools.partial(jnp.where, p.is_first), seed_state, p.seed_state
    ),
  )
  return _children(fuzzer, parent, jax.random.fold_in(key, number)), parent.seed_state


def _survivors(
  filters: Sequence[_parts.Filter],
  scores: Mapping[str, jax.Array],
  thresholds: Mapping[str, jax.Array],
  alive: jax.Array,
) -> list[jax.Array]:
  """`alive`, `[B, C]`, then what is left of it after each filter."""
  masks = [alive]
  for each in filters:
    alive &= scores[each.name] >= thresholds[each.name]
    if each.top is not None:
      order = jnp.argsort(jnp.where(alive, -scores[each.name], jnp.inf), axis=1)
      alive &= jnp.argsort(order, axis=1) < each.top
    masks.append(alive)
  return masks


def _merge(feedback: _parts.Feedback, children: _parts.Children) -> _parts.Merged:
  merged = feedback.merge(children)
  if not isinstance(merged, _parts.Merged):
    raise _errors.InputError("A feedback's merge must return a fuzzing.Merged.")
  keep = children.real if jnp.ndim(merged.keep) == 0 else merged.keep
  wanted = (children.real, children.seed_state, children.run_state, children.real)
  for name, *pair in zip(merged._fields, wanted, (*merged[:3], keep), strict=True):
    expected, found = (jax.tree.map(jnp.shape, each) for each in pair)
    if found != expected:
      raise _errors.InputError(
        f"A feedback's merge must return a {name} of shape {expected}, not {found}."
      )
  return merged


@functools.partial(jax.jit, static_argnums=(0, 1))
def step(
  fuzzer: _parts.Fuzzer,
  chunk_size: int,
  context: Context,
  thresholds: Mapping[str, jax.Array],
  parents: Parents,
  seed: jax.Array,
  number: jax.Array,
  rows: jax.Array,
) -> Outcome:
  """Mutates and judges a batch. A parent's randomness is (seed, number, its row)."""
  key, merge_key = jax.random.split(jax.random.fold_in(jax.random.key(seed), number))
  live = parents.energy > 0
  # Accelerators round float32 products by default, and finds must replay.
  with jax.default_matmul_precision("highest"):
    judged, seed_state = _chunks.map_rows(
      functools.partial(_visit, fuzzer),
      (context, key),
      (parents, rows),
      live,
      chunk_size,
    )
  states = (judged["entry_state"], parents.entry_state)
  if len({jax.tree.structure(state) for state in states}) > 1:
    raise _errors.InputError(
      "A mutator must keep the structure of the entry_state that its `init` returns."
    )
  real = jnp.arange(judged[UNMOVED].shape[1]) < parents.energy[:, None]
  may_rest = fuzzer.mutator is None or fuzzer.mutator.may_rest
  moved, scores = real & (may_rest | judged[UNMOVED]), (judged["scores"], thresholds)
  eligible = _survivors(fuzzer.queue_filters, *scores, moved)[-1]
  merged = _parts.Merged(jnp.zeros_like(real), seed_state, context.run_state)
  if fuzzer.feedback:
    seeds = jnp.where(live, parents.seeds, -1)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(merge_key, rows)
    known = (judged["measure"], eligible, real, seeds, *merged[1:3], keys)
    merged = _merge(fuzzer.feedback, _parts.Children(*known))

  masks = _survivors(fuzzer.case_filters, *scores, moved)
  kept = masks[-1] & merged.keep
  failed = jnp.stack([*masks, kept, kept & judged[UNDECIDED]]).sum(0)
  outcome = Outcome(
    judged["image"],
    judged["columns"],
    failed,
    merged.queue & eligible,
    judged["entry_state"],
    merged.seed_state,
    merged.run_state,
  )
  return _chunks.on_every_host(outcome, _chunks.mesh(len(live)))
