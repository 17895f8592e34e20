"""CAGFuzz's RQ3: training from fresh weights, with the cases of 65% of the origins.

python -m experiments.papers.cagfuzz.fresh_weights

Run it after errors.toml and errors_lenets.toml.

The cases come from test images, as in the paper. Scores are on the other origins'
cases, and on the test images that no added case came from.

The figures are in docs/claims.md.
"""

from collections.abc import Iterator

import numpy as np

from experiments import RESULTS, keep
from experiments.papers.cagfuzz.readings import READINGS, cells_of
from twinfuzz_jax import data, evaluation, kernels, models, store, training
from twinfuzz_jax.report import Run, _plots

EPOCHS, MIXED = 4, "Test images and cases"


def measure(run: Run) -> Iterator[Run]:
  dataset, seed = data.load(run.config["dataset"]), run.config["seed"]
  workdir = store.read(run.source)
  found = workdir.cases()
  cases, origins = data.from_arrays(found.images, found.labels), found.origins
  every = np.random.default_rng(seed).permutation(np.unique(origins))
  taught = np.isin(origins, every[: round(0.65 * len(every))])
  test = dataset.test[~np.isin(dataset.test.indices, origins[taught])]
  budget = kernels.Budget(run.config["eps"])
  earlier = workdir.model("vulnerable")
  frozen = evaluation.freeze(earlier, test, budget)

  def right(model: models.Classifier, split: data.Split) -> np.ndarray:
    return evaluation.predict(model, split) == split.labels

  added = {"control": cases[:0], "origins": dataset.test[origins[taught]]}
  for label, more in (added | {"cagfuzz": cases[taught]}).items():
    fresh = models.create(run.config["model"], test.image_shape, 10, seed=seed)
    splits, recipe = [dataset.train, more], training.Recipe(epochs=EPOCHS, seed=seed)
    curve, start = [], training.initial_state(fresh)
    for state in training.training_states(start, splits, recipe):
      if training.ends_epoch(state, sum(map(len, splits)), recipe):
        model = training.on_default_device(state.classifier)
        on_cases = right(model, cases[~taught])
        curve.append(np.concatenate([right(model, test), on_cases]).mean())
    scores = evaluation.evaluate(
      model, test, budget, suite=evaluation.quick(), transfer_set=frozen
    )
    values = keep.values(scores)
    values |= {"Cases": len(more), "On the cases": on_cases.mean()}
    values |= {f"{MIXED}, epoch {i}": each for i, each in enumerate(curve, start=1)}
    reading = [run.config["label"]]
    yield keep.row(run.config, label, values, run.terms[""], reading=reading)


def draw(dataset: str) -> None:
  """LeNet-5's curves, as means over the seeds."""
  runs, epochs, curves = keep.kept("fresh_weights"), list(range(1, EPOCHS + 1)), {}
  for label in ("control", "origins", "cagfuzz"):
    wanted = {"dataset": f"data/{dataset}", "model": "lenet5", "label": label}
    wanted["reading"] = ["cagfuzz"]
    values = [run.values[""] for run in runs if wanted.items() <= run.config.items()]
    means = np.mean([[v[f"{MIXED}, epoch {i}"] for i in epochs] for v in values], 0)
    curves[label] = (epochs, 100 * means)
  plot = _plots.lines(
    curves, "epoch", f"{dataset}: test images and cases, %", zoom=True
  )
  file = RESULTS / f"studies/fresh_weights_{dataset}.svg"
  file.write_text(_plots.standalone(plot))


if __name__ == "__main__":
  kernels.use_all_cores()
  for reading in READINGS:
    for each in cells_of(reading, "errors", "errors_lenets"):
      keep.add("fresh_weights", measure(each))
  for name in ("mnist", "fashion_mnist"):
    draw(name)
