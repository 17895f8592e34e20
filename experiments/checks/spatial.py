"""Our search under `spatial` beside Foolbox's grid of 775 turns and shifts.

pip install torch foolbox
python -m experiments.checks.spatial runs/spatial

It takes the work directory of configs/spatial_mnist.cfg. The grid is slow, so it gets
the first 1,000 test images. The search also scores the hardened model on all 10,000.
"""

import json
import pathlib
import sys

import foolbox
import numpy as np
import torch

from experiments import RESULTS
from experiments.checks.nearest import Module
from twinfuzz_jax import data, evaluation, kernels, models, store, threats


def grid(folder: pathlib.Path, test: data.Split) -> float:
  model = foolbox.PyTorchModel(Module(folder).eval(), bounds=(0, 1))
  images = torch.tensor(test.images).permute(0, 3, 1, 2).contiguous()
  attack = foolbox.attacks.SpatialAttack(num_rotations=31)
  with torch.no_grad():
    *_, broken = attack(model, images, torch.tensor(test.labels).long())
  return 1 - broken.double().mean().item()


def ours(folder: pathlib.Path, test: data.Split) -> dict:
  judge, passes = evaluation.judge_by(models.load(folder), None), []

  def counting(split: data.Split) -> tuple[np.ndarray, np.ndarray]:
    passes.append(len(split))
    return judge(split)

  right = counting(test)[0] == test.labels
  threat = threats.built_in("spatial", test.image_shape)
  inputs = (counting, test, right, threat)
  found = evaluation.probe(
    *inputs, draws=threats.draws_of(threat), seed=0, chunk_size=64
  )
  return {
    "clean": float(right.mean()),
    "search": (int(right.sum()) - len(found.broken)) / len(test),
    "passes_an_image": sum(passes) / len(test),
  }


def main(workdir: str) -> None:
  kernels.use_all_cores()
  test = (whole := data.load("data/mnist").test)[:1000]
  found = {"minutes": store.read(workdir).results["stages"]["hardened"]["seconds"] / 60}
  for name in ("resistant", "hardened"):
    folder = pathlib.Path(workdir, "models", name)
    found[name] = ours(folder, test) | {"grid": grid(folder, test)}
  found["hardened, all images"] = ours(folder, whole)
  (RESULTS / "spatial.json").write_text(text := json.dumps(found, indent=1) + "\n")
  print(text)


if __name__ == "__main__":
  main(*sys.argv[1:])
