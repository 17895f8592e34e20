"""What crosses between the host and an accelerator in one step.

CPU devices under an accelerator's policy stand in for one.
"""

import collections
import dataclasses
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from twinfuzz_jax import data, fuzzers, fuzzing, kernels, models
from twinfuzz_jax._runtime import _devices

GPU = _devices.POLICIES["gpu"]
PARENTS, CHILDREN, SHAPE = 32, 8, (32, 32, 1)
IMAGE_BYTES = 4 * 32 * 32


def rare_finds():
  """A campaign that keeps one child in ten, and has a large state of the run."""
  images = np.random.default_rng(0).random((PARENTS, *SHAPE), "f")
  model = models.wrap(lambda x: x[:, 0, :2, 0] + np.float32([2, 0]), SHAPE)

  def step(parent, key):
    return parent.replace(image=jax.random.uniform(key, SHAPE))

  def merge(c):
    return fuzzing.Merged(c.measures < 0.02, None, c.run_state + 1)

  fuzzer = fuzzing.Fuzzer(
    mutator=fuzzing.Mutator(step, children=CHILDREN, chained=False),
    case_filters=[fuzzing.Filter("rare", lambda child: child.image[1, 1, 0] > 0.9)],
    feedback=fuzzing.Feedback(
      lambda child: child.image[2, 2, 0], merge, init_run=lambda *_: jnp.zeros(10**5)
    ),
    scores={"steps": lambda child: child.run_state[0]},
  )
  options = fuzzing.Options(max_mutations=4 * PARENTS * CHILDREN, batch_size=PARENTS)
  split = data.from_arrays(images, np.zeros(PARENTS, int))
  return lambda: fuzzing.Campaign(fuzzer, model, split, kernels.Budget(1.0), options)


def check_transfers(patch):
  make = rare_finds()
  patch.setattr(_devices, "policy", lambda: _devices.POLICIES["cpu"])
  expected = [cases.arrays() for cases in make()]
  patch.setattr(_devices, "policy", lambda: GPU)
  campaign, moved = make(), collections.Counter()
  steps = iter(campaign)
  found = [next(steps), next(steps)]  # They compile, and make all seeds.

  def counting(name, kind):
    function = getattr(jax, name)

    def call(tree, *more):
      leaves = [a for a in jax.tree.leaves(tree) if isinstance(a, kind)]
      moved[name] += sum(a.nbytes for a in leaves)
      return function(tree, *more)

    patch.setattr(jax, name, call)

  counting("device_put", np.ndarray | np.generic)
  counting("device_get", jax.Array)
  queued = campaign.stats.queued
  with jax.transfer_guard("disallow"):
    found.append(next(steps))
  kept = len(found[-1]) + campaign.stats.queued - queued
  assert 0 < kept < PARENTS * CHILDREN / 5
  # Up go the parents, without their origins. Down come those kept, in pages of 16.
  assert PARENTS <= moved["device_put"] / IMAGE_BYTES < PARENTS + 1
  assert len(found[-1]) <= moved["device_get"] / IMAGE_BYTES < kept + 16 + 1
  np.testing.assert_equal([cases.arrays() for cases in (*found, *steps)], expected)

  batch = campaign._devices.arguments(campaign._no_parents(), 0)[0][-1]
  rows = [len(shard.data) for shard in batch.parents.parameters.addressable_shards]
  assert rows == [PARENTS // jax.device_count()] * jax.device_count()


def test_only_parents_go_up_and_only_kept_children_come_down(monkeypatch, compilations):
  check_transfers(monkeypatch)
  assert compilations.count("jit(step)") == 2  # Once under each policy.


@pytest.mark.slow
def test_the_same_on_eight_devices():
  eight = {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
  subprocess.run([sys.executable, __file__], env=os.environ | eight, check=True)


def test_a_default_batch_grows_with_accelerators_but_calibrates_alike(monkeypatch):
  model = models.wrap(lambda x: x[:, 0, :, 0], (2, 2, 1))
  images = np.random.default_rng(0).random((300, 2, 2, 1), "f")
  bright = fuzzing.Filter("bright", lambda seed: seed.image.mean(), drop=0.25)
  fuzzer = fuzzers.none().replace(seed_filters=[bright])
  # A CPU that takes 16 parents, as it does for a large model.
  slow_cpu = dataclasses.replace(_devices.POLICIES["cpu"], multiply_adds_per_call=1)
  monkeypatch.setitem(_devices.POLICIES, "cpu", slow_cpu)
  for policy, batch_size in ((slow_cpu, 16), (GPU, 2048 * jax.device_count())):
    monkeypatch.setattr(_devices, "policy", lambda policy=policy: policy)
    options = fuzzing.with_defaults(fuzzing.Options(max_seconds=9), fuzzer, model, 300)
    assert options.batch_size == batch_size
    split = data.from_arrays(images, np.zeros(300, int))
    inputs = (fuzzer, model, split, kernels.Budget(1.0), options)
    campaign = fuzzing.Campaign(*inputs, starts=images / 2)
    campaign._refill()
    first = images[np.random.default_rng(0).permutation(300)[:16]] / 2
    expected = np.quantile(first.mean((1, 2, 3)), 0.25)
    assert campaign.stats.thresholds["bright"] == pytest.approx(expected)


if __name__ == "__main__":
  assert jax.device_count() == 8
  check_transfers(pytest.MonkeyPatch())
