"""Every example of docs/extending.md, saved and run as the page says."""

import importlib
import pathlib
import re
import shlex
import types

import numpy as np
import pytest
from commands import BRIEF, FEW, SMALL, results, twinfuzz

from twinfuzz_jax import fuzzing, models

pytestmark = [pytest.mark.slow, pytest.mark.documented]
GUIDE = (pathlib.Path(__file__).parents[1] / "docs/extending.md").read_text()
EXAMPLES = {
  name: (code, shlex.split(command))
  for name, code, command in re.findall(
    r"`(\w+)\.py`[^#]*?```python\n(.*?)```\s*```sh\ntwinfuzz (.*?)\n", GUIDE, re.S
  )
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
  workdir = tmp_path_factory.mktemp("trained")
  flags = (*SMALL, *BRIEF, *FEW, "--retrain_epochs=1", "--attacks=fgsm", "--noharden")
  twinfuzz("run", *flags, "--fuzzer=none", f"--workdir={workdir}")
  return workdir


@pytest.fixture
def run(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  monkeypatch.syspath_prepend(tmp_path)

  def example(name, *flags):
    code, command = EXAMPLES[name]
    (tmp_path / f"{name}.py").write_text(code)
    importlib.invalidate_caches()
    module = importlib.import_module(name)
    twinfuzz(*command, *flags, "--workdir=w")
    return module

  return example


def test_no_example_is_left_out():
  assert len(EXAMPLES) == GUIDE.count("```python") == 9


def test_the_filter(run, trained):
  run("sure", f"--from={trained}")
  logits = models.load("w/models/resistant")(np.load("w/cases.npz")["images"])
  assert (np.exp(logits).max(1) >= 0.499 * np.exp(logits).sum(1)).all()
  assert results("w")["fuzz"]["mutants_removed"]["sure"] > 0


def test_the_fuzzer_keeps_the_contract_and_is_a_column(run, trained):
  fuzzing.check_contract(run("walk", f"--from={trained}").fuzzer())
  assert results("w")["fuzz"]["faults"] == 150
  assert "| control | none | walk |" in twinfuzz("compare", trained, "w").out


def test_the_feedback(run, trained):
  run("rare", f"--from={trained}")
  found = results("w")["fuzz"]
  assert 0 < found["queued"] < found["mutations"] and found["steps"] > 1


def test_the_scheduler(run, trained):
  scheduler = run("keen", f"--from={trained}").fuzzer().scheduler
  assert results("w")["fuzz"]["steps"] > 1 and results("w")["fuzz"]["cases"] > 0
  waiting = types.SimpleNamespace(scores={"fol": np.array([1.0, 5, 2, 4, 3])})
  positions, _, leave = scheduler.choose(waiting, 1, None)
  assert (positions.tolist(), leave.tolist()) == ([1], [1, 0])


def test_the_attack(run, trained):
  run("shade", f"--from={trained}")
  scores = results("w")["models"]["control"]["white_box"]
  assert scores["shade:attack"] > scores["pgd"]


def test_the_threat(run, trained):
  run("dusk", f"--from={trained}")
  found = results("w")["models"]["control"]["threats"]["dusk:Darken"]
  assert found["limit"] == 0.8
  assert found["worst_case"] <= found["by_level"][5] < found["by_level"][0]


def test_the_model(run, sample):
  module = run("net", *SMALL[1:])
  model = models.load("w/models/control", definition=f"{module.__name__}:model")
  assert (model(sample.test.images).argmax(1) == sample.test.labels).mean() > 0.6


def test_the_data_set(run):
  run("bars")
  found, model = np.load("bars.npz"), models.load("w/models/resistant")
  assert model.class_names == ("flat", "upright")
  assert (model(found["x_train"].astype("f")).argmax(1) == found["y_train"]).all()
