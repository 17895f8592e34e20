"""Runs a function of one example over a batch: in chunks, on all devices."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from twinfuzz_jax import _errors
from twinfuzz_jax._runtime import _devices, _progress, _resume

PyTree = Any
AXIS = "rows"
_UNSAVED = _resume.Slot()


def mesh(most: int) -> jax.sharding.Mesh:
  """Up to `most` devices along `AXIS`, but at least one of every process.

  So no process computes apart from the others, and all get the very same results.
  """
  devices = jax.devices()
  by_process = [jax.local_devices(i) for i in range(jax.process_count())]
  in_turns = [d for turn in itertools.zip_longest(*by_process) for d in turn if d]
  chosen = in_turns[: max(most, len(by_process))]
  return jax.sharding.Mesh(np.array([d for d in devices if d in chosen]), (AXIS,))


def replicated(results: PyTree, devices: jax.sharding.Mesh) -> PyTree:
  """Under `jit`, gives every device a whole copy."""
  return jax.lax.with_sharding_constraint(results, jax.NamedSharding(devices, jax.P()))


def put(arrays: PyTree, devices: jax.sharding.Mesh, axis: int | None = None) -> PyTree:
  """Sends arrays that every host holds: whole, or split along `axis` if it divides."""

  def one(a: np.ndarray) -> jax.Array:
    spec = jax.P()
    if axis is not None and a.shape[axis] % devices.size == 0:
      spec = jax.P(*[None] * axis, AXIS)
    sharding = jax.NamedSharding(devices, spec)
    if devices.is_multi_process:  # `device_put` would first compare all hosts' copies.
      return jax.make_array_from_callback(a.shape, sharding, lambda index: a[index])
    return jax.device_put(a, sharding)

  return jax.tree.map(lambda a: one(np.asarray(a)), jax.device_get(arrays))


def on_every_host(results: PyTree, devices: jax.sharding.Mesh) -> PyTree:
  """Under `jit`, gathers what each process is to go on with."""
  return replicated(results, devices) if devices.is_multi_process else results


def on_every_device(shared: PyTree, rows: int) -> PyTree:
  """Copies weights to the devices once, instead of at every call on so many rows."""
  if (devices := mesh(rows)).is_multi_process:
    return shared
  return jax.device_put(shared, jax.NamedSharding(devices, jax.P()))


def by_device(
  function: Callable[..., Any], *arrays: jax.Array, per_image: Sequence[bool] = ()
) -> Any:
  """`function(*arrays)`; under a mesh, each device calls it on its own rows.

  The compiler cannot divide a C++ call, and would repeat all of it on every device.
  `per_image` tells which arrays have a row for each image: by default, the first.
  """
  devices = jax.sharding.get_abstract_mesh()
  per_image = per_image or [i == 0 for i in range(len(arrays))]
  if AXIS not in devices.auto_axes or len(arrays[per_image.index(True)]) % devices.size:
    return function(*arrays)
  specs = tuple(jax.P(AXIS) if divided else jax.P() for divided in per_image)
  mapped = jax.shard_map(
    function, in_specs=specs, out_specs=jax.P(AXIS), check_vma=False
  )
  return mapped(*arrays)


def of_first_process(value: float) -> float:
  """The first process's value, so that all decide alike on a reading of the clock."""
  if jax.process_count() == 1:
    return value
  return float(multihost_utils.broadcast_one_to_all(np.float32(value)))


def spread(count: int, size: int, chunk_size: int) -> np.ndarray:
  """Where to put `count` rows in a batch of `size`, so the devices share them."""
  devices, chunks, rows = _layout(size, chunk_size)
  places = np.arange(devices * chunks * rows).reshape(devices, chunks, rows)
  # Row by row in turns among the devices, or else chunk by chunk.
  axes = (1, 2, 0) if _devices.policy().deals_rows else (1, 0, 2)
  order = places.transpose(axes).ravel()
  return np.sort(order[order < size][:count])


def place(rows: PyTree, places: np.ndarray, size: int) -> PyTree:
  """Host arrays of `size` rows: `rows` at `places`, and zeros elsewhere."""

  def one(a: np.ndarray) -> np.ndarray:
    if len(a) == size:
      return a
    padded = np.zeros((size, *a.shape[1:]), a.dtype)
    padded[places] = a
    return padded

  return jax.tree.map(one, rows)


def _layout(
  count: int, chunk_size: int, most: int | None = None
) -> tuple[int, int, int]:
  """Devices, chunks on each, and rows in each."""
  _errors.check_number("chunk_size", chunk_size, 1, whole=True)
  devices = mesh(most or count).size
  share = -(-count // devices)
  chunks = -(-share // chunk_size)
  return devices, chunks, -(-share // chunks)


@jax.custom_batching.custom_vmap
def all_rows(flag: jax.Array) -> jax.Array:
  """Under `vmap`, whether the flag holds for every row; else the flag itself."""
  return flag


all_rows.def_vmap(lambda _, __, flags: (all_rows(flags.all(0)), False))


def map_rows(
  function: Callable[[PyTree, PyTree], PyTree],
  shared: PyTree,
  rows: PyTree,
  live: jax.Array,
  chunk_size: int,
  devices: int | None = None,
) -> PyTree:
  """`function(shared, row)` for each row, with at most `chunk_size` at once per device.

  Chunks that fit the cache are also the fastest on a CPU.

  Args:
    function: A pure function of one example.
    shared: What all rows use, such as weights.
    rows: Arrays with a leading axis `[B]`.
    live: `[B]`, false for padding. A chunk of padding is skipped and gives zeros.
    chunk_size: The largest number of rows under one `vmap`.
    devices: How many to use; by default all.
  """
  count = len(live)
  devices, chunks, size = _layout(count, chunk_size, devices)
  batched = jax.jit(jax.vmap(function, in_axes=(None, 0)))  # Traced once, used twice.

  def on_device(shared: PyTree, rows: PyTree, live: jax.Array) -> PyTree:
    def one(chunk: tuple[PyTree, jax.Array]) -> PyTree:
      def zeros(*args: PyTree) -> PyTree:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(batched, *args))

      return jax.lax.cond(chunk[1].any(), batched, zeros, shared, chunk[0])

    split = jax.tree.map(lambda a: a.reshape(chunks, size, *a.shape[1:]), (rows, live))
    return jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), jax.lax.map(one, split))

  spare = devices * chunks * size - count
  if spare:
    rows = jax.tree.map(lambda a: a[np.arange(count + spare) % count], rows)
    live = jnp.pad(live, (0, spare))
  along = jax.P(AXIS)
  results = jax.shard_map(
    on_device,
    mesh=mesh(devices),
    in_specs=(jax.P(), along, along),
    out_specs=along,
    check_vma=False,
  )(shared, rows, live)
  return on_every_host(jax.tree.map(lambda a: a[:count], results), mesh(devices))


_BLOCK_PROGRAMS = {
  kind: jax.jit(map_rows, static_argnums=(0, 4), compiler_options=policy.block_options)
  for kind, policy in _devices.POLICIES.items()
}


def map_blocks(
  function: Callable[[PyTree, PyTree], PyTree],
  shared: PyTree,
  rows: Callable[[slice], PyTree],
  count: int,
  chunk_size: int,
  description: str,
  slot: _resume.Slot = _UNSAVED,
) -> PyTree:
  """`map_rows` from host to host. On a CPU it compiles once, whatever `count` is.

  `rows` fetches the inputs of one block, so that they need not fit in memory.
  """
  _errors.check_number("chunk_size", chunk_size, 1, whole=True)
  chunks, chunk_size = _devices.policy().block_shape(count, chunk_size)
  size = jax.device_count() * chunks * chunk_size
  shared = on_every_device(shared, size)

  def arguments(start: int) -> tuple[PyTree, np.ndarray]:
    part = slice(start, min(start + size, count))
    places = spread(part.stop - start, size, chunk_size)
    block, live = place((rows(part), np.ones(len(places), bool)), places, size)
    if 0 < len(places) < size:
      # Padding copies its neighbour, so that it keeps no loop running longer.
      nearest = places[np.maximum(np.cumsum(live) - 1, 0)]
      block = jax.tree.map(lambda a: a[nearest], block)
    return (function, shared, block, live, chunk_size), places

  first, program = arguments(0), _BLOCK_PROGRAMS[_devices.policy().kind]
  shapes = program.eval_shape(*first[0])
  results = jax.tree.map(lambda a: np.zeros((count, *a.shape[1:]), a.dtype), shapes)
  done, results = slot.restore((0, results))

  def launch(start: int) -> tuple[PyTree, np.ndarray]:
    inputs, places = arguments(start) if start else first
    return program(*inputs), places

  ahead = None
  with _progress.bar(description, count, "images") as bar:
    bar.update(int(done))
    for start in range(int(done), count, size):
      running, places = ahead or launch(start)
      # The devices go on while the host takes this block in. Not so in a loop that is
      # saved: its blocks are long, and a signal to stop would wait for two.
      is_last = start + size >= count
      ahead = launch(start + size) if slot is _UNSAVED and not is_last else None
      found, done = jax.device_get(running), start + len(places)
      for to, new in zip(jax.tree.leaves(results), jax.tree.leaves(found), strict=True):
        to[start:done] = new[places]
      bar.update(len(places))
      slot.offer((done, results), milestone=done == count)
  return results
