"""Helpers for tests that drive the command line."""

import contextlib
import io
import json
import os
import pathlib
import subprocess
import sys
import types

import jax
import numpy as np

from twinfuzz_jax import cli
from twinfuzz_jax.fuzzers import _dlfuzz

SMALL = ("--model=lenet1", "--train_size=1000", "--test_size=200")
BRIEF = ("--epochs=2", "--learning_rate=0.01")
FEW = ("--num_cases=150", "--batch_size=128")
RUN = (*SMALL, *BRIEF, "--retrain_epochs=1", "--harden_epochs=2", "--attacks=pgd")
RUN += ("--num_cases=600", "--batch_size=128", "--attack_size=100")
_TINY_GAN = {"gan_width": 2, "gan_steps": 2, "min_similarity": 0, "features": "lenet1"}
BRIEF_FUZZERS = {
  "twinfuzz": {},
  "robot": {},
  "hunt": {},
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


def outcome(workdir):
  """Everything that must repeat, to the bit."""
  files = [*workdir.glob("models/*/weights.npz"), workdir / "cases.npz"]
  arrays = {
    (*p.relative_to(workdir).parts, k): a.tobytes()
    for p in files
    for k, a in np.load(p).items()
  }
  found = results(workdir)
  timed = ["timeline", "stalled_after", *(k for k in found["fuzz"] if "seconds" in k)]
  counts = {k: v for k, v in found["fuzz"].items() if k not in timed}
  return arrays, counts, found["models"], (workdir / "faults.csv").read_text()


def launch(*arguments, devices=2):
  """Starts a command as a process that saves after every epoch."""
  eager = (
    "from twinfuzz_jax.pipeline.engine import _checkpoints as k; k._WORK_PER_SAVE = 0"
  )
  code = f"{eager}; import sys; from twinfuzz_jax import cli; sys.exit(cli.main())"
  env = os.environ | {
    "JAX_NUM_CPU_DEVICES": str(devices),
    "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
  }
  command = [sys.executable, "-c", code, *map(str, arguments)]
  return subprocess.Popen(
    command, env=env, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
  )


def wait_for(process, text):
  assert any(text in line for line in process.stderr)
