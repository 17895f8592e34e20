"""Random augmentation beside the corpus under `camera`, at about equal time.

python -m experiments.benchmarks.camera_hardeners

Each hardens MLPerf Tiny's ResNet briefly, and is scored on the validation share under
one random change of each threat at level 3. Times include compilation.
"""

import json
import time

import numpy as np

from experiments import RESULTS
from twinfuzz_jax import data, evaluation, kernels, models, repair, threats, training

EPOCHS = {"augment": 4, "corpus": 3}
RATE = 1.2e-3


def score(model: models.Classifier, split: data.Split) -> dict:
  judge = evaluation.judge_by(model, None)
  right, by_threat = judge(split)[0] == split.labels, {}
  for name, threat in threats.camera(split.image_shape).items():
    found = evaluation.probe(
      judge, split, right, threat, draws=0, seed=0, chunk_size=32
    )
    by_threat[name] = float(found.by_level[:, 3].mean())
  return {
    "clean": float(right.mean()),
    "mean": np.mean([*by_threat.values()]),
  } | by_threat


def main() -> None:
  kernels.use_all_cores()
  model = models.load("data/models/mlperf_resnet_cifar10.h5", std=[1 / 255])
  train, validation = data.load("data/cifar10.npz").train.hold_out(0.05)
  camera, found = threats.any_of(threats.camera(train.image_shape)), {}
  for name, epochs in EPOCHS.items():
    recipe, began = (
      training.Recipe(epochs=epochs, learning_rate=RATE),
      time.perf_counter(),
    )
    hardener = getattr(repair, name)(camera)
    made = repair.harden(model, train, validation[:0], camera, hardener, recipe)
    found[name] = {"epochs": epochs, "seconds": time.perf_counter() - began}
    found[name] |= score(made.classifier, validation)
    print(name, found[name], flush=True)
  (RESULTS / "camera_hardeners.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
  main()
