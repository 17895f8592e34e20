"""CAGFuzz's RQ1: LeNets trained on ten images of each class, plus a case for each.

python -m experiments.papers.cagfuzz.few_images

Run it after errors.toml, whose CycleGANs it uses. The figures are in docs/claims.md.
"""

from collections.abc import Iterator

import numpy as np

from experiments import keep
from experiments.papers.cagfuzz import fgsm
from experiments.papers.cagfuzz.readings import READINGS, cells_of, prepared_by
from twinfuzz_jax import (
  data,
  evaluation,
  fuzzers,
  fuzzing,
  kernels,
  models,
  training,
)
from twinfuzz_jax.report import Run

MODELS, ATTACKED = ("lenet1", "lenet4", "lenet5"), 200


def measure(run: Run, *other_readings: Run) -> Iterator[Run]:
  dataset, seed = data.load(run.config["dataset"]), run.config["seed"]
  rng, labels = np.random.default_rng(seed), dataset.train.labels
  rows = [rng.choice(np.flatnonzero(labels == c), 10, False) for c in range(10)]
  few, budget = dataset.train[np.concatenate(rows)], kernels.Budget(run.config["eps"])

  def trained(name: str, *cases: data.Split) -> models.Classifier:
    recipe = training.Recipe(epochs=50, batch_size=32, seed=seed)
    fresh = models.create(name, few.image_shape, 10, seed=seed)
    return training.train(fresh, [few, *cases], recipe)

  def cases_of(fuzzer: fuzzing.Fuzzer, name: str, **more: object) -> data.Split:
    options = fuzzing.Options(num_cases=len(few), cases_per_seed=1, seed=seed)
    cases = fuzzing.fuzz(fuzzer, plain[name], few, budget, options, **more).cases
    return data.from_arrays(cases.images, cases.labels)

  plain, by_fgsm = {name: trained(name) for name in MODELS}, fgsm.fuzzer()
  added = {"control": few[:0], "copies": few}
  added |= {f"fgsm on {name}": cases_of(by_fgsm, name) for name in MODELS}
  for reading in (run, *other_readings):
    cases = cases_of(fuzzers.cagfuzz(), "lenet5", prepared=prepared_by(reading))
    added[reading.config["label"]] = cases
  for name in MODELS:
    on = (dataset.test, budget)
    frozen = evaluation.freeze(plain[name], *on, attack_size=ATTACKED)
    for label, cases in added.items():
      model = trained(name, cases)
      scores = evaluation.evaluate(
        model, *on, suite=evaluation.quick(), transfer_set=frozen, attack_size=ATTACKED
      )
      values = keep.values(scores) | {"Cases": len(cases)}
      yield keep.row(run.config | {"model": name}, label, values, run.terms[""])


if __name__ == "__main__":
  kernels.use_all_cores()
  for readings in zip(*(cells_of(label, "errors") for label in READINGS), strict=True):
    keep.add("few_images", measure(*readings))
