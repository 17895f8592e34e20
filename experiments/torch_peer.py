"""TwinFuzz's loop for LeNet-5 in batched eager PyTorch, as fast as we can make it.

Channels last, frozen weights, SSIM as banded matrix products, and each judging
pass reused for the next step: six passes a mutation, as in ours. It has no
queue and saves nothing, which favours it. Prints mutations per second.

python experiments/torch_peer.py WORKDIR BATCH_SIZE SECONDS
"""

import pathlib
import sys
import time
from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional as F

EPS, BETA, STEP_SIZE, STEPS, THRESHOLD = 0.1, 10.0, 0.03, 2, 0.7
Model = Callable[[torch.Tensor], torch.Tensor]


def lenet5(folder: pathlib.Path) -> Model:
  """One of our saved LeNet-5 models."""
  with np.load(folder / "weights.npz") as stored:
    w = {k.removeprefix("params/"): torch.tensor(stored[k]) for k in stored}
  for name in ("conv1/kernel", "conv2/kernel"):
    w[name] = w[name].permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)

  def model(x: torch.Tensor) -> torch.Tensor:
    for name in ("conv1", "conv2"):
      x = F.conv2d(x, w[f"{name}/kernel"], w[f"{name}/bias"], padding=2)
      x = F.relu(F.max_pool2d(x, 2))  # The same as pooling last, and cheaper.
    x = x.permute(0, 2, 3, 1).flatten(1)
    for name in ("hidden/0", "hidden/1"):
      x = F.relu(torch.addmm(w[f"{name}/bias"], x, w[f"{name}/kernel"]))
    return torch.addmm(w["head/bias"], x, w["head/kernel"])

  return model


def _band() -> torch.Tensor:
  taps = torch.softmax(-0.5 * ((torch.arange(11) - 5) / 1.5) ** 2, 0)
  return torch.stack([F.pad(taps, (i, 17 - i)) for i in range(18)], 1)


BAND = _band()


def ssim(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
  maps = torch.stack([a, b, a * a, b * b, a * b])[:, :, 0]
  ma, mb, aa, bb, ab = (maps @ BAND).transpose(-1, -2) @ BAND
  product, squares = ma * mb, ma * ma + mb * mb
  top = (2 * product + 1e-4) * (2 * (ab - product) + 9e-4)
  return (top / ((squares + 1e-4) * (aa + bb - squares + 9e-4))).mean((1, 2))


def look(model: Model, x: torch.Tensor, target: torch.Tensor, *, again: bool) -> tuple:
  """The logits, FOL and the summed objective; differentiable `again` if need be."""
  logits = model(x.requires_grad_())
  log_p = F.log_softmax(logits, 1)
  loss = F.nll_loss(log_p, target, reduction="sum")
  (gradient,) = torch.autograd.grad(loss, x, create_graph=again)
  fol = torch.linalg.vector_norm(gradient, dim=(1, 2, 3))
  return logits, fol, fol.sum() + loss - BETA * (log_p.exp() * log_p).sum()


def visit(
  weak: Model,
  strong: Model,
  x: torch.Tensor,
  origins: torch.Tensor,
  target: torch.Tensor,
) -> list[tuple]:
  """Each step's cases, and which of them to queue."""
  x, found = x.detach(), []
  _, best, objective = look(strong, x, target, again=True)
  for step in range(STEPS):
    (gradient,) = torch.autograd.grad(objective, x)
    with torch.no_grad():
      size = STEP_SIZE * EPS * (0.5 + torch.rand(len(x), 1, 1, 1))
      x = (x + size * gradient.sign()).clamp(origins - EPS, origins + EPS).clamp(0, 1)
    logits, fol, objective = look(strong, x, target, again=step + 1 < STEPS)
    with torch.no_grad():
      passed = (logits.argmax(1) == weak(x).argmax(1)) & (ssim(x, origins) >= THRESHOLD)
      found.append((x[passed], passed & (fol > best)))
      best = torch.where(passed, torch.maximum(best, fol), best)
  return found


def main(workdir: str, batch_size: str, seconds: str) -> None:
  folder, size = pathlib.Path(workdir), int(batch_size)
  weak, strong = (lenet5(folder / "models" / n) for n in ("vulnerable", "resistant"))
  with np.load(folder / "cases.npz") as cases:
    images = torch.tensor(cases["images"]).permute(0, 3, 1, 2)
    targets = torch.tensor(cases["predictions"]).long()
  batches = [
    (images[i : i + size], targets[i : i + size]) for i in range(0, len(images), size)
  ]
  for x, target in batches[:1] * 2:
    visit(weak, strong, x, x, target)
  mutations, began = 0, time.perf_counter()
  while time.perf_counter() - began < float(seconds):
    x, target = batches[mutations // (STEPS * size) % (len(images) // size)]
    visit(weak, strong, x, x, target)
    mutations += STEPS * len(x)
  print(mutations / (time.perf_counter() - began))


if __name__ == "__main__":
  main(*sys.argv[1:])
