"""What each part of hardening is worth, and each baseline's best learning rate.

python -m experiments.benchmarks.tune_hardening

LeNet-5 at eps 0.1 on 8,000 of the bundled training images, scored with `quick` on the
other 2,000. No test image is read. Settings that have a result are skipped.
"""

import dataclasses
import json

from experiments import RESULTS
from twinfuzz_jax import data, evaluation, kernels, models, repair, training

KEPT = RESULTS / "hardening_tuning.json"
BUDGET = kernels.Budget(0.1)
BASELINES = {"pgd": 8, "trades": 8, "fast_fgsm": 20}  # Their epochs.
RATES = (8e-3, 1.6e-2, 3.2e-2)
PARTS = {
  "default": repair.corpus(BUDGET),
  "no corpus": dataclasses.replace(repair.corpus(BUDGET), restart=1.0),
  "one step": repair.corpus(BUDGET, steps=1),
  "beta 0": repair.corpus(BUDGET, beta=0),
  "no ramp": repair.corpus(BUDGET, ramp=0),
  "no overshoot": repair.corpus(BUDGET, overshoot=1),
}


def main() -> None:
  kernels.use_all_cores()
  train, validation = data.load("sample").train.hold_out(0.2)
  start = models.create("lenet5", train.image_shape, 10)
  start = training.train(start, train, training.Recipe(epochs=6))
  trials = [
    (name, getattr(repair, name)(), epochs, rate, 0)
    for name, epochs in BASELINES.items()
    for rate in RATES
  ]
  trials += [
    (name, hardener, 12, hardener.learning_rate, seed)
    for name, hardener in PARTS.items()
    for seed in (3, 4)
  ]
  found = json.loads(KEPT.read_text()) if KEPT.exists() else {}
  for name, hardener, epochs, rate, seed in trials:
    if (key := f"{name}, rate {rate}, seed {seed}") not in found:
      recipe = training.Recipe(
        epochs=epochs, learning_rate=rate, batch_size=128, seed=seed
      )
      model = repair.harden(
        start, train, train[:0], BUDGET, repair.with_ramp(hardener, 0.1), recipe
      ).classifier
      scores = evaluation.evaluate(
        model, validation, BUDGET, suite=evaluation.quick(), attack_size=2000
      )
      found[key] = {"clean": scores.clean.value, "white_box": scores.white_box.value}
      KEPT.write_text(json.dumps(found, indent=1) + "\n")
    print(key, found[key], flush=True)


if __name__ == "__main__":
  main()
