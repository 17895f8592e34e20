"""White-box accuracy against training time, for hardening and its baselines.

python experiments/benchmark_hardening.py runs/hardening_benchmark

It first times an epoch of each method, in alternating rounds, which needs a quiet
machine. Each run then gets a full schedule of the epochs that fit its time: rounded
up for the baselines and down for ours. Finished parts are skipped, and
`--only=pgd:300` does one run, so that several can be shared among machines.
"""

import argparse
import json
import math
import pathlib
import statistics
import time

import numpy as np

from twinfuzz_jax import cli, data, kernels, models, repair, training
from twinfuzz_jax.report import _plots

RESULTS = pathlib.Path(__file__).with_name("results")
FLAGS = "--flagfile=experiments/harden_fashion_mnist.cfg"
RUNS = {
  "corpus": (100, 200, 300),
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
  hardeners, times = {name: getattr(repair, name)() for name in RUNS}, {}
  for _ in range(6):
    for name, hardener in hardeners.items():
      part = train[: 128 * (44 if hardener.mutator.children > 2 else 132)]
      began = time.perf_counter()
      repair.harden(model, part, part[:0], budget, hardener, recipe)
      each = (time.perf_counter() - began) * len(train) / len(part)
      times.setdefault(name, []).append(each)
  return {name: statistics.median(each[1:]) for name, each in times.items()}


def summarise(folder: pathlib.Path, pace: dict[str, float]) -> None:
  rows = []
  for name, budgets in RUNS.items():
    for seconds in budgets:
      if not (file := folder / f"{name}-{seconds}/results.json").exists():
        continue
      found = json.loads(file.read_text())
      scores, config = found["models"]["model"], found["config"]
      rows.append(
        {
          "hardener": name,
          "epochs": config["harden_epochs"],
          "learning_rate": config["harden_learning_rate"],
          "seconds": config["harden_epochs"] * pace[name],
          "clean": scores["clean"],
          "white_box": scores["white_box"],
          "collapsed": found["saved_models"]["hardened"]["collapsed"],
        }
      )
      print(rows[-1])
  summary = {"seconds_per_epoch": pace, "runs": rows, "versions": found["versions"]}
  (RESULTS / "hardening_time.json").write_text(json.dumps(summary, indent=1) + "\n")
  points = {
    name: np.transpose(
      [
        (row["seconds"] / 60, 100 * row["white_box"]["worst_case"])
        for row in rows
        if row["hardener"] == name
      ]
    )
    for name in RUNS
  }
  plot = _plots.lines(points, "minutes of training", "white-box accuracy, %", zoom=True)
  (RESULTS / "hardening_time.svg").write_text(_plots.standalone(plot))


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("folder", type=pathlib.Path)
  parser.add_argument("--only", help="HARDENER:SECONDS, `timing` or `summary`")
  arguments = parser.parse_args()
  kernels.use_all_cores()
  twins, timing = arguments.folder / "twins", arguments.folder / "pace.json"
  if not timing.exists():
    if not twins.exists():
      twinfuzz("train", FLAGS, f"--workdir={twins}")
    timing.write_text(json.dumps(seconds_per_epoch(twins)))
  pace = json.loads(timing.read_text())
  for name, budgets in RUNS.items():
    for seconds in budgets:
      if arguments.only in (None, f"{name}:{seconds}"):
        epochs = (math.floor if name == "corpus" else math.ceil)(seconds / pace[name])
        workdir = arguments.folder / f"{name}-{seconds}"
        flags = (f"--hardener={name}", f"--harden_epochs={epochs}")
        twinfuzz("harden", f"--from={twins}", f"--workdir={workdir}", *flags)
        twinfuzz(
          "evaluate", f"--workdir={workdir}", f"--model={workdir}/models/hardened"
        )
  if arguments.only in (None, "summary"):
    summarise(arguments.folder, pace)


if __name__ == "__main__":
  main()
