"""Hardening's compiled step: mutate a batch against the live weights, then learn."""

import functools

import jax
import jax.numpy as jnp

from twinfuzz_jax import kernels, threats, training
from twinfuzz_jax._runtime import _chunks
from twinfuzz_jax.repair import _corpus
from twinfuzz_jax.repair._hardeners import Hardener

_Carry = tuple[training.State, jax.Array, _corpus.Entry]  # With the summed loss.


@functools.partial(
  jax.jit, static_argnames=("hardeners", "augment", "chunk_size", "optimizer")
)
def steps(
  state: training.State,
  batches: training.Batches,
  entries: list[_corpus.Entry],
  ramped: list[threats.Threat],
  first_epoch: jax.Array,
  *,
  hardeners: tuple[Hardener, ...],
  augment: tuple[str, ...],
  chunk_size: int,
  optimizer: training.Optimizer | None = None,
) -> tuple[training.State, training.Report, _corpus.Entry]:
  """A call's S updates. It returns the new `entries` too.

  Args:
    state: Before the first update.
    batches: S batches of B images.
    entries: For each part, `[S, B]` of its corpus; None without one.
    ramped: For each part, the threat of each step, stacked.
    first_epoch: Whether the corpus is still empty.
    hardeners: Each makes the mutants of one part, and may have a loss of its own.
    augment: The names of the augmentations.
    chunk_size: Images per device at once.
    optimizer: As in `training.Recipe`.
  """
  call, images, labels = batches
  size = call.rows.shape[1]
  devices = training.mesh(state.classifier, size, chunk_size)

  reads_origins = any(hardener.loss for hardener in hardeners)

  def loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The mean over the parts. The views are any origin, then each part's mutant."""
    losses = [
      hardener.loss(logits[:, 0], logits[:, view], labels)
      if hardener.loss
      else kernels.cross_entropy(logits[:, view], labels)
      for view, hardener in enumerate(hardeners, int(reads_origins))
    ]
    return sum(losses[1:], losses[0]) / len(losses)

  def one(i: jax.Array, carry: _Carry) -> _Carry:
    (state, total, entries), (keys, key) = carry, training.step_keys(call, i)
    now = jax.tree.map(lambda a: a[i], (ramped, entries))
    visits = [
      _chunks.map_rows(
        functools.partial(_corpus.visit, hardener, augment),
        _corpus.Shared(state.classifier, threat, first_epoch),
        _corpus.Row(images[i], labels[i], entry, keys),
        jnp.ones(size, bool),
        chunk_size,
        devices.size,
      )
      for hardener, threat, entry in zip(hardeners, *now, strict=True)
    ]
    views = [visits[0].origin] * reads_origins + [visit.mutant for visit in visits]
    batch = training.Batch(jnp.stack(views, 1), labels[i], call.weights[i])
    entry = [visit.entry for visit in visits]
    rate = call.rates[i]
    state, value = training.update(state, batch, rate, key, chunk_size, loss, optimizer)
    entries = jax.tree.map(lambda old, new: old.at[i].set(new), entries, entry)
    return state, total + value, entries

  start = (state, jnp.zeros(()), entries)
  state, total, entries = jax.lax.fori_loop(0, call.taken, one, start)
  report = training.report(state, call, total)
  state, report = _chunks.replicated((state, report), devices)
  return state, report, _chunks.on_every_host(entries, devices)
