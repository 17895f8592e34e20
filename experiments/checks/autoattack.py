"""The `standard` suite beside AutoAttack, on the same weights and 500 test images.

pip install torch && pip install --no-deps pyautoattack==0.2.0
python -m experiments.checks.autoattack runs/harden_fashion_mnist-0
"""

import json
import pathlib
import sys
import time

import jax
import torch
from pyautoattack import AutoAttack

from experiments import RESULTS
from experiments.benchmarks import torch_models
from twinfuzz_jax import data, evaluation, kernels, models

KEPT = RESULTS / "autoattack.json"
EPS = 0.1


def ours(folder: pathlib.Path, test: data.Split) -> float:
  inputs = (models.load(folder), test, kernels.Budget(EPS))
  return evaluation.evaluate(*inputs, suite=evaluation.standard()).white_box.value


def theirs(folder: pathlib.Path, test: data.Split) -> float:
  model = torch_models.build(torch_models.weights(folder))
  images = torch.tensor(test.images).permute(0, 3, 1, 2).contiguous()
  labels = torch.tensor(test.labels).long()
  attacked, _ = AutoAttack(model, eps=EPS, seed=0).run_standard_evaluation(
    images, labels
  )
  return (model(attacked).argmax(1) == labels).double().mean().item()


def main(workdir: str) -> None:
  kernels.use_all_cores()
  torch.set_num_threads(jax.device_count())
  test, found = (
    data.load("data/fashion_mnist").test[:500],
    {"cores": jax.device_count()},
  )
  for name in ("vulnerable", "hardened"):
    for score in (ours, theirs):
      began = time.perf_counter()
      value = score(pathlib.Path(workdir, "models", name), test)
      entry = {"white_box": value, "seconds": time.perf_counter() - began}
      found.setdefault(name, {})[score.__name__] = entry
      print(name, score.__name__, entry, flush=True)
  KEPT.write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
  main(*sys.argv[1:])
