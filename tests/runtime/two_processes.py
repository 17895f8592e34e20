"""One of two processes with two devices each. It prints hashes of what it trains.

The batches are too small for all four devices, and one does not divide evenly.
"""

import hashlib
import sys

import jax
import numpy as np
from flax import nnx

from twinfuzz_jax import data, kernels, models, repair, training
from twinfuzz_jax._runtime import _chunks, _processes


class Normalised(nnx.Module):
  def __init__(self):
    self.norm = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    self.dense = nnx.Linear(64, 2, rngs=nnx.Rngs(0))

  def __call__(self, x):
    return self.dense(self.norm(x).reshape(len(x), -1))


def main(address, index):
  jax.config.update("jax_platforms", "cpu")
  jax.config.update("jax_num_cpu_devices", 2)
  kernels.use_all_cores()
  _processes.join(address, 2, int(index))
  for most in (1, 2, 3):
    assert {d.process_index for d in _chunks.mesh(most).devices} == {0, 1}
  images = np.random.default_rng(0).random((24, 8, 8, 1), "f")
  split = data.from_arrays(images, np.arange(24) % 2)
  model = models.wrap(Normalised(), (8, 8, 1))
  trained = training.train(model, split, training.Recipe(epochs=2, batch_size=7))
  recipe = training.Recipe(epochs=2, batch_size=8)
  hardened = repair.harden(model, split, split, kernels.Budget(0.1), recipe=recipe)
  for result in (model, trained, hardened.classifier):
    arrays = b"".join(np.asarray(a).tobytes() for a in jax.tree.leaves(result))
    print("weights", hashlib.sha256(arrays).hexdigest())


if __name__ == "__main__":
  main(*sys.argv[1:])
