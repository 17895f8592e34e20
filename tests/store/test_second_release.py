"""What commit 7cbebda stored opens, continues, and keeps its own held-out fifth."""

import pathlib
import tarfile

import numpy as np
import pytest
from commands import results, snapshot, twinfuzz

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
