"""Hardens by one of the tuned recipes, and scores the result once on the test split.

python -m experiments.benchmarks.records mnist

The recipe is experiments/configs/record_NAME.cfg, and the figures go to
results/records.json. Minutes are processor time, which other work on the machine
hardly changes. They cover the whole `harden` command, with compilation and checks.
"""

import argparse
import fcntl
import json
import os
import resource
import subprocess
import sys

from experiments import RESULTS
from twinfuzz_jax import store

KEPT = RESULTS / "records.json"
ATTACKED = 2000


def twinfuzz(*arguments: str) -> float:
  """Runs a command, and returns its processor time in minutes."""

  def spent() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (usage.ru_utime + usage.ru_stime) / 60

  before = spent()
  subprocess.run([sys.executable, "-m", "twinfuzz_jax", *arguments], check=True)
  return spent() - before


def measure(name: str) -> dict:
  flagfile = f"--flagfile=experiments/configs/record_{name}.cfg"
  workdir = f"runs/record_{name}"
  if os.path.exists(workdir):
    sys.exit(f"Remove {workdir} first: a resumed run would show too short a time.")
  minutes = twinfuzz("harden", flagfile, f"--workdir={workdir}")
  twinfuzz(
    "evaluate",
    f"--workdir={workdir}",
    f"--model={workdir}/models/hardened",
    "--suite=adaptive",
    f"--attack_size={ATTACKED}",
  )
  results = store.read(workdir).results
  scores, made = results["models"]["model"], results["saved_models"]["hardened"]
  return {
    "processor_minutes": round(minutes, 1),
    "cores": len(os.sched_getaffinity(0)),
    "epochs": results["config"]["harden_epochs"],
    "checks": made["checks"],
    "chosen": made["chosen"],
    **{key: scores[key] for key in ("clean", "white_box", "sizes", "warnings")},
    "interval": scores["intervals"]["white_box"]["worst_case"],
    "kernel": results["versions"]["kernel"],
  }


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("name")
  name = parser.parse_args().name
  found = measure(name)
  with KEPT.open("a+") as file:  # Another recipe may be running beside this one.
    fcntl.flock(file, fcntl.LOCK_EX)
    file.seek(0)
    kept = json.loads(file.read() or "{}") | {name: found}
    file.truncate(0)
    file.write(json.dumps(kept, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
  main()
