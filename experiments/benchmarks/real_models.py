"""Architectures at their real size, from transformers, with random weights."""

import sys

# transformers would import it, which fails beside a CPU-only build of torch.
sys.modules["torchvision"] = None

import torch  # noqa: E402
import transformers as t  # noqa: E402

SIZE, CLASSES = 224, 1000
CONFIGS = {
  "resnet18": lambda: t.ResNetConfig(
    layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
  ),
  "mobilenet_v2": t.MobileNetV2Config,
  "convnext_atto": lambda: t.ConvNextConfig(
    depths=[2, 2, 6, 2], hidden_sizes=[40, 80, 160, 320]
  ),
  "vit_tiny": lambda: t.ViTConfig(
    hidden_size=192, num_attention_heads=3, intermediate_size=768
  ),
  "resnet50": t.ResNetConfig,
  "efficientnet_b0": lambda: t.EfficientNetConfig(
    width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, image_size=SIZE
  ),
  "swin_tiny": t.SwinConfig,
}


class Logits(torch.nn.Module):
  def __init__(self, model: torch.nn.Module) -> None:
    super().__init__()
    self.model = model

  def forward(self, images: torch.Tensor) -> torch.Tensor:
    return self.model(images).logits


def build(name: str) -> torch.nn.Module:
  torch.manual_seed(0)
  config = CONFIGS[name]()
  config.num_labels = CLASSES
  model = Logits(t.AutoModelForImageClassification.from_config(config))
  # With fresh statistics the activations die out, and subnormal numbers slow PyTorch.
  for layer in model.modules():
    if isinstance(layer, torch.nn.BatchNorm2d):
      layer.momentum = 1.0
      torch.nn.init.ones_(layer.weight)
  with torch.no_grad():
    model.train()(torch.rand(2, 3, SIZE, SIZE))
  return model.eval()


def export(model: torch.nn.Module, path: str) -> None:
  example = (torch.zeros(1, 3, SIZE, SIZE),)
  torch.export.save(torch.export.export(model, example), path)
