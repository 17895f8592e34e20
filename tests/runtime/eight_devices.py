"""Prints, as JSON, where rows run and what training moves, on eight CPU devices.

They are given the GPU's policy. This needs a process of its own, since JAX fixes its
devices when it starts.
"""

import collections
import dataclasses
import json

import jax
import numpy as np
from flax import nnx

from twinfuzz_jax import data, kernels, models, repair, training
from twinfuzz_jax._runtime import _chunks, _devices
from twinfuzz_jax.repair import _harden

SHAPE, BATCH, STEPS = (8, 8, 1), 128, 4


class Wide(nnx.Module):
  def __init__(self):
    self.first = nnx.Linear(64, 1024, rngs=nnx.Rngs(0))
    self.last = nnx.Linear(1024, 2, rngs=nnx.Rngs(0))

  def __call__(self, x):
    return self.last(nnx.relu(self.first(x.reshape(len(x), -1))))


def rows_by_device(count):
  """How many real rows each device gets, and how many rows are sent in all."""
  programs, kind = _chunks._BLOCK_PROGRAMS, _devices.policy().kind
  sent, block = [], programs[kind]

  def counted(*arguments):
    sent.append(len(arguments[3]))
    return block(*arguments)

  def where(_, row):
    return row, jax.lax.axis_index(_chunks.AXIS)

  counted.eval_shape, programs[kind] = block.eval_shape, counted
  rows = np.arange(count)
  same, devices = _chunks.map_blocks(where, (), rows.__getitem__, count, 4096, "")
  programs[kind] = block
  np.testing.assert_array_equal(same, rows)
  return {"rows": np.bincount(devices, minlength=8).tolist(), "sent": sum(sent)}


def bytes_per_step(states):
  """What each later step sends and fetches. An implicit transfer is an error."""
  moved, put, get = collections.Counter(), jax.device_put, jax.device_get

  def counted_put(array, sharding):
    placed = put(array, sharding)
    moved["sent"] += placed.addressable_shards[0].data.nbytes  # To each device.
    return placed

  def counted_get(tree):
    arrays = (a for a in jax.tree.leaves(tree) if isinstance(a, jax.Array))
    moved["fetched"] += sum(a.nbytes for a in arrays)
    return get(tree)

  next(states)
  jax.device_put, jax.device_get = counted_put, counted_get
  with jax.transfer_guard("disallow"):
    for _ in range(STEPS):
      last = next(states)
  jax.device_put, jax.device_get = put, get
  leaves = jax.tree.leaves(getattr(last, "training", last))
  return {name: total / STEPS for name, total in moved.items()} | {
    "state": sum(a.nbytes for a in leaves),
    "copies": min(len(a.devices()) * a.is_fully_replicated for a in leaves),
  }


def main():
  jax.config.update("jax_platforms", "cpu")
  jax.config.update("jax_num_cpu_devices", 8)
  kernels.use_all_cores()
  found = {"cpu": rows_by_device(1000)}
  gpu = _devices.POLICIES["gpu"]
  _devices.POLICIES["cpu"] = gpu
  found |= {"gpu": rows_by_device(1000), "gpu, few": rows_by_device(20)}
  found["parents"] = gpu.fuzzing_batch(1)

  # One step to a call, as with a large model.
  _devices.POLICIES["cpu"] = dataclasses.replace(gpu, multiply_adds_per_call=1)
  rng = np.random.default_rng(0)
  split = data.from_arrays(rng.random((BATCH, *SHAPE), "f"), np.arange(BATCH) % 2)
  model = models.wrap(Wide(), SHAPE)
  recipe = training.Recipe(epochs=STEPS + 2, batch_size=BATCH, learning_rate=1e-3)
  first = training.initial_state(model)
  found["training"] = bytes_per_step(training.training_states(first, [split], recipe))
  budget = kernels.Budget(0.1)
  hardener = repair.corpus(budget, steps=1)
  first = _harden.initial_progress(model, split, budget, hardener)
  states = _harden.states(first, split, split[:0], budget, hardener, recipe)
  found["hardening"] = bytes_per_step(states)
  print(json.dumps(found))


if __name__ == "__main__":
  main()
