"""Hardening's compiled step: mutate a batch against the live weights, then learn."""

import functools

import jax
import jax.numpy as jnp

from twinfuzz_jax import threats, training
from twinfuzz_jax._runtime import _chunks
from twinfuzz_jax.repair import _corpus
from twinfuzz_jax.repair._hardeners import Hardener

_Carry = tuple[training.State, jax.Array, _corpus.Entry]  # With the summed loss.


@functools.partial(jax.jit, static_argnames=("hardener", "augment", "chunk_size"))
def steps(
  state: training.State,
  batches: training.Batches,
  entries: _corpus.Entry,
  ramped: threats.Threat,
  first_epoch: jax.Array,
  *,
  hardener: Hardener,
  augment: tuple[str, ...],
  chunk_size: int,
) -> tuple[training.State, training.Report, _corpus.Entry]:
  """A call's S updates. It returns the new `entries` too.

  Args:
    state: Before the first update.
    batches: S batches of B images.
    entries: `[S, B]` of the corpus; None without one.
    ramped: The threat of each step, stacked.
    first_epoch: Whether the corpus is still empty.
    hardener: Makes the mutants, and may have a loss of its own.
    augment: The names of the augmentations.
    chunk_size: Images per device at once.
  """
  call, images, labels = batches
  size = call.rows.shape[1]
  devices = training.mesh(state.classifier, size, chunk_size)

  def with_origins(logits: jax.Array, labels: jax.Array) -> jax.Array:
    assert hardener.loss
    return hardener.loss(logits[:, 0], logits[:, 1], labels)

  def one(i: jax.Array, carry: _Carry) -> _Carry:
    (state, total, entries), (keys, key) = carry, training.step_keys(call, i)
    threat, entry = jax.tree.map(lambda a: a[i], (ramped, entries))
    origins, mutants, entry = _chunks.map_rows(
      functools.partial(_corpus.visit, hardener, augment),
      _corpus.Shared(state.classifier, threat, first_epoch),
      _corpus.Row(images[i], labels[i], entry, keys),
      jnp.ones(size, bool),
      chunk_size,
      devices.size,
    )
    views = jnp.stack([origins, mutants] if hardener.loss else [mutants], 1)
    batch = training.Batch(views, labels[i], call.weights[i])
    loss = with_origins if hardener.loss else training.first_view_loss
    rate = call.rates[i]
    state, value = training.adam_step(state, batch, rate, key, chunk_size, loss)
    entries = jax.tree.map(lambda old, new: old.at[i].set(new), entries, entry)
    return state, total + value, entries

  start = (state, jnp.zeros(()), entries)
  state, total, entries = jax.lax.fori_loop(0, call.taken, one, start)
  report = training.report(state, call, total)
  state, report = _chunks.replicated((state, report), devices)
  return state, report, _chunks.on_every_host(entries, devices)
