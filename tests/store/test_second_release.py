"""What commit 7cbebda stored opens, continues, and keeps its own held-out fifth."""

import json
import pathlib
import shutil
import tarfile

import numpy as np
import pytest
from commands import results, snapshot, twinfuzz

from twinfuzz_jax import data

ARCHIVE = pathlib.Path(__file__).parents[1] / "second_release/workdirs.tar.xz"
OWN = ("--model=plain", "--dataset=photos")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
  with tarfile.open(ARCHIVE) as archive:
    archive.extractall(tmp_path, filter="data")
  monkeypatch.chdir(tmp_path)
  made_in = pathlib.PurePath(results("scan")["config"]["model"]).parent
  for file in tmp_path.glob("*/*.json"):  # As if they had been made here.
    file.write_text(file.read_text().replace(str(made_in), str(tmp_path)))


@pytest.mark.parametrize(
  ("workdir", "command"),
  [
    ("run", ["run"]),
    ("scan", ["scan", *OWN]),
    ("fuzzed", ["fuzz", *OWN]),
    ("mended", ["harden", *OWN]),
  ],
)
def test_a_finished_directory_redoes_nothing(workdir, command):
  before, files = results(workdir), snapshot(pathlib.Path(workdir, "models"))
  twinfuzz(*command, f"--workdir={workdir}")
  assert snapshot(pathlib.Path(workdir, "models")) == files
  for key in ("models", "saved_models", "fuzz", "stages"):
    assert results(workdir)[key] == before[key]


def test_stopped_hardening_goes_on_as_it_began():
  said = twinfuzz("harden", *OWN, "--workdir=stopped").err
  assert "resuming from a checkpoint" in said
  ours, theirs = (
    np.load(f"{name}/models/hardened/weights.npz") for name in ("stopped", "hardened")
  )
  for name in theirs:  # Another processor rounds differently.
    assert np.isclose(ours[name], theirs[name], atol=0.02).mean() > 0.9, name


def its_fifth():
  """The names of the pictures that 7cbebda held out."""
  fifth = data.load("photos").whole.hold_out(0.2)[1]
  return {fifth.stored.names[row] for row in fifth.indices}


def test_its_model_is_scored_on_its_own_fifth_wherever_it_is_used():
  shutil.copytree("mended/models/hardened", "elsewhere")
  flags = ("--model=elsewhere", "--dataset=photos", "--attacks=none", "--workdir=new")
  twinfuzz("evaluate", *flags)
  then, now = (results(name)["models"]["model"] for name in ("scored", "new"))
  assert now["sizes"]["clean"] == then["sizes"]["clean"] == len(its_fifth())
  assert now["per_class"] == then["per_class"]


def test_a_fifth_that_cannot_be_rebuilt_stops_the_score():
  shutil.copy(next(pathlib.Path("photos/a").iterdir()), "photos/a/copy.png")
  flags = ("evaluate", "--model=mended/models/hardened", "--attacks=none")
  assert "cannot be rebuilt" in twinfuzz(*flags, "--dataset=photos", code=2).err
  twinfuzz(*flags, "--test_dataset=photos")


@pytest.mark.parametrize(
  ("baseline", "compared"),
  [("scan", ["clean", "contrast", "pixelate"]), ("scored", ["clean", "linf"])],
)
def test_its_scores_serve_as_a_baseline(baseline, compared):
  flags = ("--model=mended/models/hardened", "--dataset=photos", "--max_drop=0.3")
  twinfuzz("evaluate", *flags, f"--baseline={baseline}", "--workdir=new")
  scores = results("new")["baseline"]["scores"]
  assert [each["score"] for each in scores] == compared
  assert {each["images"] for each in scores} == {len(its_fifth())}
  assert {name for each in scores for name in each["newly_wrong"]} <= its_fifth()


def test_models_with_different_fifths_are_not_compared():
  brief = ("--threats=contrast", "--harden_epochs=1")
  twinfuzz("harden", *OWN, *brief, "--workdir=today")
  flags = ("evaluate", "--model=today/models/hardened", "--dataset=photos")
  assert "training images of" in twinfuzz(*flags, "--baseline=scored", code=2).err


@pytest.mark.slow
def test_rounds_that_began_under_the_quick_suite_go_on():
  flags = ("run", *OWN, "--fuzzer=none", "--num_cases=8", "--retrain_epochs=1")
  twinfuzz(*flags, "--min_clean=0.5", "--noharden", "--suite=quick", "--workdir=w")
  before, manifest = results("w"), pathlib.Path("w/stages.json")
  stored = json.loads(manifest.read_text())
  del stored["flags"]["suite"]  # It was the default.
  manifest.write_text(json.dumps(stored))
  twinfuzz("run", "--workdir=w")
  assert results("w")["saved_models"] == before["saved_models"]
  assert results("w")["models"]["retrained"]["suite"] == "adaptive"
