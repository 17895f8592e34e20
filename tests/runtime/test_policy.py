"""Each kind of device's policy, and what it does on eight simulated devices."""

import json
import os
import pathlib
import re
import socket
import subprocess
import sys

import jax
import pytest

from twinfuzz_jax import kernels
from twinfuzz_jax._runtime import _devices, _processes

CPU, GPU = _devices.POLICIES["cpu"], _devices.POLICIES["gpu"]


@pytest.fixture(scope="module")
def eight():
  script = pathlib.Path(__file__).with_name("eight_devices.py")
  done = subprocess.run([sys.executable, script], capture_output=True, text=True)
  assert done.returncode == 0, done.stderr
  return json.loads(done.stdout)


def test_accelerators_share_few_rows_evenly_with_little_padding(eight):
  assert eight["gpu"] == {"rows": [125] * 8, "sent": 1024}
  assert eight["gpu, few"] == {"rows": [3] * 4 + [2] * 4, "sent": 64}
  assert eight["cpu"]["rows"] == [1000] + [0] * 7  # It skips the empty chunks.
  assert eight["parents"] == 8 * CPU.fuzzing_batch(1)


@pytest.mark.parametrize(("loop", "corpus"), [("training", 0), ("hardening", 2)])
def test_a_step_moves_its_batch_and_never_its_state(eight, loop, corpus):
  moved, pixels = eight[loop], 128 * 8 * 8
  assert moved["copies"] == 8
  assert moved["state"] > 500_000
  # Each device gets an eighth of the images, and the batch's row numbers and weights.
  assert 0 < moved["sent"] - (4 + corpus) * pixels / 8 < 2048
  assert 0 < moved["fetched"] - corpus * pixels < 32


def test_a_search_may_round_on_an_accelerator_only():
  with jax.default_matmul_precision("highest"):
    assert CPU.search_precision(False) == CPU.judging_precision == "highest"
    assert GPU.search_precision(False) != GPU.judging_precision == "highest"


def test_equal_bits_on_a_gpu_are_asked_for_and_the_users_flags_stay(monkeypatch):
  monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=2")
  monkeypatch.setenv("TWINFUZZ_DETERMINISTIC", "0")
  kernels.use_all_cores()
  assert (CPU.deterministic, GPU.deterministic) == (True, False)
  monkeypatch.setenv("TWINFUZZ_DETERMINISTIC", "1")
  kernels.use_all_cores()
  assert GPU.deterministic
  assert "autotune_level=0" not in os.environ["XLA_FLAGS"]


@pytest.mark.parametrize(
  ("views", "gpus", "expected"),
  [
    ("abab", 4, [[0, 1], [0, 1], [2, 3], [2, 3]]),
    ("aaa", 4, [[0], [1], [2, 3]]),
    ("aa", 1, [[0], [0]]),
    ("aab", 2, [[0], [1], None]),
    ("aa", 0, [None, None]),
  ],
)
def test_processes_that_see_the_same_gpus_share_them_out(views, gpus, expected):
  found = [_processes.local_device_ids(i, list(views), gpus) for i in range(len(views))]
  assert found == expected


@pytest.mark.slow
def test_no_process_trains_apart_from_the_others():
  script = pathlib.Path(__file__).with_name("two_processes.py")
  with socket.create_server(("127.0.0.1", 0)) as probe:
    command = [sys.executable, script, f"127.0.0.1:{probe.getsockname()[1]}"]
  both = [
    subprocess.Popen([*command, i], stdout=subprocess.PIPE, text=True) for i in "01"
  ]
  try:
    outputs = [process.communicate(timeout=240)[0] for process in both]
  finally:
    for process in both:
      process.kill()
  assert [process.returncode for process in both] == [0, 0]
  first, second = (re.findall(r"weights (\w+)", output) for output in outputs)
  assert first == second
  assert len(set(first)) == 3


def test_progress_bars_import_no_jax_so_that_help_is_quick():
  code = "import sys, twinfuzz_jax._runtime._progress; sys.exit('jax' in sys.modules)"
  assert subprocess.run([sys.executable, "-c", code]).returncode == 0
