"""Our saved LeNet-5 and ResNet-20 as channels-last PyTorch functions."""

import itertools
import pathlib
from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional as F

Model = Callable[[torch.Tensor], torch.Tensor]
Weights = dict[str, torch.Tensor]


def weights(folder: pathlib.Path, device: str = "cpu") -> Weights:
  def convert(array: np.ndarray) -> torch.Tensor:
    w = torch.tensor(array, device=device)
    if w.ndim < 4:
      return w
    return w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)

  with np.load(folder / "weights.npz") as stored:
    return {k.partition("/")[2]: convert(stored[k]) for k in stored}


def lenet5(w: Weights, *, training: bool = False) -> Model:
  def model(x: torch.Tensor) -> torch.Tensor:
    for name in ("conv1", "conv2"):
      x = F.conv2d(x, w[f"{name}/kernel"], w[f"{name}/bias"], padding=2)
      x = F.relu(F.max_pool2d(x, 2))  # The same as pooling last, and cheaper.
    x = x.permute(0, 2, 3, 1).flatten(1)
    for name in ("hidden/0", "hidden/1"):
      x = F.relu(torch.addmm(w[f"{name}/bias"], x, w[f"{name}/kernel"]))
    return torch.addmm(w["head/bias"], x, w["head/kernel"])

  return model


def resnet20(w: Weights, *, training: bool = False) -> Model:
  """Outside training, each BatchNorm is folded into its convolution."""
  folded = {}
  for name in (k.removesuffix("/norm/var") for k in w if k.endswith("/norm/var")):
    scale = w[f"{name}/norm/scale"] * torch.rsqrt(w[f"{name}/norm/var"] + 1e-5)
    kernel = w[f"{name}/conv/kernel"] * scale[:, None, None, None]
    folded[name] = kernel, w[f"{name}/norm/bias"] - scale * w[f"{name}/norm/mean"]

  def layer(name: str, x: torch.Tensor, stride: int = 1) -> torch.Tensor:
    kernel, bias = (w[f"{name}/conv/kernel"], None) if training else folded[name]
    pad = kernel.shape[-1] // 2
    if pad and stride == 2:  # "SAME" pads only the far sides.
      x, pad = F.pad(x, (0, 1, 0, 1)), 0
    x = F.conv2d(x, kernel, bias, stride, pad)
    norm = (w[f"{name}/norm/{part}"] for part in ("mean", "var", "scale", "bias"))
    return F.batch_norm(x, *norm, training=True) if training else x

  def model(x: torch.Tensor) -> torch.Tensor:
    x = F.relu_(layer("stem", x))
    for i, stride in enumerate(itertools.chain([1] * 3, [2, 1, 1] * 2)):
      y = layer(f"blocks/{i}/second", F.relu_(layer(f"blocks/{i}/first", x, stride)))
      x = F.relu_(y + (layer(f"blocks/{i}/shortcut", x, 2) if stride == 2 else x))
    return torch.addmm(w["head/bias"], x.mean((2, 3)), w["head/kernel"])

  return model


def build(w: Weights, *, training: bool = False) -> Model:
  return (lenet5 if "conv1/kernel" in w else resnet20)(w, training=training)
