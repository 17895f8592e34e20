"""Kills a whole `run` twenty times at random moments, and compares it with another.

python -m experiments.checks.kills runs/kills [FLAG ...]
"""

import json
import pathlib
import random
import subprocess
import sys
import time

import numpy as np

KILLS = 20


def start(workdir: pathlib.Path) -> subprocess.Popen:
  command = [sys.executable, "-m", "twinfuzz_jax", "run", f"--workdir={workdir}"]
  command += [*sys.argv[2:], "--quiet"]
  return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def finished(workdir: pathlib.Path) -> dict:
  manifest = workdir / "stages.json"
  return json.loads(manifest.read_text())["stages"] if manifest.exists() else {}


def contents(workdir: pathlib.Path) -> tuple:
  files = [*workdir.glob("models/*/weights.npz"), workdir / "cases.npz"]
  arrays = {
    (p.relative_to(workdir), k): a.tobytes()
    for p in files
    for k, a in np.load(p).items()
  }
  return arrays, json.loads((workdir / "results.json").read_text())["models"]


def main(folder: str) -> None:
  unbroken, killed = (pathlib.Path(folder, name) for name in ("unbroken", "killed"))
  assert start(unbroken).wait() == 0
  stages, rng = finished(unbroken), random.Random(0)
  # The last stages are too short to be hit. A stage's chance is its time, up to 10 s.
  names = list(stages)[:-4]
  seconds = [min(stages[name]["seconds"], 10) for name in names]
  for target in sorted(rng.choices(range(len(names)), seconds, k=KILLS)):
    process, began = start(killed), time.time()
    mark = killed / "flags.cfg"  # It is written just before the first stage.
    while not (mark.exists() and mark.stat().st_mtime > began):
      time.sleep(0.02)
    while len(finished(killed)) < target:
      time.sleep(0.02)
    time.sleep(rng.uniform(0, stages[names[target]]["seconds"] / 3))
    assert process.poll() is None, "The run ended too early."
    process.kill()
    process.wait()
    saved = len(list(killed.glob("stages/unfinished/*/*/*/[0-9]*")))
    print(f"Killed in {list(stages)[len(finished(killed))]}; {saved} checkpoints")
  assert start(killed).wait() == 0
  assert contents(killed) == contents(unbroken)
  print("Models, cases and scores are identical.")


if __name__ == "__main__":
  main(sys.argv[1])
