"""Hardens by one of the tuned recipes, and scores the result on the test split.

python -m experiments.benchmarks.records mnist

The recipe is experiments/configs/record_NAME.cfg, and the figures go to
results/records.json. Minutes are processor time, which other work on the machine
hardly changes. They cover the whole `harden` command, with compilation and checks.

Judge a new recipe with --validation, which leaves the test split unseen. The same
command without it then scores the model that is already there. --whole attacks
all of the test split, as published figures do, and not only its first 2,000 images.
"""

import argparse
import fcntl
import json
import os
import pathlib
import resource
import subprocess
import sys

from experiments import RESULTS
from experiments.benchmarks import tone_attack
from twinfuzz_jax import data, evaluation, kernels, models, store

KEPT = RESULTS / "records.json"
ATTACKED = 2000


def harden(name: str, workdir: pathlib.Path) -> dict:
  """Runs the recipe, unless it has been run, and returns what that cost."""
  cost = workdir / "cost.json"
  if not cost.exists():
    if workdir.exists():
      sys.exit(f"Remove {workdir} first: a resumed run would show too short a time.")
    flags = (
      f"--flagfile=experiments/configs/record_{name}.cfg",
      f"--workdir={workdir}",
    )
    subprocess.run([sys.executable, "-m", "twinfuzz_jax", "harden", *flags], check=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    minutes = round((usage.ru_utime + usage.ru_stime) / 60, 1)
    cores = len(os.sched_getaffinity(0))
    cost.write_text(json.dumps({"processor_minutes": minutes, "cores": cores}))
  return json.loads(cost.read_text())


def score(model: models.Classifier, split: data.Split, eps: float, size: int) -> dict:
  suite = evaluation.adaptive()
  if tone_attack.CURVE in model.params:
    suite = suite._replace(white_box=(*suite.white_box, tone_attack.attack()))
  scores = evaluation.evaluate(
    model, split, kernels.Budget(eps), suite=suite, attack_size=size
  )
  after_each = {name: float(right.mean()) for name, right in scores.withstood.items()}
  return {
    "clean": scores.clean.value,
    "white_box": after_each | {"worst_case": scores.white_box.value},
    "interval": scores.white_box.interval,
    "sizes": {"clean": scores.clean.size, "white_box": scores.white_box.size},
  }


def keep(name: str, found: dict) -> None:
  with KEPT.open("a+") as file:  # Another recipe may be running beside this one.
    fcntl.flock(file, fcntl.LOCK_EX)
    file.seek(0)
    kept = json.loads(file.read() or "{}") | {name: found}
    file.truncate(0)
    file.write(json.dumps(kept, indent=1, sort_keys=True) + "\n")


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("name")
  parser.add_argument("--validation", action="store_true")
  parser.add_argument("--whole", action="store_true")
  arguments = parser.parse_args()
  workdir = pathlib.Path(f"runs/record_{arguments.name}")
  found = harden(arguments.name, workdir)

  kernels.use_all_cores()
  results = store.read(workdir).results
  config, made = results["config"], results["saved_models"]["hardened"]
  model, dataset = (
    models.load(workdir / "models/hardened"),
    data.load(config["dataset"]),
  )
  if arguments.validation:
    share = results["data"]["validation"] / len(dataset.train)
    print(score(model, dataset.train.hold_out(share)[1], config["eps"], ATTACKED))
    return
  if arguments.whole:
    whole = score(model, dataset.test, config["eps"], len(dataset.test))
    keep(f"{arguments.name}, whole", whole)
    return
  found |= {
    "epochs": config["harden_epochs"],
    "checks": made["checks"],
    "chosen": made["chosen"],
    "kernel": results["versions"]["kernel"],
  }
  keep(arguments.name, found | score(model, dataset.test, config["eps"], ATTACKED))


if __name__ == "__main__":
  main()
