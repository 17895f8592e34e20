"""Ten whole architectures, through `.pt2` and ONNX, beside their source in PyTorch.

pip install ".[torch,onnx,oracles]"
python -m experiments.checks.architectures [NAME ...]

Each has random weights, and gets one image of 224 pixels. The errors are relative, in
the L2 norm, to PyTorch in float64. PyTorch's own in float32 stand beside them: in a
deep ReLU network, rounding flips a few units and so moves the gradient.
"""

import json
import pathlib
import sys
import tempfile

import jax
import numpy as np
import torch

from experiments import RESULTS
from tests.models.zoo_references import library
from twinfuzz_jax import models

# Each one's library, and whether ONNX comes from the newer of PyTorch's two exporters.
ARCHITECTURES = {
  "resnet50": ("torchvision", True),
  "mobilenet_v3_small": ("torchvision", False),
  "shufflenet_v2_x0_5": ("torchvision", False),
  "squeezenet1_1": ("torchvision", True),
  "regnet_y_400mf": ("torchvision", False),
  "efficientnet_b0": ("timm", False),
  "densenet121": ("timm", False),
  "convnext_atto": ("timm", True),
  "vit_tiny_patch16_224": ("timm", False),
  "swin_tiny_patch4_window7_224": ("timm", True),
}
RNG = np.random.default_rng(0)
IMAGE, DIRECTION = RNG.random((1, 224, 224, 3), np.float32), RNG.normal(size=(1, 1000))
EXAMPLE = torch.tensor(IMAGE).permute(0, 3, 1, 2).contiguous()


def build(name: str, source: str) -> torch.nn.Module:
  torch.manual_seed(0)
  zoo = library(source)
  model = zoo.create_model(name) if source == "timm" else zoo.models.get_model(name)
  # Fresh statistics and zero scales would switch whole branches off.
  for layer in model.modules():
    if isinstance(layer, torch.nn.BatchNorm2d):
      layer.momentum = 1.0
      torch.nn.init.uniform_(layer.weight, 0.3, 0.6)
    if isinstance(getattr(layer, "gamma", None), torch.Tensor):
      torch.nn.init.uniform_(layer.gamma, 0.3, 0.6)
  with torch.no_grad():
    model.train()(torch.rand(4, *EXAMPLE.shape[1:]))
  return model.eval()


def in_torch(model: torch.nn.Module, dtype: torch.dtype) -> list[np.ndarray]:
  logits = model.to(dtype)(x := EXAMPLE.to(dtype, copy=True).requires_grad_())
  (gradient,) = torch.autograd.grad(logits, x, torch.tensor(DIRECTION, dtype=dtype))
  return [logits.detach().numpy(), gradient.permute(0, 2, 3, 1).numpy()]


@jax.jit
def in_jax(classifier: models.Classifier, image: jax.Array) -> list[jax.Array]:
  logits, backward = jax.vjp(classifier, image)
  return [logits, *backward(DIRECTION.astype(np.float32))]


def errors(name: str, source: str, dynamo: bool, folder: pathlib.Path) -> dict:
  model = build(name, source)
  exact, found = (
    in_torch(model, torch.float64),
    {"torch": in_torch(model, torch.float32)},
  )
  torch.export.save(torch.export.export(model, (EXAMPLE,)), folder / "model.pt2")
  torch.onnx.export(
    model, (EXAMPLE,), folder / "model.onnx", dynamo=dynamo, verbose=False
  )
  for kind in ("pt2", "onnx"):
    found[kind] = in_jax(models.load(folder / f"model.{kind}"), IMAGE)
  return {
    kind: {
      what: float(f"{np.linalg.norm(ours - right) / np.linalg.norm(right):.1e}")
      for what, ours, right in zip(("logits", "gradient"), pair, exact, strict=True)
    }
    for kind, pair in found.items()
  }


def main(*names: str) -> None:
  file = RESULTS / "architectures.json"
  found = json.loads(file.read_text()) if file.exists() else {}
  for name in names or ARCHITECTURES:
    with tempfile.TemporaryDirectory() as folder:
      found[name] = errors(name, *ARCHITECTURES[name], pathlib.Path(folder))
    print(name, found[name], flush=True)
    file.write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
  main(*sys.argv[1:])
