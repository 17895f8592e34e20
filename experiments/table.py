"""Prints a table of the docs from the results kept for one experiment.

python experiments/table.py cifar10_resnet20
"""

import json
import pathlib
import sys

RESULTS = pathlib.Path(__file__).with_name("results")
ATTACKS = ("deepfool", "bim", "mim", "fgsm", "pgd")


def row(name: str, scores: dict, fuzz: dict | None = None) -> str:
  values = [scores["clean"], *map(scores["transfer"].get, ATTACKS)]
  cells = [f"{100 * v:.1f}" for v in (*values, scores["white_box"]["worst_case"])]
  counts = ("cases", "faults", "origins_broken")
  finds = " / ".join(f"{fuzz[count]:,}" for count in counts) if fuzz else ""
  return f"| {' | '.join([name, *cells, finds])} |"


def main(experiment: str) -> None:
  runs = [
    json.loads(p.read_text()) for p in sorted(RESULTS.glob(f"{experiment}*.json"))
  ]
  heads = ["Model", "Clean", *ATTACKS, "White-box", "Cases / faults / origins broken"]
  print(f"| {' | '.join(heads)} |\n|---|{'--:|' * (len(heads) - 1)}")
  for name, scores in runs[-1]["models"].items():
    if name != "retrained":
      print(row(name, scores))
  for run in runs:
    if "retrained" in run["models"]:
      name = f"retrained: `{run['fuzz']['fuzzer']}`"
      print(row(name, run["models"]["retrained"], run["fuzz"]))


if __name__ == "__main__":
  main(*sys.argv[1:])
