"""Every prioritiser on FGSM, JSMA and fuzzed inputs, over three seeds.

python -m experiments.benchmarks.compare_prioritisers

The targets are LeNet-5s trained for two epochs. Each set of inputs is 300 clean test
images and 300 changed ones. Finished runs are skipped.
"""

import inspect
import json

import numpy as np

from experiments import RESULTS
from twinfuzz_jax import (
  attacks,
  data,
  evaluation,
  fuzzers,
  fuzzing,
  kernels,
  models,
  selection,
  training,
)
from twinfuzz_jax.selection import _lbt

KEPT = RESULTS / "prioritisers.json"
DATASETS, KINDS = ("mnist", "fashion_mnist"), ("fgsm", "jsma", "fuzzed")
HALF, BUDGET = 300, kernels.Budget(0.1)


def inputs_for(model: models.Classifier, test: data.Split, seed: int) -> data.Split:
  """The clean images, then the changed ones of each kind."""
  test = test[np.random.default_rng(seed).permutation(len(test))]
  clean, others = test[:HALF], test[HALF : 2 * HALF]
  on = (model, others.images, others.labels, BUDGET)
  changed = [
    attacks.run(attack, *on, seed=seed, project=False).images
    for attack in (attacks.fgsm(), attacks.jsma())
  ]
  options = fuzzing.Options(num_cases=HALF, cases_per_seed=1, seed=seed)
  cases = fuzzing.fuzz(fuzzers.dlfuzz(), model, test[2 * HALF :], BUDGET, options).cases
  return data.from_arrays(
    np.concatenate([clean.images, *changed, cases.images]),
    np.concatenate([clean.labels, others.labels, others.labels, cases.labels]),
  )


def measure(name: str, seed: int) -> dict:
  dataset = data.load(f"data/{name}")
  model = models.create("lenet5", dataset.train.image_shape, 10, seed=seed)
  model = training.train(model, dataset.train, training.Recipe(epochs=2, seed=seed))
  inputs = inputs_for(model, dataset.test, seed)
  faults = evaluation.predict(model, inputs) != inputs.labels
  pool = selection.Pool(inputs.with_labels(None), model, train=dataset.train, seed=seed)
  settings = inspect.getfullargspec(selection.lbt).kwonlydefaults
  by_rule = _lbt.by_each_rule(
    pool, **{k: v for k, v in settings.items() if k != "rule"}
  )
  # These score each input on its own, so one call serves all three sets.
  scores = {f"lbt, {rule}": ranking.scores for rule, ranking in by_rule.items()}
  for method in (selection.deepgini, selection.dsa, selection.lsa, selection.random):
    scores[method.__name__] = method(pool).scores
  found = {"agreement": by_rule["target"].facts["agreement"]}
  for i, kind in enumerate(KINDS, start=1):
    rows = np.r_[:HALF, i * HALF : (i + 1) * HALF]
    np.random.default_rng(seed).shuffle(rows)  # Ties must favour neither half.
    orders = {k: selection.Ranking(v[rows]).order for k, v in scores.items()}
    orders["coverage"] = selection.coverage(
      selection.Pool(pool.inputs[rows], model)
    ).order
    every = {k: selection.assess(faults[rows][order]) for k, order in orders.items()}
    found[kind] = {
      "fault_share": every["random"].fault_share,
      "rauc": {k: each.ranking.rauc for k, each in every.items()},
      "apfd": {k: each.ranking.apfd for k, each in every.items()},
    }
  return found


def main() -> None:
  kernels.use_all_cores()
  found = json.loads(KEPT.read_text()) if KEPT.exists() else {}
  for name in DATASETS:
    while len(runs := found.setdefault(name, [])) < 3:
      runs.append(measure(name, len(runs)))
      KEPT.write_text(json.dumps(found) + "\n")
  columns = [[run[kind] for run in found[name]] for name in DATASETS for kind in KINDS]
  for method in columns[0][0]["rauc"]:
    values = np.array([[run["rauc"][method] for run in runs] for runs in columns])
    cells = (f"{v.mean():.2f} ± {v.std(ddof=1):.2f}" for v in values)
    print(f"| `{method}` | {' | '.join(cells)} |")
  shares = (np.mean([run["fault_share"] for run in runs]) for runs in columns)
  print(f"| Fault share | {' | '.join(f'{share:.2f}' for share in shares)} |")
  print({name: [run["agreement"] for run in found[name]] for name in DATASETS})


if __name__ == "__main__":
  main()
