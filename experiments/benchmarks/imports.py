"""Times PGD on ResNet-20 from Keras and from PyTorch against the built-in one.

    python -m experiments.benchmarks.imports --output=imports.json

Each import and the built-in model run in pairs, taking turns to go first, after
one run each that compiles. The result is the median of the pairs' ratios.
"""

import json
import os
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

import jax
import numpy as np
from absl import app, flags

from twinfuzz_jax import attacks, kernels, models

SHAPE = (32, 32, 3)
CLASSES = 10
TARGET = 1.3
# Each block's channels in and out; the size halves where they differ.
BLOCKS = [(16, 16)] * 3 + [(16, 32), (32, 32), (32, 32), (32, 64), (64, 64), (64, 64)]
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}

_IMAGES = flags.DEFINE_integer("images", 128, "Images per attack.", lower_bound=1)
_PAIRS = flags.DEFINE_integer("pairs", 5, "Timed pairs per import.", lower_bound=1)
_CLOCK = flags.DEFINE_enum("clock", "wall", list(CLOCKS), "cpu suits a busy machine.")
_OUTPUT = flags.DEFINE_string("output", None, "Where to write the results as JSON.")


def keras_file(folder: pathlib.Path) -> pathlib.Path:
  os.environ["KERAS_BACKEND"] = "jax"
  import keras
  from keras import layers

  def conv_norm(x: Any, filters: int, size: int, stride: int = 1) -> Any:
    x = layers.Conv2D(filters, size, stride, "same", use_bias=False)(x)
    return layers.BatchNormalization()(x)

  keras.utils.set_random_seed(0)
  inputs = keras.Input(SHAPE)
  x = layers.ReLU()(conv_norm(inputs, 16, 3))
  for before, after in BLOCKS:
    stride = after // before
    y = conv_norm(layers.ReLU()(conv_norm(x, after, 3, stride)), after, 3)
    shortcut = x if stride == 1 else conv_norm(x, after, 1, stride)
    x = layers.ReLU()(layers.Add()([shortcut, y]))
  outputs = layers.Dense(CLASSES, "softmax")(layers.GlobalAveragePooling2D()(x))
  keras.Model(inputs, outputs).save(folder / "resnet20.keras")
  return folder / "resnet20.keras"


def torch_file(folder: pathlib.Path) -> pathlib.Path:
  import torch
  from torch import nn

  def conv_norm(before: int, after: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(after))

  class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
      super().__init__()
      stride = after // before
      self.body = nn.Sequential(
        conv_norm(before, after, 3, stride), nn.ReLU(), conv_norm(after, after, 3)
      )
      self.skip = nn.Identity() if stride == 1 else conv_norm(before, after, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
      return torch.relu(self.skip(x) + self.body(x))

  torch.manual_seed(0)
  model = nn.Sequential(
    conv_norm(SHAPE[2], 16, 3),
    nn.ReLU(),
    *(Block(*widths) for widths in BLOCKS),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(64, CLASSES),
  )
  program = torch.export.export(model.eval(), (torch.zeros(1, SHAPE[2], *SHAPE[:2]),))
  torch.export.save(program, folder / "resnet20.pt2")
  return folder / "resnet20.pt2"


def timer(classifier: models.Classifier) -> Callable[[], float]:
  """Compiles the attack; returns a function that times one more run."""
  images = np.random.default_rng(0).random((_IMAGES.value, *SHAPE), np.float32)
  # Each model starts right on every image, so none has less to do.
  labels = np.argmax(classifier(images), -1)
  attack, budget, clock = attacks.pgd(), kernels.Budget(8 / 255), CLOCKS[_CLOCK.value]

  def seconds() -> float:
    start = clock()
    attacks.run(attack, classifier, images, labels, budget)
    return clock() - start

  seconds()
  return seconds


def compare(ours: Callable[[], float], theirs: Callable[[], float]) -> dict[str, Any]:
  pairs = []
  for i in range(_PAIRS.value):
    order = [("builtin", ours), ("imported", theirs)][:: -1 if i % 2 else 1]
    pairs.append({name: run() for name, run in order})
  ratio = statistics.median(pair["imported"] / pair["builtin"] for pair in pairs)
  return {"median_ratio": ratio, "meets_target": ratio <= TARGET, "seconds": pairs}


def count(classifier: models.Classifier) -> int:
  return sum(weights.size for weights in classifier.params.values())


def main(argv: Sequence[str]) -> None:
  if len(argv) > 1:
    raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
  kernels.use_all_cores()
  builtin = models.create("resnet20", SHAPE, CLASSES)
  ours = timer(builtin)
  results: dict[str, Any] = {
    "images": _IMAGES.value,
    "clock": _CLOCK.value,
    "target": TARGET,
    "devices": [device.device_kind for device in jax.local_devices()],
    "versions": {name: metadata.version(name) for name in ("jax", "keras", "torch")},
  }
  for name, write in (("keras", keras_file), ("torch", torch_file)):
    with tempfile.TemporaryDirectory() as folder:
      imported = models.load(write(pathlib.Path(folder)))
    if count(imported) != count(builtin):
      raise RuntimeError(f"The {name} model is not the built-in architecture.")
    results[name] = compare(ours, timer(imported))
    print(f"{name}: {results[name]['median_ratio']:.2f} times the built-in's time")
  if _OUTPUT.value:
    pathlib.Path(_OUTPUT.value).write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
  app.run(main)
