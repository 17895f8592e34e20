"""Two CPU devices, private caches, and a small pair of trained twins."""

import os
import pathlib
import shutil
import tempfile

import jax
import pytest

from twinfuzz_jax import data, kernels, models, training

SCRATCH = tempfile.mkdtemp(prefix="twinfuzz-tests-")
os.environ["TWINFUZZ_CACHE"] = f"{SCRATCH}/data"
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
# Many tests compile the same programs; this shares them within one test run.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
  jax.config.update("jax_compilation_cache_dir", f"{SCRATCH}/compiled")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def pytest_unconfigure():
  shutil.rmtree(SCRATCH, ignore_errors=True)


@pytest.fixture(scope="session")
def sample():
  return data.load(train_size=2000, test_size=200)


@pytest.fixture(scope="session")
def twins(sample):
  """(vulnerable, resistant): LeNet-1 after a few epochs on the sample."""
  recipe = training.Recipe(epochs=3, learning_rate=1e-2)
  fresh = models.create("lenet1", (28, 28, 1), sample.class_names)
  weak = training.train(fresh, sample.train, recipe)
  examples = training.adversarial_examples(weak, sample.train, kernels.Budget(0.1))
  return weak, training.train(weak, [sample.train, examples], recipe)


@pytest.fixture
def compilations():
  """The names of the programs that are lowered for compilation during a test."""
  names = []

  def listen(event, _, **details):
    if event.endswith("jaxpr_to_mlir_module_duration"):
      names.append(details["fun_name"])

  jax.monitoring.register_event_duration_secs_listener(listen)
  yield names
  jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="module", autouse=True)
def room_to_compile():
  """Each compiled program maps memory, and Linux allows a process 65,530 maps."""
  maps = pathlib.Path("/proc/self/maps")
  if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
    jax.clear_caches()
