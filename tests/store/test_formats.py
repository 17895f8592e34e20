"""Work directories that were stored in earlier formats still open, and resume."""

import json
import pathlib
import tarfile

import numpy as np
import pytest
from commands import results, snapshot, twinfuzz

from twinfuzz_jax import data, models, store
from twinfuzz_jax.pipeline import commands

ARCHIVE = pathlib.Path(__file__).parents[1] / "format1/workdirs.tar.xz"
slow = pytest.mark.slow


@pytest.fixture
def stored(tmp_path):
  with tarfile.open(ARCHIVE) as archive:
    archive.extractall(tmp_path, filter="data")
  return tmp_path


def test_a_finished_directory_opens_whole_and_redoes_nothing(stored):
  workdir = stored / "finished"
  before, files = results(workdir), snapshot(workdir / "models")
  twinfuzz("run", f"--workdir={workdir}")
  assert snapshot(workdir / "models") == files
  after = results(workdir)
  for stage in after["stages"].values():
    assert stage.pop("versions")["twinfuzz_jax"] == "0.1.0"
  for key in ("models", "fuzz", "stages"):
    assert after[key] == before[key]

  test, cases = data.load(test_size=40).test, np.load(workdir / "cases.npz")
  for name, scores in before["models"].items():
    model = models.load(workdir / "models" / name)
    assert np.mean(np.argmax(model(test.images), 1) == test.labels) == scores["clean"]
  subject = models.load(workdir / "models/resistant")
  np.testing.assert_array_equal(
    subject(cases["images"]).argmax(1), cases["predictions"]
  )
  assert len(store.read(workdir).cases()) == len(cases["labels"])
  assert "| Clean |" in twinfuzz("compare", workdir, f"--workdir={stored}/table").out


@pytest.mark.parametrize(
  ("stopped", "command", "file"),
  [
    ("training", "train", "models/vulnerable/weights.npz"),
    pytest.param("fuzzing", "fuzz", "cases.npz", marks=slow),
    pytest.param("hardening", "harden", "models/hardened/weights.npz", marks=slow),
  ],
)
def test_a_half_finished_one_goes_on_from_its_checkpoint(
  stored, stopped, command, file
):
  said = twinfuzz(command, f"--workdir={stored / stopped}").err
  assert "resuming from a checkpoint" in said
  ours, theirs = (np.load(stored / each / file) for each in (stopped, "finished"))
  for name in theirs:  # Another processor rounds differently.
    assert np.isclose(ours[name], theirs[name], atol=0.02).mean() > 0.9, name


def test_a_half_finished_stage_keeps_that_releases_computed_defaults(stored):
  workdir = stored / "fuzzing"
  manifest = json.loads((workdir / "stages.json").read_text())
  del manifest["flags"]["num_cases"], manifest["flags"]["batch_size"]
  (workdir / "stages.json").write_text(json.dumps(manifest))
  key = commands.plan("fuzz", {}, workdir).job.planned["fuzz"].key
  assert (key["num_cases"], key["batch_size"], key["max_mutations"]) == (40, 64, 8000)


@pytest.mark.parametrize(
  ("pattern", "command"),
  [
    ("finished/stages.json", "run --workdir=finished"),
    ("finished/results.json", "compare finished"),
    ("finished/models/control/model.json", "evaluate --model=finished/models/control"),
    ("training/stages/unfinished/**/index.json", "train --workdir=training"),
  ],
)
def test_a_newer_format_is_refused_by_name_and_kept(
  stored, pattern, command, monkeypatch
):
  monkeypatch.chdir(stored)
  (file,) = stored.glob(pattern)
  text = json.dumps(json.loads(file.read_text()) | {"format_version": 99})
  file.write_text(text)
  assert f"{file.name} has format version 99" in twinfuzz(*command.split(), code=2).err
  assert file.read_text() == text


def test_a_model_of_format_2_opens(tmp_path):
  with tarfile.open(ARCHIVE.parents[1] / "format2/model.tar.xz") as archive:
    archive.extractall(tmp_path, filter="data")
  model, expected = models.load(tmp_path / "model"), np.load(tmp_path / "expected.npz")
  assert model.channel_order == "bgr"
  np.testing.assert_allclose(model(expected["images"]), expected["logits"], atol=1e-5)
