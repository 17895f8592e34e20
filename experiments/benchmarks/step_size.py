"""Compares TwinFuzz's step rules at equal mutations, on the bundled training images.

python -m experiments.benchmarks.step_size experiments/results/step_size.json
"""

import json
import pathlib
import sys

import numpy as np

from twinfuzz_jax import data, fuzzers, fuzzing, kernels, models, training

SETTINGS = [("raw", size) for size in (0.01, 0.1)]
SETTINGS += [("steepest", size) for size in (0.01, 0.03, 0.1, 0.25, 1.0)]
SEEDS = (0, 1, 2)
MUTATIONS = 10_000


def twins(dataset: data.Dataset, budget: kernels.Budget, seed: int) -> list:
  train, recipe = dataset.train, training.Recipe(seed=seed)
  fresh = models.create("lenet5", train.image_shape, dataset.class_names, seed=seed)
  weak = training.train(fresh, train, recipe)
  examples = training.adversarial_examples(weak, train, budget, seed=seed)
  return [weak, training.train(weak, [train, examples], recipe)]


def main(output: str) -> None:
  kernels.use_all_cores()
  dataset, budget = data.load(), kernels.Budget(0.1)
  pairs = {seed: twins(dataset, budget, seed) for seed in SEEDS}
  rows = []
  for rule, size in SETTINGS:
    fuzzer = fuzzers.twinfuzz(step_rule=rule, step_size=size)
    rows.append({"step_rule": rule, "step_size": size})
    for kind, seed_attack in (("bim", None), ("clean", [])):
      runs = []
      for seed, (weak, strong) in pairs.items():
        options = fuzzing.Options(
          max_mutations=MUTATIONS,
          num_seeds=4096,
          seed_attack=seed_attack,
          batch_size=512,
          seed=seed,
        )
        inputs = (fuzzer, strong, dataset.train, budget, options)
        runs.append(fuzzing.fuzz(*inputs, vulnerable=weak).stats)
      rows[-1][kind] = {
        name: round(float(np.mean([getattr(run, name) for run in runs])), 1)
        for name in ("cases", "faults", "origins_broken")
      }
    print(rows[-1], flush=True)
  result = {"mutations": MUTATIONS, "seeds": SEEDS, "means": rows}
  pathlib.Path(output).write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
  main(*sys.argv[1:])
