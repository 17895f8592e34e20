"""Directories that release 0.1 began continue, under its JAX and under any other."""

import json
import pathlib
import sys
import tarfile

import pytest
from commands import results, twinfuzz

from twinfuzz_jax import report

ARCHIVE = pathlib.Path(__file__).parents[1] / "first_release/workdirs.tar.xz"
SCORE = ("evaluate", "--workdir=scored", "--dataset=photos", "--attacks=bright:attack")
TRAIN = ("train", "--workdir=trained", "--dataset=set.npz")


def forget_modules():
  for name in ("bright", "shades"):
    sys.modules.pop(name, None)


@pytest.fixture(params=["same JAX", "another JAX"])
def stored(request, tmp_path, monkeypatch):
  with tarfile.open(ARCHIVE) as archive:
    archive.extractall(tmp_path, filter="data")
  monkeypatch.chdir(tmp_path)
  monkeypatch.setattr(sys, "dont_write_bytecode", True)
  for file in tmp_path.glob("*/stages.json") if request.param == "another JAX" else ():
    manifest = json.loads(file.read_text())
    for record in manifest["stages"].values():
      record["versions"]["jax"], record["key"]["model"] = "0.1", {"sha256": "its trace"}
    file.write_text(json.dumps(manifest))
  forget_modules()


def seconds(workdir):
  return {name: stage["seconds"] for name, stage in results(workdir)["stages"].items()}


def edit_the_helper():
  pathlib.Path("shades.py").write_text("LEVELS = (190, 140, 90, 40)\n")
  forget_modules()


def test_scores_are_kept_and_the_better_class_order_is_pointed_out(stored):
  before = seconds("scored")
  for _ in range(2):
    assert "A new --workdir takes the second" in twinfuzz(*SCORE).err
    assert seconds("scored") == before
  assert results("scored")["models"]["model"]["clean"] == 0.5
  twinfuzz(*SCORE, "--from=scored", "--workdir=new")
  assert results("new")["models"]["model"]["clean"] == 1

  edit_the_helper()
  assert "--model names other contents" in twinfuzz(*SCORE, code=2).err


def test_data_is_read_as_it_was_until_a_new_directory(stored):
  before = seconds("trained")
  assert "as release 0.1 did" in twinfuzz(*TRAIN).err
  assert (seconds("trained"), results("trained")["data"]["test"]) == (before, 6)
  twinfuzz(*TRAIN, "--from=trained", "--workdir=new")
  assert results("new")["data"]["test"] == 10


def test_weights_that_changed_since_then_are_refused(stored):
  edit_the_helper()
  assert "--model names other contents" in twinfuzz(*TRAIN, code=2).err


def test_branches_share_no_stage_once_a_helper_is_edited(stored):
  branch = (*SCORE, "--from=scored", "--eps=0.02", "--reuse=all")
  twinfuzz(*branch, "--workdir=all/a")
  pathlib.Path("shades.py").write_text("LEVELS = (40, 90, 140, 190)  # Edited.\n")
  forget_modules()
  assert "Attacking" in twinfuzz(*branch, "--workdir=all/b").err


def test_compare_pools_its_runs_with_todays(stored):
  flags = (*SCORE, "--model=bright:model", "--image_size=8x8x1", "--eps=0.01")
  twinfuzz(*flags, "--workdir=new", "--seed=1")
  old, new = (next(report.runs_of(w, results(w))).config for w in ("scored", "new"))
  assert {name for name in new if old.get(name) != new[name]} == {"seed", "dataset"}
