"""`attacks.nearest` beside Foolbox's FMN and DDN, on the same weights and images.

pip install torch foolbox
python -m experiments.checks.nearest runs/default_run-0

It takes the work directory of a default `twinfuzz run`. Foolbox runs with its defaults,
on PyTorch. Our time leaves out compilation, which is given apart.
"""

import json
import pathlib
import sys
import time

import foolbox
import numpy as np
import torch

from experiments import RESULTS
from experiments.benchmarks import torch_models
from twinfuzz_jax import data, evaluation, kernels, models

IMAGES = 500
PEERS = {
  "linf": {"fmn": foolbox.attacks.LInfFMNAttack},
  "l2": {"fmn": foolbox.attacks.L2FMNAttack, "ddn": foolbox.attacks.DDNAttack},
}


class Module(torch.nn.Module):
  def __init__(self, folder: pathlib.Path) -> None:
    super().__init__()
    self.forward = torch_models.build(torch_models.weights(folder))


def summary(distances: np.ndarray, began: float) -> dict:
  return {
    "seconds": time.perf_counter() - began,
    "median": float(np.median(distances)),
    "broken": float(np.isfinite(distances).mean()),
  }


def ours(model: models.Classifier, test: data.Split, norm: str) -> dict:
  began = time.perf_counter()
  evaluation.breaking_eps(model, test[:8], norm)
  compiled = time.perf_counter()
  found = summary(evaluation.breaking_eps(model, test, norm), compiled)
  return found | {"compile_seconds": compiled - began}


def theirs(attack, folder: pathlib.Path, test: data.Split, norm: str) -> dict:
  model = foolbox.PyTorchModel(Module(folder).eval(), bounds=(0, 1))
  images = torch.tensor(test.images).permute(0, 3, 1, 2).contiguous()
  began = time.perf_counter()
  found, _, success = attack(
    model, images, torch.tensor(test.labels).long(), epsilons=None
  )
  lengths = (found - images).flatten(1).norm({"linf": np.inf, "l2": 2}[norm], dim=1)
  return summary(np.where(success, lengths, np.inf), began)


def main(workdir: str) -> None:
  kernels.use_all_cores()
  found = {}
  for name in ("vulnerable", "hardened"):
    model = models.load(folder := pathlib.Path(workdir, "models", name))
    test = data.load().test
    test = test[evaluation.predict(model, test) == test.labels][:IMAGES]
    for norm, peers in PEERS.items():
      entry = {k: theirs(make(), folder, test, norm) for k, make in peers.items()}
      found[f"{name}, {norm}"] = entry = {"ours": ours(model, test, norm)} | entry
      print(name, norm, entry, flush=True)
  (RESULTS / "nearest.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
  main(*sys.argv[1:])
