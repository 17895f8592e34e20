"""A failing machine gives one message and exit 2, and a failing log stops nothing."""

import errno
import os
import pathlib
import queue
import subprocess
import sys
import tempfile
import types

import brightness
import jax
import numpy as np
import pytest
from brightness import EVALUATE
from commands import results, twinfuzz

from twinfuzz_jax import _files
from twinfuzz_jax.cli import _compiled, _watchdog
from twinfuzz_jax.pipeline import _plan
from twinfuzz_jax.store import _checkpoint


@pytest.fixture
def flags(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  return (*EVALUATE, brightness.folders("abcd"), brightness.model(range(4)))


def failing(error):
  def fail(*_, **__):
    raise error

  return fail


def of_the_system(number):
  return OSError(number, os.strerror(number))


@pytest.mark.parametrize(
  ("error", "message"),
  [
    (of_the_system(errno.ENOSPC), "The disk is full at "),
    (of_the_system(errno.EDQUOT), "quota"),
    (of_the_system(errno.EROFS), "read-only file system"),
    (of_the_system(errno.EACCES), "permission denied"),
    (of_the_system(errno.EFBIG), "size limit"),
    (MemoryError(), "ran out of memory"),
    (RuntimeError("write failed: No space left on device"), "The disk is full"),
  ],
)
def test_every_command_explains_it_in_one_line(flags, error, message, monkeypatch):
  twinfuzz(*flags, "--workdir=w")
  pathlib.Path("study.toml").write_text("[grid]\nseed = [0]\n")
  monkeypatch.setattr(pathlib.Path, "write_text", failing(error))
  for command in (flags, ("compare", "w"), ("sweep", "study.toml")):
    (line,) = twinfuzz(*command, "--quiet", code=2).err.splitlines()
    assert message in line


def test_memory_that_runs_out_in_reading_is_not_blamed_on_the_file(flags, monkeypatch):
  np.savez("set.npz", x=brightness.images(range(9)))
  _checkpoint.write_checkpoint(pathlib.Path("saved").absolute(), {"a": np.zeros(3)})
  monkeypatch.setattr(_files, "_read_member", failing(of_the_system(errno.ENOMEM)))
  assert "out of memory" in twinfuzz(*flags, "--dataset=set.npz", code=2).err
  monkeypatch.setattr(_checkpoint, "_orbax", failing(MemoryError()))
  with pytest.raises(MemoryError):
    _checkpoint.read_checkpoint(pathlib.Path("saved"))
  assert os.listdir("saved") == ["0"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs posix_fallocate")
def test_scratch_arrays_claim_their_space_before_they_are_written(monkeypatch):
  monkeypatch.setattr(_files, "_MAP_ABOVE", 0)

  def taken(array):
    return os.fstat(array.descriptor).st_blocks * 512 // 2**20

  assert taken(_files.scratch((8, 2**18))) == 8
  sparse = _files.scratch((8, 2**18), sparse=True)
  _files.reserve(sparse, 2, 5)
  assert taken(sparse) == 3
  monkeypatch.setattr(os, "posix_fallocate", failing(of_the_system(errno.ENOSPC)))
  with pytest.raises(OSError, match=tempfile.gettempdir()):
    _files.scratch((8, 2**18))


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_closed_pipe_and_a_full_log_change_neither_work_nor_exit_code(flags):
  reading, writing = os.pipe()
  os.close(reading)
  with open("/dev/full", "w") as full:
    command = [sys.executable, "-m", "twinfuzz_jax", *flags, "--workdir=w"]
    done = subprocess.run([*command, "--min_clean=0.9"], stdout=writing, stderr=full)
    mistaken = subprocess.run([*command, "--eps=x"], stdout=full, stderr=writing)
  os.close(writing)
  assert (done.returncode, mistaken.returncode) == (0, 2)
  assert results("w")["models"]["model"]["clean"] == 1


def test_a_plug_in_that_exits_is_no_failed_gate(flags):
  brightness.module("quits", "raise SystemExit(1)")
  assert "quits.py" in twinfuzz(*flags, "--model=quits:f", code=3).err


def test_the_second_of_two_commands_started_together_is_told_so(flags, monkeypatch):
  make_plan = _plan.plan

  def overtaken(*arguments):
    monkeypatch.setattr(_plan, "plan", make_plan)
    twinfuzz(*flags, "--workdir=w")
    return make_plan(*arguments)

  monkeypatch.setattr(_plan, "plan", overtaken)
  assert "w is in use" in twinfuzz(*flags, "--workdir=w", code=2).err


def test_the_compilation_cache_keeps_the_latest_programs_that_fit(tmp_path):
  for age in range(5):
    (tmp_path / str(age)).write_bytes(bytes(100))
    os.utime(tmp_path / str(age), (1000 - age, 1000 - age))
  _compiled.prune(tmp_path, 250)
  assert sorted(os.listdir(tmp_path)) == ["0", "1"]


SLOW_DEVICE = """
import time, jax, numpy as np
from twinfuzz_jax import kernels
kernels.use_all_cores()

def late(x):
  time.sleep(45 * x.item())
  return x

def total(x):
  return jax.lax.psum(jax.pure_callback(late, jax.ShapeDtypeStruct((1,), "f"), x), "i")

mesh = jax.sharding.Mesh(jax.devices(), "i")
both = jax.shard_map(
  total, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P(), check_vma=False
)
print(jax.jit(both)(np.float32([0, 1])))
"""


@pytest.mark.slow
def test_the_devices_wait_for_a_slow_one():
  env = os.environ | {
    "JAX_NUM_CPU_DEVICES": "2",
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "",
  }
  done = subprocess.run(
    [sys.executable, "-c", SLOW_DEVICE], env=env, capture_output=True
  )
  assert (done.returncode, done.stdout) == (0, b"[1.]\n"), done.stderr


def test_an_idle_process_is_ended_only_if_a_device_has_failed(monkeypatch):
  monkeypatch.setattr(_watchdog, "_SECONDS", 0.05)
  monkeypatch.setattr(_watchdog, "_IDLE_SHARE", np.inf)
  arrays, errors = [jax.numpy.zeros(3)], queue.Queue()
  monkeypatch.setattr(jax, "live_arrays", lambda: arrays)
  assert _watchdog._device_error() is None

  error = jax.errors.JaxRuntimeError("Out of memory")
  broken = types.SimpleNamespace(
    is_ready=lambda: True, block_until_ready=failing(error)
  )
  shards = [types.SimpleNamespace(data=broken)]
  arrays.append(types.SimpleNamespace(addressable_shards=shards, is_deleted=bool))
  with _watchdog.watching(errors.put):
    assert errors.get(timeout=60) is error
