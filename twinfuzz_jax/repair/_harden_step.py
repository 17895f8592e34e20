"""Hardening's compiled step: mutate a batch against the live weights, then learn."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from twinfuzz_jax import fuzzing, kernels, training
from twinfuzz_jax._runtime import _chunks
from twinfuzz_jax.fuzzing import Context
from twinfuzz_jax.repair._hardeners import Hardener


def _visit(
  hardener: Hardener, augment: tuple[str, ...], context: Context, row: Any
) -> Any:
  """One image's origin and mutant as trained on, and its new offset in units of eps."""
  (image, label, offset, key), budget = row, context.budget
  view_key, start_key, key = jax.random.split(key, 3)
  view = functools.partial(training.augment, augment, view_key)
  origin, put_back = jax.vjp(view, image)
  if hardener.restart is None:
    offset = offset.astype(image.dtype)
    start = kernels.mutate(origin, view(offset), budget.eps, origin, budget)
  else:
    near = kernels.Budget(hardener.restart * budget.eps, budget.norm)
    start = kernels.uniform_in_ball(start_key, origin, near)
  seed = fuzzing.Observation(
    start, origin, label, label, context, seed_state=context.subject(origin)
  )
  mutant = fuzzing.last_child(fuzzing.Fuzzer(mutator=hardener.mutator), seed, key)
  if hardener.restart is not None:
    return origin, mutant, None
  # A crop or flip only selects pixels, so its transpose puts each back in its place.
  change = kernels.finite((mutant - origin) / budget.eps) - view(offset)
  return origin, mutant, (offset + put_back(change)[0]).astype(jnp.float16)


@functools.partial(
  jax.jit,
  static_argnames=("hardener", "augment", "chunk_size"),
  donate_argnames=("state", "offsets"),
)
def steps(
  state: training.State,
  call: training.Call,
  images: jax.Array,
  labels: jax.Array,
  offsets: jax.Array | None,
  budgets: kernels.Budget,
  *,
  hardener: Hardener,
  augment: tuple[str, ...],
  chunk_size: int,
) -> tuple[training.State, jax.Array, jax.Array | None]:
  """A call's updates; returns their summed loss and the new offsets too."""
  size = call.rows.shape[1]
  devices = training.mesh(state.classifier, size, chunk_size)

  def with_origins(logits: jax.Array, labels: jax.Array) -> jax.Array:
    assert hardener.loss
    return hardener.loss(logits[:, 0], logits[:, 1], labels)

  def one(i: jax.Array, carry: Any) -> Any:
    (state, total, offsets), (keys, key) = carry, training.keys_of(call, i)
    budget, *rows = jax.tree.map(lambda a: a[i], (budgets, images, labels, offsets))
    origins, mutants, moved = _chunks.map_rows(
      functools.partial(_visit, hardener, augment),
      Context(state.classifier, budget),
      (*rows, keys),
      jnp.ones(size, bool),
      chunk_size,
      devices.size,
    )
    views = jnp.stack([origins, mutants] if hardener.loss else [mutants], 1)
    batch = training.Batch(views, labels[i], call.weights[i])
    loss = with_origins if hardener.loss else training.cross_entropy
    state, value = training.update(state, batch, call.rates[i], key, chunk_size, loss)
    offsets = jax.tree.map(lambda old, new: old.at[i].set(new), offsets, moved)
    return state, total + value, offsets

  end = jax.lax.fori_loop(0, call.taken, one, (state, jnp.zeros(()), offsets))
  return _chunks.on_every_host(end, devices)
