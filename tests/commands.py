"""Helpers for tests that drive the command line."""

import contextlib
import io
import json
import pathlib
import types

from twinfuzz_jax import cli
from twinfuzz_jax.fuzzers import _dlfuzz

SMALL = ("--model=lenet1", "--train_size=1000", "--test_size=200")
BRIEF = ("--epochs=2", "--learning_rate=0.01")
FEW = ("--num_cases=150", "--batch_size=128")
_TINY_GAN = {"gan_width": 2, "gan_steps": 2, "min_similarity": 0, "features": "lenet1"}
BRIEF_FUZZERS = {
  "twinfuzz": {},
  "robot": {},
  "cagfuzz": _TINY_GAN | {"children": 3, "top": 2, "noise": 0.2},
  "deepxplore": {"peers": ["lenet1", "lenet1"], "peer_epochs": 1},
  "dlfuzz": {"strategies": _dlfuzz.STRATEGIES, "steps": 2},
  "adapt": {"population": 2, "steps": 1, "step_size": 1.0},
  "deephunter": {"children": 4},
}


def twinfuzz(*arguments, code=0):
  """Runs a command in this process, and checks its exit code."""
  out, err = io.StringIO(), io.StringIO()
  with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
    returned = cli.main([str(each) for each in arguments])
  assert returned == code, err.getvalue()
  return types.SimpleNamespace(out=out.getvalue(), err=err.getvalue())


def results(workdir):
  return json.loads((pathlib.Path(workdir) / "results.json").read_text())


def snapshot(folder):
  """Every file's time of writing."""
  return {p: p.stat().st_mtime_ns for p in folder.rglob("*") if p.is_file()}
