"""Two epochs of retraining on the cases that each selector chooses.

python -m experiments.benchmarks.compare_selectors runs/harden_fashion_mnist-0

It takes a work directory with both twins on Fashion-MNIST, and finds 20,000 cases.
"""

import json
import pathlib
import sys

from experiments import RESULTS
from twinfuzz_jax import (
  data,
  evaluation,
  fuzzers,
  fuzzing,
  kernels,
  models,
  repair,
  selection,
  store,
  training,
)

KEPT = RESULTS / "selectors.json"
METHODS = ("be_st", "km_st", "deepgini", "lbt", "random")
SIZES, BUDGET = (600, 3000, 6000), kernels.Budget(0.1)


def main(workdir: pathlib.Path) -> None:
  kernels.use_all_cores()
  dataset = data.load("data/fashion_mnist")
  train, test = dataset.train.hold_out(1 / 60)[0], dataset.test
  weak, strong = (
    models.load(workdir / "models" / n) for n in ("vulnerable", "resistant")
  )
  splits = [train, store.read_cases(workdir / "stages/adversarial.npz").split]
  options = fuzzing.Options(num_cases=20_000)
  cases = fuzzing.fuzz(
    fuzzers.twinfuzz(), strong, train, BUDGET, options, vulnerable=weak
  ).cases
  pool = selection.Pool(
    data.from_arrays(cases.images, cases.labels),
    strong,
    train=train,
    origins=dataset.train[cases.origins],
    budget=BUDGET,
  )
  suite = evaluation.quick()._replace(transfer=[evaluation.quick().transfer[1]])
  frozen = evaluation.freeze(weak, test, BUDGET, suite=suite)

  def scores_after(chosen: data.Split | None) -> dict:
    model = repair.retrain(strong, splits, chosen, training.Recipe(epochs=2))
    s = evaluation.evaluate(model, test, BUDGET, suite=suite, transfer_set=frozen)
    return {
      "clean": s.clean.value,
      "bim": s.transfer["bim"].value,
      "white_box": s.white_box.value,
    }

  found = {"no cases": [scores_after(None)]}
  for name in METHODS:
    order = getattr(selection, name)(pool).order
    found[name] = [scores_after(pool.inputs[order[:size]]) for size in SIZES]
  KEPT.write_text(json.dumps(found) + "\n")
  for name, runs in found.items():
    cells = (" / ".join(f"{100 * v:.1f}" for v in run.values()) for run in runs)
    print(f"| `{name}` | {' | '.join(cells)} |")


if __name__ == "__main__":
  main(pathlib.Path(sys.argv[1]))
