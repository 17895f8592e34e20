"""Runs a function of one example over a batch: in chunks, on all local devices."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors

PyTree = Any
AXIS = "rows"
_MAX_CPU_DEVICES = 32


def use_all_cores() -> None:
  """Makes one JAX CPU device per core, so that batches are shared among them.

  Call it before any other JAX work; afterwards, or where the device count is
  set already, it does nothing. The command line calls it itself.
  """
  configured = jax.config.jax_num_cpu_devices != -1  # type: ignore[attr-defined]
  if configured or "host_platform_device_count" in os.environ.get("XLA_FLAGS", ""):
    return
  affinity = getattr(os, "sched_getaffinity", None)
  cores = len(affinity(0)) if affinity else os.cpu_count() or 1
  with contextlib.suppress(RuntimeError):
    jax.config.update("jax_num_cpu_devices", min(cores, _MAX_CPU_DEVICES))


def mesh(most: int) -> jax.sharding.Mesh:
  """Up to `most` local devices, along `AXIS`."""
  return jax.sharding.Mesh(np.array(jax.local_devices()[: max(most, 1)]), (AXIS,))


def pad_rows(rows: PyTree, size: int) -> PyTree:
  """Lengthens host arrays to `size` rows with zeros."""

  def pad(a: np.ndarray) -> np.ndarray:
    if len(a) == size:
      return a
    return np.concatenate([a, np.zeros((size - len(a), *a.shape[1:]), a.dtype)])

  return jax.tree.map(pad, rows)


def map_rows(
  function: Callable[[PyTree, PyTree], PyTree],
  shared: PyTree,
  rows: PyTree,
  live: jax.Array,
  chunk_size: int,
) -> PyTree:
  """`function(shared, row)` for each row, with at most `chunk_size` at once per device.

  Chunks that fit the cache are also the fastest on a CPU.

  Args:
    function: A pure function of one example.
    shared: What all rows use, such as weights.
    rows: Arrays with a leading axis `[B]`.
    live: `[B]`, false for padding. A chunk of padding is skipped and gives zeros.
    chunk_size: The largest number of rows under one `vmap`.
  """
  if chunk_size < 1:
    raise _errors.InputError(f"chunk_size must be 1 or more, not {chunk_size}.")
  count = len(live)
  devices = mesh(count)
  share = -(-count // devices.size)
  chunks = -(-share // chunk_size)
  size = -(-share // chunks)
  batched = jax.jit(jax.vmap(function, in_axes=(None, 0)))  # Traced once, used twice.

  def on_device(shared: PyTree, rows: PyTree, live: jax.Array) -> PyTree:
    def one(chunk: tuple[PyTree, jax.Array]) -> PyTree:
      def zeros(*args: PyTree) -> PyTree:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(batched, *args))

      return jax.lax.cond(chunk[1].any(), batched, zeros, shared, chunk[0])

    split = jax.tree.map(lambda a: a.reshape(chunks, size, *a.shape[1:]), (rows, live))
    return jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), jax.lax.map(one, split))

  spare = devices.size * chunks * size - count
  if spare:
    rows = jax.tree.map(lambda a: a[np.arange(count + spare) % count], rows)
    live = jnp.pad(live, (0, spare))
  along = jax.P(AXIS)
  results = jax.shard_map(
    on_device,
    mesh=devices,
    in_specs=(jax.P(), along, along),
    out_specs=along,
    check_vma=False,
  )(shared, rows, live)
  return jax.tree.map(lambda a: a[:count], results)
