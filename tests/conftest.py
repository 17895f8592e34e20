"""The devices, private caches, and a small pair of trained twins.

Tests run on two CPU devices; with TWINFUZZ_TEST_PLATFORM=cuda, on the GPUs.
"""

import os
import pathlib
import shutil
import tempfile

import jax
import pytest

from twinfuzz_jax import data, kernels, models, training

SCRATCH = tempfile.mkdtemp(prefix="twinfuzz-tests-")
os.environ["TWINFUZZ_CACHE"] = f"{SCRATCH}/data"
PLATFORM = os.environ.get("TWINFUZZ_TEST_PLATFORM") or "cpu"
# The environment carries these to the commands that tests launch.
os.environ["JAX_PLATFORMS"] = PLATFORM if PLATFORM == "cpu" else f"{PLATFORM},cpu"
jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
jax.config.update("jax_num_cpu_devices", 2)
if PLATFORM != "cpu":
  # Tests compare bits, hold results to float32, and share a GPU among processes.
  os.environ["TWINFUZZ_DETERMINISTIC"] = "1"
  os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
  jax.config.update("jax_default_matmul_precision", "highest")
  kernels.use_all_cores()
# Many tests compile the same programs; this shares them within one test run.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
  jax.config.update("jax_compilation_cache_dir", f"{SCRATCH}/compiled")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def pytest_configure(config):
  config.addinivalue_line("markers", "cpu_only: about CPU devices or the C++ kernel")


def pytest_runtest_setup(item):
  if PLATFORM != "cpu" and item.get_closest_marker("cpu_only"):
    pytest.skip("needs the CPU as the default device")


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
