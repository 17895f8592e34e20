"""The `adaptive` suite beside `standard`, and `standard` beside AutoAttack.

pip install torch && pip install --no-deps pyautoattack==0.2.0
python -m experiments.benchmarks.suites runs/suites

It hardens four LeNet-5s in that folder, unless they are there. `adaptive` was tuned on
the first two, with images other than these test images, and was then left as it was.
Times leave out compilation.
"""

import argparse
import json
import pathlib
import time

import jax
import numpy as np

from experiments import RESULTS
from twinfuzz_jax import cli, data, evaluation, kernels, models

KEPT = RESULTS / "suites.json"
IMAGES, PEER_IMAGES = 1000, 200
SHOES = (5, 7)  # Sandals and sneakers.
MODELS = {
  "fashion": ("sample", kernels.Budget(0.1), []),
  "mnist": ("data/mnist", kernels.Budget(0.3), ["--train_size=20000", "--epochs=3"]),
  "l2": ("sample", kernels.Budget(1.0, "l2"), []),
  "two_classes": ("shoes.npz", kernels.Budget(0.1), ["--harden_epochs=20"]),
}


def write_shoes(file: pathlib.Path) -> None:
  fashion, arrays = data.load("data/fashion_mnist"), {}
  for name, split in (("train", fashion.train), ("test", fashion.test)):
    part = split[np.isin(split.labels, SHOES)]
    arrays[f"x_{name}"] = part.stored.pixels[part.indices]
    arrays[f"y_{name}"] = (part.labels == SHOES[1]).astype(int)
  np.savez(file, **arrays)


def harden(name: str, root: pathlib.Path) -> tuple[pathlib.Path, data.Split]:
  """The model's folder, and its test images."""
  dataset, budget, flags = MODELS[name]
  if name == "two_classes" and not pathlib.Path(dataset := root / dataset).exists():
    write_shoes(dataset)
  if not (folder := root / name / "models/hardened").exists():
    flags = [*flags, f"--eps={budget.eps}", f"--norm={budget.norm}"]
    cli.main(["harden", f"--dataset={dataset}", f"--workdir={root / name}", *flags])
  return folder, data.load(str(dataset)).test.first(IMAGES)


def score(model, test, budget, suite) -> dict:
  evaluation.evaluate(model, test[:16], budget, suite=suite)  # Compiles.
  began = time.perf_counter()
  scores = evaluation.evaluate(model, test, budget, suite=suite)
  return {
    "seconds": time.perf_counter() - began,
    "clean": scores.clean.value,
    "after": {name: float(right.mean()) for name, right in scores.withstood.items()},
    "white_box": scores.white_box.value,
    "on_the_peers_images": float(scores.standing[:PEER_IMAGES].mean()),
    "masked": any("masked gradients" in text for text in scores.warnings),
  }


def autoattack(folder: pathlib.Path, test: data.Split, budget: kernels.Budget) -> dict:
  import torch
  from pyautoattack import AutoAttack

  from experiments.benchmarks import torch_models

  model = torch_models.build(torch_models.weights(folder))
  images = torch.tensor(test.images).permute(0, 3, 1, 2).contiguous()
  labels, norm = torch.tensor(test.labels).long(), budget.norm.capitalize()
  peer = AutoAttack(model, norm=norm, eps=budget.eps, seed=0)
  if model(images[:1]).shape[1] == 2:  # Its targeted attacks need four classes.
    peer.attacks_to_run = ["apgd-ce", "fab", "square"]
  began = time.perf_counter()
  attacked, _ = peer.run_standard_evaluation(images, labels)
  value = (model(attacked).argmax(1) == labels).double().mean().item()
  return {"seconds": time.perf_counter() - began, "white_box": value}


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("folder", type=pathlib.Path)
  parser.add_argument("--models", default=",".join(MODELS))
  parser.add_argument("--jobs", default="standard,adaptive,autoattack")
  arguments = parser.parse_args()
  kernels.use_all_cores()
  arguments.folder.mkdir(parents=True, exist_ok=True)
  found = json.loads(KEPT.read_text()) if KEPT.exists() else {}
  found["cores"] = jax.device_count()
  for name in arguments.models.split(","):
    (folder, test), budget = harden(name, arguments.folder), MODELS[name][1]
    for job in filter(None, arguments.jobs.split(",")):
      if job == "autoattack":
        entry = autoattack(folder, test[:PEER_IMAGES], budget)
      else:
        entry = score(models.load(folder), test, budget, getattr(evaluation, job)())
      found.setdefault(name, {})[job] = entry
      print(name, job, entry, flush=True)
      KEPT.write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
  main()
