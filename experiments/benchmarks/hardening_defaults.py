"""Short trials behind hardening's default optimiser and ramp.

pip install ".[keras,hub]"
python -m experiments.benchmarks.hardening_defaults

The last weights are scored on images that are held out of the training split: under
`quick` within a ball, and under one random change of each threat for `camera`. Every
trial has the default rate. Figures are means of two seeds; times include compilation.
"""

import json
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from experiments import RESULTS
from experiments.benchmarks import camera_hardeners
from twinfuzz_jax import data, evaluation, kernels, models, repair, threats, training

SEEDS = (0, 1)


class Task(NamedTuple):
  name: str
  model: models.Classifier
  train: data.Split
  validation: data.Split
  threat: threats.Threat
  epochs: int
  other_ramps: tuple[float, ...] = ()


def parts(
  dataset: data.Dataset, images: int, held_out: int = 500
) -> tuple[data.Split, data.Split]:
  train, validation = dataset.train.hold_out(held_out / len(dataset.train))
  return train.first(images), validation


def camera(split: data.Split) -> threats.Threat:
  return threats.any_of(threats.camera(split.image_shape))


def tasks() -> Iterator[Task]:
  mnist = data.load("data/mnist")
  digits, wide = parts(mnist, 20000), kernels.Budget(0.3)
  theirs = models.load("data/models/lenet5_mnist_resistant.h5")
  yield Task("Keras LeNet-5, 0.3", theirs, *digits, wide, 4, (0.1,))
  ours = models.create("lenet5", mnist.train.image_shape, mnist.class_names)
  ours = training.train(ours, digits[0], training.Recipe(epochs=1))
  yield Task("LeNet-5, 0.3", ours, *digits, wide, 1, (0.1,))
  yield Task("LeNet-5, 0.1", ours, *parts(mnist, 2500), kernels.Budget(0.1), 35, (0.1,))
  sample = data.load("sample")
  clothes = parts(sample, 9000, 1000)
  ours = models.create("lenet5", sample.train.image_shape, sample.class_names)
  ours = training.train(ours, clothes[0], training.Recipe(epochs=4))
  yield Task("LeNet-5, clothing, 0.1", ours, *clothes, kernels.Budget(0.1), 20)
  resnet = models.load("data/models/mlperf_resnet_cifar10.h5", std=[1 / 255])
  small = parts(data.load("data/cifar10.npz"), 5000)
  yield Task("MLPerf ResNet, 2/255", resnet, *small, kernels.Budget(2 / 255), 3)
  yield Task("MLPerf ResNet, camera", resnet, *small, camera(small[0]), 3)
  pacs = data.load("data/pacs", test_domain="sketch", image_size=(64, 64))
  photos, body = parts(pacs, 1024, 128), models.load("hf:timm/resnet18.a1_in1k")
  large = models.with_new_classes(body, pacs.class_names, input_shape=(64, 64, 3))
  tuning = training.Recipe(epochs=4, learning_rate=1e-3, batch_size=32)
  large = training.train(large, photos[0], tuning)
  yield Task("ResNet-18, camera", large, *photos, camera(photos[0]), 4)


def scores(model: models.Classifier, task: Task) -> dict[str, float]:
  if not threats.is_ball(task.threat):
    found = camera_hardeners.score(model, task.validation)
    return {"clean": found["clean"], "robust": found["mean"]}
  quick = evaluation.quick()._replace(transfer=())
  found = evaluation.evaluate(model, task.validation, task.threat, suite=quick)
  return {"clean": found.clean.value, "robust": found.white_box.value}


def trial(task: Task, optimizer: str, ramp: float | None, seed: int) -> dict:
  name = repair.default_hardener(task.threat)
  hardener = repair.named_hardener(name, {"ramp": ramp} if ramp else {}, task.threat)
  recipe = training.Recipe(
    epochs=task.epochs, seed=seed, optimizer=training.named_optimizer(optimizer, {})
  )
  began, unchecked = time.perf_counter(), task.validation[:0]
  made = repair.harden(task.model, task.train, unchecked, task.threat, hardener, recipe)
  return {"seconds": time.perf_counter() - began} | scores(made.classifier, task)


def mean_of(rows: list[dict]) -> dict[str, float]:
  return {key: round(float(np.mean([row[key] for row in rows])), 3) for key in rows[0]}


def main() -> None:
  kernels.use_all_cores()
  found = {}
  for task in tasks():
    rows = found[task.name] = {"before": mean_of([scores(task.model, task)])}
    for optimizer in ("adam", "muon"):
      for ramp in (None, *task.other_ramps):
        name = f"{optimizer}, ramp {ramp}" if ramp else optimizer
        rows[name] = mean_of([trial(task, optimizer, ramp, seed) for seed in SEEDS])
    print(task.name, rows, flush=True)
    (RESULTS / "hardening_defaults.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
  main()
