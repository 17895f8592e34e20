"""--threats through fuzz, evaluate and harden, and the reader of their directories."""

import csv
import pathlib

import brightness
import numpy as np
import pytest
from brightness import EVALUATE
from commands import results, twinfuzz

from twinfuzz_jax import InputError, data, models, store, threats

DARKEN = """
from typing import NamedTuple
import jax

class Darken(NamedTuple):
  limit: float = 0.3
  def sample(self, key, origin): return self.limit * jax.random.uniform(key)
  def apply(self, origin, share): return origin * (1 - share)
  def project(self, origin, share): return jax.numpy.clip(share, 0, self.limit)
  def severity(self, origin, share): return share
  def scaled(self, share): return Darken(self.limit * share)
"""
SMALL = ("--model=lenet", "--train_size=300", "--test_size=40")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, twins):
  monkeypatch.chdir(tmp_path)
  brightness.module("mine", DARKEN)
  models.save(twins[0], "lenet")


def test_a_users_threat_scores_as_its_closed_form_says():
  # Classes lie at 20, 40, 60 and 80, so one breaks when it is darkened by over 10.
  flags = (*EVALUATE[:2], brightness.folders("abcd"), brightness.model(range(4)))
  said = twinfuzz(*flags, "--threats=mine:Darken=0.22", "--workdir=w").out
  scores = results("w")["models"]["model"]
  found = scores["threats"]["mine:Darken"]
  assert found["levels"] == pytest.approx(np.linspace(0, 0.22, 6))
  assert found["by_level"] == [1, 1, 1, 0.75, 0.5, 0.5]
  assert (found["worst_case"], found["limit"], found["images"]) == (0.5, 0.22, 24)
  assert scores["white_box"] == {"worst_case": 0.5, "mine:Darken": 0.5}
  assert "mine:Darken up to 0.2" in said and "Linf" not in said
  assert "Under mine:Darken up to 0.2" in pathlib.Path("w/report.html").read_text()

  twinfuzz(
    "evaluate", "--workdir=w", "--threats=mine:Darken=0.15,linf=0.01", "--attacks=pgd"
  )
  scores = results("w")["models"]["model"]
  assert scores["white_box"] == {"worst_case": 0.75, "mine:Darken": 0.75, "pgd": 1}
  assert len(results("w")["evaluations"]) == 2


@pytest.mark.slow
def test_cases_under_rotation_replay_from_their_parameters(twins):
  flags = (
    "--threats=rotation=25",
    "--fuzzer=none",
    "--num_cases=60",
    "--export_faults=5",
  )
  twinfuzz("fuzz", *SMALL, *flags, "--workdir=w")
  run = store.read("w")
  cases, rotation = run.cases(), threats.rotation(25)
  assert run.results["fuzz"]["new_faults"] == cases.new_faults.sum() > 0
  assert set(cases.scores["threat"]) == {"rotation"}
  angles = cases.scores["parameters"]
  np.testing.assert_array_equal(cases.scores["severity"], abs(angles))
  assert 0 < abs(angles).max() <= 25
  origin = data.load().train.at_stored(cases.origins).images[0]
  np.testing.assert_allclose(
    rotation.apply(origin, angles[0]), cases.images[0], atol=1e-5
  )
  np.testing.assert_array_equal(twins[0](cases.images).argmax(1), cases.predictions)
  with open("w/faults.csv") as file:
    row = next(csv.DictReader(file))
  assert row["threat"] == "rotation"
  assert float(row["severity"]) == pytest.approx(abs(angles[int(row["case"])]), 1e-5)

  error = twinfuzz("fuzz", "--workdir=w", "--threats=linf", code=2).err
  assert "--threats is unset but was rotation=25" in error
  for mistake in (lambda: run.cases(2), lambda: run.model("hardened")):
    with pytest.raises(InputError):
      mistake()


@pytest.mark.slow
def test_a_limit_counts_even_where_severity_does_not_show_it():
  brightness.module("blind", DARKEN.replace("return share\n", "return 0 * share\n"))
  flags = (*EVALUATE[:2], brightness.folders("abcd"), brightness.model(range(4)))
  for limit, worst in ((0.1, 1), (0.2, 0.5)):
    twinfuzz(*flags, f"--threats=blind:Darken={limit}", "--workdir=w")
    assert results("w")["models"]["model"]["white_box"]["worst_case"] == worst


def test_rows_that_were_scored_under_other_limits_say_so():
  flags = (*EVALUATE, brightness.folders("abcd"), "--workdir=w")
  twinfuzz(*flags, brightness.model(range(4)), "--vulnerable=levels:f")
  said = twinfuzz(*flags, brightness.model(range(4), "other"), "--threats=linf=0.3").out
  assert "vulnerable (Linf eps 0.01)" in said and "model (Linf eps 0.3)" in said


@pytest.mark.slow
@pytest.mark.parametrize(
  ("first", "then"), [("linf", "--threats=rotation"), ("rotation", "--level=5")]
)
def test_another_threat_contradicts_finished_fuzzing(first, then):
  flags = ("--fuzzer=none", "--seed_attack=none", "--num_cases=8", f"--threats={first}")
  twinfuzz("fuzz", *SMALL, *flags, "--workdir=w")
  assert "--threats is rotation=" in twinfuzz("harden", "--workdir=w", then, code=2).err


@pytest.mark.slow
@pytest.mark.parametrize("threat", ["mine:Darken=0.8", "rotation"])
def test_fuzz_harden_and_evaluate_chain_under_a_threat(threat):
  flags = ("--model=lenet", "--train_size=2000", "--test_size=200", "--workdir=w")
  twinfuzz("fuzz", *flags, f"--threats={threat}", "--epochs=1", "--num_cases=50")
  twinfuzz("harden", "--workdir=w", "--harden_epochs=4")
  twinfuzz("evaluate", "--workdir=w")
  run, name = store.read("w"), threat.partition("=")[0]
  assert run.results["fuzz"]["origins_broken"] > 0
  worst = {
    k: v["threats"][name]["worst_case"] for k, v in run.results["models"].items()
  }
  assert worst["hardened"] > worst["model"] + 0.05
  assert run.model("hardened").num_classes == 10


@pytest.mark.parametrize(
  ("arguments", "message"),
  [
    ("evaluate --threats=rotaton", "Did you mean rotation"),
    ("evaluate --threats=rotation=400", "0 to 180"),
    ("evaluate --threats=l2", "l2=0.1"),
    ("evaluate --threats=rotation --attacks=square", "not under the threat rotation"),
    ("evaluate --threats=argparse:Namespace", "lacks sample"),
    ("fuzz --threats=rotation --fuzzer=deephunter", "rotation"),
    ("harden --threats=camera=2", "takes no limit"),
    ("evaluate --threats=jpeg=5", "40 to 100"),
    ("evaluate --threats=jpeg --min_threats=blur=0.5", "threat of --min_threats"),
    ("evaluate --min_threats=0.5", "needs --threats"),
    ("evaluate --min_cases=0.5", "needs some --cases"),
    ("evaluate --max_drop=0.1", "needs a --baseline"),
    ("evaluate --baseline=lenet", "holds no scores"),
  ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(arguments, message):
  assert message in twinfuzz(*arguments.split(), *SMALL, "--workdir=w", code=2).err
  assert not pathlib.Path("w").exists()


@pytest.mark.slow
def test_cases_under_several_threats_name_their_own():
  flags = ("--fuzzer=hunt", "--threats=contrast,rotation,pixelate", "--level=5")
  twinfuzz("fuzz", *SMALL, *flags, "--workdir=w")
  cases = store.read("w").cases()
  assert {"contrast", "rotation"} <= set(cases.scores["threat"])
  turned = cases.scores["threat"] == "rotation"
  angles = cases.scores["parameters/rotation"][turned]
  np.testing.assert_array_equal(cases.scores["severity"][turned], abs(angles))
  with open("w/faults.csv") as file:
    assert [row["threat"] for row in csv.DictReader(file)] == [*cases.scores["threat"]]


@pytest.mark.slow
def test_run_takes_several_threats_with_a_ball_among_them():
  flags = ("--threats=contrast,impulse_noise,linf", "--epochs=1", "--retrain_epochs=1")
  flags += ("--num_cases=20", "--harden_epochs=3", "--attacks=search")
  twinfuzz("run", *SMALL, *flags, "--workdir=w")
  found = results("w")
  assert (found["fuzz"]["cases"], found["config"]["hardener"]) == (20, "augment")
  assert [*found["models"]["hardened"]["threats"]] == [
    "contrast",
    "impulse_noise",
    "linf",
  ]
