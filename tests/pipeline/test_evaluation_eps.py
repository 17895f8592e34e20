"""`evaluate` at other eps than training's, and what a report says of a user's model."""

import shutil

import pytest
from commands import FEW, SMALL, results, snapshot, twinfuzz

from twinfuzz_jax import attacks, data, evaluation, kernels, models

SCORE = ("--attacks=fgsm", "--attack_size=100")


@pytest.fixture(scope="module")
def first(tmp_path_factory, twins):
  """A user's model with its derived twin, fuzzed at 0.1 and scored at three eps."""
  folder = tmp_path_factory.mktemp("eps")
  models.save(twins[0], folder / "mine")
  workdir = f"--workdir={folder}/w"
  flags = (f"--model={folder}/mine", *SMALL[1:], *FEW, "--epochs=1")
  fuzzed = twinfuzz("fuzz", "--fuzzer=twinfuzz", *flags, workdir)
  scored = twinfuzz("evaluate", "--eps=0.1,0.02,0.05", *SCORE, workdir)
  return folder / "w", fuzzed, scored


@pytest.fixture
def workdir(first, tmp_path):
  return shutil.copytree(first[0], tmp_path / "w")


def test_each_eps_scores_as_the_library_does(first, twins):
  found, test = results(first[0]), data.load(test_size=200).test
  suite = evaluation.Suite((), [attacks.fgsm()])
  own = [e for e in found["evaluations"] if e["model"] == "vulnerable"]
  assert [entry.get("eps") for entry in own] == [None, 0.02, 0.05]
  expected = {}
  for entry in own:
    budget = kernels.Budget(entry.get("eps", 0.1))
    scores = evaluation.evaluate(twins[0], test, budget, suite=suite, attack_size=100)
    assert entry["white_box"]["worst_case"] == scores.white_box.value
    expected[budget.eps] = f"{100 * scores.white_box.value:.1f}%"
  assert len(set(expected.values())) == 3
  rows = [line.split() for line in first[2].out.splitlines()]
  assert ["model", *(expected[eps] for eps in sorted(expected))] in rows
  assert "fresh attack at Linf eps 0.05" in first[2].out


def test_the_directory_keeps_its_own_eps(workdir):
  assert results(workdir)["config"]["eps"] == 0.1
  assert "--eps=0.1\n" in (workdir / "flags.cfg").read_text()
  stages = results(workdir)["stages"]
  twinfuzz("fuzz", "--eps=0.1", f"--workdir={workdir}")
  twinfuzz("evaluate", *SCORE, f"--workdir={workdir}")
  assert results(workdir)["stages"] == stages
  assert "eps" not in results(workdir)["models"]["resistant"]
  said = twinfuzz("fuzz", "--eps=0.05", f"--workdir={workdir}", code=2).err
  assert "--eps is 0.05 but was 0.1" in said


def test_a_floor_must_hold_at_every_eps(workdir):
  scores = {e.get("eps"): e["white_box"] for e in results(workdir)["evaluations"]}
  floor = f"--min_white_box={scores[0.02]['worst_case']}"
  flags = ("--eps=0.1,0.02", floor, *SCORE, f"--workdir={workdir}")
  said = twinfuzz("evaluate", *flags, code=1).out
  assert "At eps 0.1: FAILED" in said
  assert "At eps 0.02: Passed" in said


def test_a_mistake_in_any_eps_changes_nothing(workdir):
  before, here = snapshot(workdir), f"--workdir={workdir}"
  assert "8/255" in twinfuzz("evaluate", "--eps=0.2,8", *SCORE, here, code=2).err
  assert "Only `evaluate`" in twinfuzz("harden", "--eps=0.1,0.2", here, code=2).err
  assert snapshot(workdir) == before


def test_compare_draws_the_curve_of_one_directory(workdir, tmp_path):
  printed = twinfuzz("compare", workdir, f"--workdir={tmp_path}/out").out
  assert all(f"eps={eps}: Means" in printed for eps in (0.02, 0.05, 0.1))
  assert (tmp_path / "out/plots/curve1-white_box_against_eps.svg").exists()
  assert printed.count("Images broken") == 1


def test_the_users_model_has_one_name(first):
  workdir, fuzzed, scored = first
  assert "that `model` classifies correctly" in fuzzed.out
  page = (workdir / "report.html").read_text().split("Repeat this run")[0]
  assert "vulnerable" not in page + fuzzed.out + scored.out + scored.err
  assert "vulnerable" in results(workdir)["models"]  # Scripts read this name.


@pytest.mark.parametrize("control", ["model", "vulnerable"])
def test_compare_calls_it_that_too(first, control):
  printed = twinfuzz("compare", first[0], f"--control={control}").out
  assert "| model | resistant |" in printed and "Difference from model" in printed
  assert "vulnerable" not in printed


def test_the_page_lists_only_the_settings_in_use(first):
  listed = (first[0] / "report.html").read_text().split("Settings that")[1]
  listed = listed.split("</details>")[0]
  assert all(f">{name}<" in listed for name in ("fuzzer", "epochs", "eps", "num_cases"))
  unused = ("hardener", "harden_epochs", "retrain_epochs", "method", "select", "rounds")
  assert not any(f">{name}<" in listed for name in unused)
