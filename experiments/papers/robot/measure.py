"""What RobOT's RQ1 and Table IV measure on the models of the sweeps beside this file.

python -m experiments.papers.robot.measure fol           # After fol.toml.
python -m experiments.papers.robot.measure fuzzed_tests  # After it and selectors.toml.

Each sweep's file gives the time and the result.
"""

import collections
import sys
from collections.abc import Iterator

import numpy as np

from experiments import keep
from twinfuzz_jax import attacks, data, evaluation, kernels, selection, store
from twinfuzz_jax.report import Run

ATTACKS = (attacks.fgsm(), attacks.pgd(steps=10, step_size=1 / 6))


def with_scores(run: Run, model: str, label: str, values: dict[str, float]) -> Run:
  scores = run.values[model] | values
  return keep.row(run.config, label, scores, run.terms[model])


def fol_of(run: Run, name: str) -> dict[str, float]:
  """The mean FOL of 2,000 test images, attacked afresh on this model."""
  model = store.read(run.source).model(name)
  test = data.load(run.config["dataset"]).test[:2000]
  budget, found = kernels.Budget(run.config["eps"]), {}
  for attack in ATTACKS:
    images = attacks.run(attack, model, test.images, test.labels, budget).images
    inputs = data.from_arrays(images, test.labels)
    pool = selection.Pool(inputs, model, origins=test, budget=budget)
    found[f"FOL in hundredths, {attack.name}"] = selection.fol(pool).scores.mean()
  return found


def fol() -> Iterator[Run]:
  for run in keep.cells("fol"):
    share = run.config["label"]
    yield with_scores(run, "retrained", share, fol_of(run, "retrained"))
    if share == "10%":
      yield with_scores(run, "control", "0%", fol_of(run, "control"))


def fuzzed_tests() -> Iterator[Run]:
  tests = collections.defaultdict(dict)
  for run in keep.cells("fuzzed_tests"):
    cases = store.read(run.source).cases()
    wrong = cases.predictions != cases.labels
    faults = (cases.images[wrong], cases.labels[wrong])
    tests[run.config["dataset"], run.config["seed"]][run.config["fuzzer"]] = faults
  for run in keep.cells("selectors"):
    of_run = tests[run.config["dataset"], run.config["seed"]]
    if run.config["fuzzer"] != "none" or not of_run:
      continue
    for name, label in (("control", "control"), ("retrained", run.config["select"])):
      model = store.read(run.source).model(name)
      values = {
        f"On faults from {fuzzer}": np.mean(evaluation.predict(model, images) == labels)
        for fuzzer, (images, labels) in of_run.items()
      }
      yield with_scores(run, name, label, values)


if __name__ == "__main__":
  kernels.use_all_cores()
  keep.add(sys.argv[1], {"fol": fol, "fuzzed_tests": fuzzed_tests}[sys.argv[1]]())
