"""Several devices and processes agree with one, and accelerators get every step."""

import socket
import types

import jax
import numpy as np
import pytest
from commands import BRIEF_FUZZERS, RUN, SMALL, launch, outcome, results, wait_for

from twinfuzz_jax import attacks, fuzzers, fuzzing, kernels, models, repair, training
from twinfuzz_jax._runtime import _chunks, _devices
from twinfuzz_jax.attacks import _names as attack_names
from twinfuzz_jax.fuzzers import _names
from twinfuzz_jax.fuzzing._engine import _step
from twinfuzz_jax.repair import _harden_step
from twinfuzz_jax.training import _cyclegan_training, _steps

BUDGET = kernels.Budget(0.1)
SPREADS = ["four devices", "two processes"]


def slow_but_first(names):
  first, *rest = names
  return [first, *(pytest.param(name, marks=pytest.mark.slow) for name in rest)]


def pair(*arguments):
  with socket.create_server(("127.0.0.1", 0)) as probe:
    flags = (f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num_processes=2")
  return [launch(*arguments, *flags, f"--process_id={i}", devices=1) for i in range(2)]


def finish(spread, workdir, *arguments):
  arguments = (*arguments, f"--workdir={workdir}", "--quiet")
  counts = {"one device": 1, "two devices": 2, "four devices": 4, "two processes": 2}
  devices = counts[spread]
  together = spread == "two processes"
  for process in (
    pair(*arguments) if together else [launch(*arguments, devices=devices)]
  ):
    assert process.wait(600) == 0, process.stderr.read()
  versions = results(workdir)["versions"]
  assert (versions["devices"], versions["processes"]) == (devices, 1 + together)
  return workdir


@pytest.fixture(scope="module")
def beside_one_device(tmp_path_factory):
  """Runs a command spread out, and once on one device; returns both directories."""
  alone = {}

  def run(spread, *arguments):
    if arguments not in alone:
      folder = tmp_path_factory.mktemp("alone")
      alone[arguments] = finish("one device", folder, *arguments)
    return finish(spread, tmp_path_factory.mktemp("many"), *arguments), alone[arguments]

  return run


def assert_same_weights(workdirs, name):
  ours, theirs = (models.load(each / "models" / name).params for each in workdirs)
  jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), ours, theirs)


@pytest.mark.cpu_only
def test_two_processes_train_as_one_does(beside_one_device):
  flags = (*SMALL, "--epochs=2", "--adversarial_fraction=0")
  assert_same_weights(beside_one_device("two processes", "train", *flags), "resistant")


@pytest.mark.slow
@pytest.mark.cpu_only
def test_a_whole_run_in_two_processes_equals_one_on_two_devices(tmp_path):
  # Both add in the same order, so no rounding separates them. Against one device it
  # does, and can flip a unit in training, which moves the weights by 1e-3.
  ours, theirs = (
    finish(spread, tmp_path / spread, "run", *RUN, "--coverage=nc,kmnc")
    for spread in ("two processes", "two devices")
  )
  assert len(list(theirs.glob("models/*/weights.npz"))) == 5
  assert outcome(ours) == outcome(theirs)


@pytest.mark.slow
@pytest.mark.cpu_only
def test_a_whole_run_on_four_devices_agrees_with_one_devices(beside_one_device):
  flags = (*RUN, "--coverage=nc,kmnc")
  ours, theirs = both = beside_one_device("four devices", "run", *flags)
  # Signed steps amplify rounding, so what follows the twins is compared by its cases
  # and scores, and hardening's first steps below.
  for name in ("vulnerable", "resistant"):
    assert_same_weights(both, name)
  apart = np.subtract(*(np.load(each / "cases.npz")["images"] for each in both))
  assert np.mean(np.abs(apart).max((1, 2, 3)) < 1e-3) > 0.95
  for count in ("seeds", "mutations", "faults", "origins_broken"):
    assert outcome(ours)[1][count] == pytest.approx(outcome(theirs)[1][count], rel=0.02)
  for name, shares in results(theirs)["fuzz"]["coverage"].items():
    assert results(ours)["fuzz"]["coverage"][name] == pytest.approx(shares, abs=0.01)
  for name, scores in results(theirs)["models"].items():
    for kind in ("clean", "transfer", "white_box"):
      assert results(ours)["models"][name][kind] == pytest.approx(
        scores[kind], abs=0.011
      )


@pytest.mark.slow
@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.cpu_only
def test_the_first_steps_of_hardening_agree_with_one_devices(spread, beside_one_device):
  flags = (*SMALL, "--train_size=128", "--epochs=1", "--adversarial_fraction=0")
  flags += ("--harden_epochs=3", '--hardener_args={"ramp": 0.1}')
  both = beside_one_device(spread, "harden", *flags)
  assert_same_weights(both, "hardened")
  before, after = (
    models.load(both[0] / "models" / name).params for name in ("resistant", "hardened")
  )
  assert all(np.abs(after[k] - before[k]).max() > 1e-3 for k in before)


@pytest.mark.slow
@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.cpu_only
def test_batch_statistics_are_those_of_all_devices(spread, beside_one_device):
  flags = ("--model=resnet20", "--train_size=34", "--test_size=8", "--image_size=16")
  both = beside_one_device(
    spread, "train", *flags, "--epochs=1", "--adversarial_fraction=0"
  )
  ours, theirs = (models.load(each / "models/vulnerable") for each in both)
  for name, value in theirs.state.items():
    np.testing.assert_allclose(ours.state[name], value, atol=1e-5)
  # Adam's first step is a sign, which rounding decides where the gradient vanishes.
  moved = [np.abs(ours.params[k] - v).ravel() for k, v in theirs.params.items()]
  assert np.mean(np.concatenate(moved) < 1e-5) > 0.99


@pytest.mark.slow
@pytest.mark.cpu_only
def test_when_one_process_dies_the_other_exits(tmp_path):
  first, second = pair("train", *SMALL, "--epochs=100000", f"--workdir={tmp_path}")
  try:
    wait_for(second, "Training")
    second.kill()
    assert first.wait(90) != 0
  finally:
    first.kill()


class Caught(Exception):
  pass


def lowered(monkeypatch, module, name, work):
  """The first call of a jitted step during `work`, as its programs for accelerators."""
  step, programs = getattr(module, name), []

  def export(*arguments, **keywords):
    for platform in ("cuda", "tpu"):
      exported = jax.export.export(step, platforms=[platform])(*arguments, **keywords)
      programs.append(exported.mlir_module())
    raise Caught

  export.eval_shape = step.eval_shape
  monkeypatch.setattr(module, name, export)
  with pytest.raises(Caught):
    work()
  for program in programs:
    assert "stablehlo.convolution" in program
    assert "custom_call @twinfuzz" not in program
  return programs[0]


def campaign(fuzzer, twins, sample, **settings):
  options = fuzzing.Options(num_cases=100, num_seeds=128, batch_size=128, **settings)
  inputs = (fuzzer, twins[1], sample.train, BUDGET, options)
  return fuzzing.Campaign(*inputs, vulnerable=twins[0])


@pytest.mark.parametrize("name", slow_but_first(BRIEF_FUZZERS))
def test_fuzzing_lowers_for_accelerators(name, twins, sample, monkeypatch):
  steps = iter(campaign(_names.named(name, BRIEF_FUZZERS[name]), twins, sample))
  assert "bf16" not in lowered(monkeypatch, _step, "step", lambda: next(steps))


def test_bfloat16_serves_the_search_and_never_the_judging(twins, sample, monkeypatch):
  steps = iter(campaign(fuzzers.twinfuzz(), twins, sample, bfloat16=True))
  program = lowered(monkeypatch, _step, "step", lambda: next(steps))
  lines = [line for line in program.splitlines() if "stablehlo.convolution" in line]
  assert {("bf16" in line, "HIGHEST" in line) for line in lines} == {(1, 0), (0, 1)}


@pytest.mark.slow
def test_finds_of_a_bfloat16_search_replay(twins, sample):
  _, cases, *_ = campaign(fuzzers.twinfuzz(), twins, sample, bfloat16=True)
  assert len(cases)
  np.testing.assert_array_equal(twins[1](cases.images).argmax(1), cases.predictions)


@pytest.mark.parametrize("name", slow_but_first(attack_names._FACTORIES))
def test_attacks_lower_for_accelerators(name, twins, sample, monkeypatch):
  test, (attack,) = sample.test, attack_names.named([name], {})
  inputs = (attack, twins[0], test.images, test.labels, BUDGET)
  programs = types.SimpleNamespace(**_chunks._BLOCK_PROGRAMS)
  monkeypatch.setattr(_chunks, "_BLOCK_PROGRAMS", vars(programs))
  lowered(monkeypatch, programs, _devices.policy().kind, lambda: attacks.run(*inputs))


@pytest.mark.parametrize("name", slow_but_first(["lenet1", "resnet20"]))
def test_training_and_hardening_lower_for_accelerators(name, sample, monkeypatch):
  inputs = (models.create(name, (28, 28, 1), 10), sample.train)
  lowered(monkeypatch, _steps, "steps", lambda: training.train(*inputs))
  hardening = (*inputs, sample.test, BUDGET)
  lowered(monkeypatch, _harden_step, "steps", lambda: repair.harden(*hardening))


@pytest.mark.slow
def test_the_cyclegan_lowers_for_accelerators(twins, sample, monkeypatch):
  prepare = _names.named("cagfuzz", BRIEF_FUZZERS["cagfuzz"]).prepare
  inputs = (twins[0], sample.train, 0)
  lowered(monkeypatch, _cyclegan_training, "_step", lambda: prepare(*inputs))
