"""TwinFuzz's loop in batched PyTorch, as fast as we can make it.

Channels last, frozen weights, SSIM as banded matrix products, and each judging
pass reused for the next step: six passes a mutation, as in ours. It has no
queue and saves nothing, which favours it.
"""

import functools
import time
from collections.abc import Callable

import torch
from torch.nn import functional as F

from experiments.benchmarks.torch_models import Model

EPS, BETA, STEP_SIZE, STEPS, THRESHOLD = 0.1, 10.0, 0.03, 2, 0.7


@functools.cache
def band(size: int, device: torch.device) -> torch.Tensor:
  taps = torch.softmax(-0.5 * ((torch.arange(11, device=device) - 5) / 1.5) ** 2, 0)
  return torch.stack([F.pad(taps, (i, size - 11 - i)) for i in range(size - 10)], 1)


def ssim(a: torch.Tensor, b: torch.Tensor, blur: torch.Tensor) -> torch.Tensor:
  maps = torch.stack([a, b, a * a, b * b, a * b])
  ma, mb, aa, bb, ab = (maps @ blur).transpose(-1, -2) @ blur
  product, squares = ma * mb, ma * ma + mb * mb
  top = (2 * product + 1e-4) * (2 * (ab - product) + 9e-4)
  return (top / ((squares + 1e-4) * (aa + bb - squares + 9e-4))).mean((1, 2, 3))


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
  """Each step's mutants, which of them are cases, and which to queue."""
  x, found, blur = x.detach(), [], band(x.shape[-1], x.device)
  _, best, objective = look(strong, x, target, again=True)
  for step in range(STEPS):
    (gradient,) = torch.autograd.grad(objective, x)
    with torch.no_grad():
      size = STEP_SIZE * EPS * (0.5 + torch.rand(len(x), 1, 1, 1, device=x.device))
      x = (x + size * gradient.sign()).clamp(origins - EPS, origins + EPS).clamp(0, 1)
    logits, fol, objective = look(strong, x, target, again=step + 1 < STEPS)
    with torch.no_grad():
      passed = logits.argmax(1) == weak(x).argmax(1)
      passed &= ssim(x, origins, blur) >= THRESHOLD
      found.append((x, passed, passed & (fol > best)))
      best = torch.where(passed, torch.maximum(best, fol), best)
  return found


def compiled(*example: object) -> Callable[..., list[tuple]]:
  """`visit` under `torch.compile`, for these models and shapes.

  That cannot differentiate twice, so both derivatives are first traced into one graph.
  """
  from torch.fx.experimental import proxy_tensor

  weak, strong, *batch = example
  visit(*example)  # Fills the cache of bands, which must not be traced.
  graph = proxy_tensor.make_fx(lambda *a: visit(weak, strong, *a))(*batch)
  return torch.no_grad()(torch.compile(graph, dynamic=False))


def rate(
  run: Callable[..., list[tuple]],
  images: torch.Tensor,
  targets: torch.Tensor,
  size: int,
  seconds: float,
) -> float:
  """Mutations a second, after one batch to warm up."""
  began, batches = 0.0, -1
  while batches < 1 or time.perf_counter() - began < seconds:
    start = batches % (len(images) // size) * size
    x = images[start : start + size]
    for mutants, passed, _ in run(x, x.clone(), targets[start : start + size]):
      mutants.detach()[passed].cpu()
    batches += 1
    began = began if batches else time.perf_counter()
  return batches * size * STEPS / (time.perf_counter() - began)
