"""Imported models at 224 pixels, in pairs with eager PyTorch.

pip install ".[keras,oracles]"
python -m experiments.benchmarks.real_size --jobs=resnet18,vit_tiny

A job is three steps of BIM on a model of `real_models`, read from a `.pt2` file. The
peer makes as many passes, channels last, at its best batch size. Keras's MobileNetV2
has the same peer as transformers' does. Each side has a process of its own, so that its
peak memory is known, and the two take turns. Training is four steps of Adam.
"""

import argparse
import concurrent.futures
import functools
import json
import multiprocessing
import os
import pathlib
import re
import statistics
import tempfile
import time
from collections.abc import Callable

import numpy as np

from experiments import RESULTS

KERAS, TRAINING = "keras_mobilenet_v2", "resnet18_training"
JOBS = (
  *("resnet18", "mobilenet_v2", "convnext_atto", "vit_tiny", TRAINING),
  *("resnet50", "efficientnet_b0", "swin_tiny", KERAS),
)
STEPS, EPS, TRAINING_STEPS = 3, 4 / 255, 4
IMAGES = np.random.default_rng(0).random((16, 224, 224, 3), np.float32)
LABELS = np.arange(len(IMAGES))
_work: list[Callable[[], object]] = []  # This process's side of the job.


def start_ours(job: str, file: pathlib.Path) -> dict:
  os.environ["KERAS_BACKEND"] = "jax"
  os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Room for PyTorch.
  import jax

  from twinfuzz_jax import attacks, data, kernels, models, training

  jax.config.update("jax_enable_compilation_cache", False)
  kernels.use_all_cores()
  if job == KERAS:
    import keras

    keras.applications.MobileNetV2(weights=None).save(
      file := file.with_suffix(".keras")
    )
  began, model = time.perf_counter(), models.load(file)
  if job == TRAINING:
    recipe = training.Recipe(epochs=TRAINING_STEPS, batch_size=len(IMAGES))
    _work[:] = [lambda: training.train(model, data.from_arrays(IMAGES, LABELS), recipe)]
  else:
    inputs = (attacks.bim(steps=STEPS), model, IMAGES, LABELS, kernels.Budget(EPS))
    _work[:] = [lambda: attacks.run(*inputs)]
  rate()
  return {"load_and_first_call_seconds": time.perf_counter() - began}


def architecture(job: str) -> str:
  return job.removeprefix("keras_").removesuffix("_training")


def export(job: str, file: pathlib.Path) -> None:
  from experiments.benchmarks import real_models

  real_models.export(real_models.build(architecture(job)), str(file))


def start_peer(job: str) -> dict:
  import torch

  from experiments.benchmarks import real_models

  device = "cuda" if torch.cuda.is_available() else "cpu"
  model = real_models.build(architecture(job))
  model.to(device, memory_format=torch.channels_last).requires_grad_(job == TRAINING)
  images = torch.tensor(IMAGES, device=device).permute(0, 3, 1, 2)
  labels, loss = torch.tensor(LABELS, device=device), torch.nn.functional.cross_entropy

  def gradient(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(loss(model(x), y), x)[0]

  def attack(size: int) -> None:
    for origin, y in zip(images.split(size), labels.split(size), strict=True):
      x = origin
      gradient(x, y)  # Ours checks that the gradient is sound.
      for _ in range(STEPS):
        x = x + EPS / 4 * gradient(x, y).sign()
        x = x.clamp(origin - EPS, origin + EPS).clamp(0, 1)
      model(x).argmax(1).cpu()

  def seconds_an_image(size: int) -> float:
    gradient(images[:size], labels[:size])
    began = time.perf_counter()
    gradient(images[:size], labels[:size]).cpu()
    return (time.perf_counter() - began) / size

  if job == TRAINING:
    adam, size = torch.optim.Adam(model.train().parameters(), fused=True), len(IMAGES)

    def train() -> None:
      for _ in range(TRAINING_STEPS):
        adam.zero_grad()
        (value := loss(model(images), labels)).backward()
        adam.step()
      value.item()

    train()
    _work[:] = [train]
  else:
    size = min((2, 4, 8), key=seconds_an_image)
    _work[:] = [functools.partial(attack, size)]
  return {"peer_batch_size": size}


def rate() -> float:
  began = time.perf_counter()
  _work[0]()
  return len(IMAGES) / (time.perf_counter() - began)


def peak_gigabytes() -> float:
  """Unlike `getrusage`, this does not inherit the peak of the parent process."""
  status = pathlib.Path("/proc/self/status").read_text()
  return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e9


def measure(job: str, file: pathlib.Path, pairs: int) -> dict:
  if job != KERAS and not file.exists():
    export(job, file)
  context = multiprocessing.get_context("spawn")
  process = functools.partial(concurrent.futures.ProcessPoolExecutor, 1, context)
  with process() as ours, process() as peer:
    sides = {"ours": ours, "torch": peer}
    found = peer.submit(start_peer, job).result()
    found |= ours.submit(start_ours, job, file).result()
    rounds = [
      {k: p.submit(rate).result() for k, p in sides.items()} for _ in range(pairs)
    ]
    peaks = {k: p.submit(peak_gigabytes).result() for k, p in sides.items()}
  ratios = sorted(each["ours"] / each["torch"] for each in rounds)
  passes = TRAINING_STEPS if job == TRAINING else 1
  return found | {
    "images_a_second": {
      k: passes * statistics.median(r[k] for r in rounds) for k in sides
    },
    "median_ratio": statistics.median(ratios),
    "ratios": ratios,
    "peak_gigabytes": peaks,
  }


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--jobs", default=",".join(JOBS))
  parser.add_argument("--pairs", type=int, default=3)
  arguments = parser.parse_args()
  results = RESULTS / "real_size.json"
  found = json.loads(results.read_text()) if results.exists() else {}
  with tempfile.TemporaryDirectory() as scratch:
    for job in arguments.jobs.split(","):
      file = pathlib.Path(scratch, f"{architecture(job)}.pt2")
      found[job] = measure(job, file, arguments.pairs)
      print(job, found[job], flush=True)
      results.write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
  main()
