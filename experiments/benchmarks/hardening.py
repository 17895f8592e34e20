"""White-box accuracy against training time, for hardening and its baselines.

python -m experiments.benchmarks.hardening runs/hardening_benchmark

It first times an epoch of each method, in alternating rounds, which needs a quiet
machine. Each run then gets a full schedule of the epochs that fit its time: rounded
up for the baselines and down for ours. What results/hardening_time.json holds is not
repeated, so delete it to start afresh. `--only=pgd:300` does one run.
"""

import argparse
import json
import math
import pathlib
import statistics
import time

import numpy as np

from experiments import RESULTS
from twinfuzz_jax import cli, data, kernels, models, repair, store, training
from twinfuzz_jax.report import _plots

KEPT = RESULTS / "hardening_time.json"
FLAGS = "--flagfile=experiments/configs/harden_fashion_mnist.cfg"
RUNS = {
  "corpus": (100, 200),
  "pgd": (300, 600, 900),
  "fast_fgsm": (100,),
  "trades": (100,),
}


def twinfuzz(*arguments: object) -> None:
  assert cli.main(list(map(str, arguments))) == 0


def seconds_per_epoch(twins: pathlib.Path) -> dict[str, float]:
  """The median of five rounds, without compilation and validation."""
  model = models.load(twins / "models/resistant")
  train = data.load("data/fashion_mnist").train[:59000]
  recipe, budget = training.Recipe(epochs=1, batch_size=128), kernels.Budget(0.1)
  hardeners = {name: repair.named_hardener(name, {}, budget) for name in RUNS}
  times = {}
  for _ in range(6):
    for name, hardener in hardeners.items():
      part = train[: 128 * (44 if hardener.mutator.children > 2 else 132)]
      began = time.perf_counter()
      repair.harden(model, part, part[:0], budget, hardener, recipe)
      each = (time.perf_counter() - began) * len(train) / len(part)
      times.setdefault(name, []).append(each)
  return {name: statistics.median(each[1:]) for name, each in times.items()}


def measure(folder: pathlib.Path, name: str, epochs: int) -> dict:
  workdir = folder / f"{name}-{epochs}"
  flags = (f"--hardener={name}", f"--harden_epochs={epochs}")
  twinfuzz("harden", f"--from={folder}/twins", f"--workdir={workdir}", *flags)
  model = f"--model={workdir}/models/hardened"
  twinfuzz("evaluate", f"--workdir={workdir}", model, "--suite=standard")
  scores = store.read(workdir).results["models"]["model"]
  white_box = scores["white_box"]["worst_case"]
  return {"epochs": epochs, "clean": scores["clean"], "white_box": white_box}


def keep(**parts: dict) -> dict:
  """Adds to the file as it is now: another process may be doing another run."""
  kept = json.loads(KEPT.read_text()) if KEPT.exists() else {}
  for name, part in parts.items():
    kept[name] = kept.get(name, {}) | part
  KEPT.write_text(json.dumps(kept, indent=1, sort_keys=True) + "\n")
  return kept


def draw(kept: dict) -> None:
  points = {}
  for name, budgets in RUNS.items():
    rows = filter(None, (kept["runs"].get(f"{name}:{seconds}") for seconds in budgets))
    minutes = kept["seconds_per_epoch"][name] / 60
    if found := [(row["epochs"] * minutes, 100 * row["white_box"]) for row in rows]:
      points[name] = np.transpose(found)
  plot = _plots.lines(points, "minutes of training", "white-box accuracy, %", zoom=True)
  KEPT.with_suffix(".svg").write_text(_plots.standalone(plot))


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("folder", type=pathlib.Path)
  parser.add_argument("--only", help="HARDENER:SECONDS")
  arguments = parser.parse_args()
  kernels.use_all_cores()
  if not (twins := arguments.folder / "twins").exists():
    twinfuzz("train", FLAGS, f"--workdir={twins}")
  kept = keep(runs={})
  if "seconds_per_epoch" not in kept:
    kept = keep(seconds_per_epoch=seconds_per_epoch(twins))
  for name, budgets in RUNS.items():
    for seconds in budgets:
      run = f"{name}:{seconds}"
      if arguments.only in (None, run) and run not in kept["runs"]:
        fitting = seconds / kept["seconds_per_epoch"][name]
        epochs = (math.floor if name == "corpus" else math.ceil)(fitting)
        kept = keep(runs={run: measure(arguments.folder, name, epochs)})
  draw(kept)


if __name__ == "__main__":
  main()
