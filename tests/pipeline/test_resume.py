"""A run that is stopped, killed or out of room ends as an unbroken one would."""

import errno
import fcntl
import os
import shutil
import signal
import time

import jax
import numpy as np
import pytest
from commands import (
  BRIEF,
  BRIEF_FUZZERS,
  RUN,
  SMALL,
  launch,
  outcome,
  twinfuzz,
  wait_for,
)

from twinfuzz_jax import fuzzing, kernels
from twinfuzz_jax.fuzzers import _names
from twinfuzz_jax.fuzzing import _cases
from twinfuzz_jax.pipeline.engine import _checkpoints
from twinfuzz_jax.store import _checkpoint


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
  workdir = tmp_path_factory.mktemp("unbroken")
  twinfuzz("run", *RUN, f"--workdir={workdir}")
  return workdir


def interrupt(monkeypatch, action, every):
  """Calls `action` just before each so many offers of a loop's state."""
  offer, count = _checkpoints._Slot.offer, iter(range(1, 10**6))

  def counted(*arguments, **keywords):
    if next(count) % every == 0:
      action()
    offer(*arguments, **keywords)

  monkeypatch.setattr(_checkpoints._Slot, "offer", counted)


def test_a_run_that_is_stopped_in_every_stage_ends_with_the_same_bits(
  unbroken, tmp_path, monkeypatch
):
  # Each loop is stopped once, after its first step.
  restore, fresh = _checkpoints._Slot.restore, []

  def noted(slot, first):
    restored = restore(slot, first)
    fresh.append(restored is first)
    return restored

  monkeypatch.setattr(_checkpoints._Slot, "restore", noted)
  interrupt(monkeypatch, lambda: fresh[-1] and signal.raise_signal(signal.SIGTERM), 1)
  # Twins, two attacks for examples, fuzzing, three more models; a freeze, an attack.
  for _ in range(10):
    error = twinfuzz("run", *RUN, f"--workdir={tmp_path}", code=143).err
    assert f"--workdir={tmp_path} resumes" in error
  assert "hardened" in os.listdir(tmp_path / "models")
  monkeypatch.undo()
  assert "resuming from a checkpoint" in twinfuzz("run", f"--workdir={tmp_path}").err
  assert outcome(tmp_path) == outcome(unbroken)
  assert not os.listdir(tmp_path / "stages/unfinished")


@pytest.mark.slow
def test_a_full_disk_and_a_damaged_checkpoint_lose_only_the_latest_steps(
  unbroken, tmp_path, monkeypatch
):
  def fill():
    raise OSError(errno.ENOSPC, "No space left on device")

  flags = ("fuzz", f"--from={unbroken}", "--num_cases=601", f"--workdir={tmp_path}/a")
  monkeypatch.setattr(_checkpoints, "_EVERY_SECONDS", 0)
  monkeypatch.setattr(_checkpoints, "_WORK_PER_SAVE", 0)
  interrupt(monkeypatch, fill, 3)
  assert "The disk is full" in twinfuzz(*flags, code=2).err
  monkeypatch.undo()
  files = [p for p in tmp_path.glob("a/stages/unfinished/*/*/*/1/**/*") if p.is_file()]
  os.truncate(max(files, key=os.path.getsize), 100)
  error = twinfuzz(*flags).err
  assert "is damaged" in error
  assert "resuming" in error
  ours, theirs = (
    np.load(each / "cases.npz")["images"] for each in (tmp_path / "a", unbroken)
  )
  np.testing.assert_array_equal(ours[:600], theirs)


@pytest.mark.slow
def test_running_out_of_memory_names_the_flag_and_lowering_it_resumes(
  tmp_path, monkeypatch
):
  def exhaust():
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating")

  flags = ("train", *SMALL, *BRIEF, f"--workdir={tmp_path}")
  monkeypatch.setattr(_checkpoints, "_WORK_PER_SAVE", 0)
  interrupt(monkeypatch, exhaust, 2)
  assert "lower --chunk_size" in twinfuzz(*flags, code=2).err
  monkeypatch.undo()
  assert "resuming" in twinfuzz(*flags, "--chunk_size=64").err


def test_a_second_writer_is_refused_until_the_first_is_gone(unbroken):
  with (unbroken / ".lock").open() as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)
    assert "Another command" in twinfuzz("run", f"--workdir={unbroken}", code=2).err
  twinfuzz("run", f"--workdir={unbroken}")


def test_a_checkpoint_keeps_any_array_and_the_state_before_it(tmp_path):
  arrays = {
    "a/b": np.float16([[1.5]]),
    "empty": np.zeros((0, 3)),
    "flag": np.array(True),
  }
  for _ in range(3):
    _checkpoint.write_checkpoint(tmp_path, arrays)
  assert sorted(os.listdir(tmp_path)) == ["1", "2"]
  for name, array in _checkpoint.read_checkpoint(tmp_path).items():
    np.testing.assert_array_equal(array, arrays[name], strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", BRIEF_FUZZERS)
def test_each_fuzzer_goes_on_from_its_state(name, twins, sample):
  fuzzer = _names.named(name, BRIEF_FUZZERS[name])
  prepared = fuzzer.prepare and fuzzer.prepare(twins[0], sample.train, 0)
  options = fuzzing.Options(num_cases=2**30, num_seeds=96, batch_size=32, chunk_size=16)
  inputs = (fuzzer, twins[0], sample.train, kernels.Budget(0.1), options)
  first, second = (
    fuzzing.Campaign(*inputs, vulnerable=twins[1], prepared=prepared) for _ in range(2)
  )
  steps = iter(first)
  for _ in range(3):
    next(steps)
  second.restore(jax.tree.map(np.array, first.state()))
  next(again := iter(second))
  expected, found = (
    _cases.join([next(each) for _ in range(4)]) for each in (steps, again)
  )
  assert len(found)
  jax.tree.map(np.testing.assert_array_equal, found.arrays(), expected.arrays())


@pytest.mark.slow
def test_kills_change_nothing(unbroken, tmp_path):
  for title in ("the resistant", "Fuzzing", "the hardened", "`control`"):
    with launch("run", *RUN, f"--workdir={tmp_path}") as process:
      wait_for(process, title)
      deadline = time.monotonic() + 5
      while time.monotonic() < deadline and not any(
        tmp_path.glob("stages/unfinished/*/*/*/0")
      ):
        time.sleep(0.01)
      process.kill()
  twinfuzz("run", *RUN, f"--workdir={tmp_path}")
  assert outcome(tmp_path) == outcome(unbroken)


def test_resuming_does_not_hasten_giving_up(twins, sample):
  never = fuzzing.Filter("never", lambda _: False)
  fuzzer = fuzzing.Fuzzer(mutator=fuzzing.Mutator(lambda x, _: x), case_filters=[never])
  options = fuzzing.Options(num_cases=1, num_seeds=16, batch_size=16, seed_attack=())
  inputs = (fuzzer, twins[0], sample.train, kernels.Budget(0.1), options)
  first, second = (fuzzing.Campaign(*inputs) for _ in range(2))
  steps = iter(first)
  for _ in range(3):
    next(steps)
  second.restore(jax.tree.map(np.array, first.state()))
  list(steps), list(second)
  assert second.stats.steps == first.stats.steps == 10


def test_a_checkpoint_with_no_room_leaves_the_last_one(tmp_path, monkeypatch):
  _checkpoint.write_checkpoint(tmp_path, {"a": np.zeros(3)})
  usage = shutil.disk_usage(tmp_path)._replace(free=2**21)
  monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
  with pytest.raises(OSError, match="No space"):
    _checkpoint.write_checkpoint(tmp_path, {"a": np.ones(2**18)})
  assert os.listdir(tmp_path) == ["0"]
