"""Helpers for tests that drive the command line."""

import contextlib
import io
import json
import pathlib
import types

from twinfuzz_jax import cli

SMALL = ("--model=lenet1", "--train_size=1000", "--test_size=200")
BRIEF = ("--epochs=2", "--learning_rate=0.01")
FEW = ("--num_cases=150", "--batch_size=128")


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
