"""Small forms of real architectures, through each exporter, against their source."""

import numpy as np
import pytest
from test_torch import assert_same_to_second_order, export, images, nchw, seeded
from zoo_references import library

from twinfuzz_jax import models

torch = pytest.importorskip("torch")
pytest.importorskip("onnx")

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
SHAPE = (32, 32, 3)
SWIN = {"img_size": 32, "window_size": 4, "embed_dim": 8, "num_heads": (2, 2)}
ARCHITECTURES = {
  "ecaresnet26t": {"layers": (1, 1, 1, 1), "channels": (8, 8, 8, 8)},
  "test_efficientnet_gn": {"pad_type": "same"},
  "convnextv2_atto": {"depths": (1, 0, 0, 0), "dims": (16, 8, 8, 8)},
  "vit_tiny_patch16_224": {"img_size": 32, "depth": 1, "embed_dim": 12},
  "swin_tiny_patch4_window7_224": SWIN | {"depths": (2, 1)},
}


@pytest.mark.parametrize(
  ("name", "exporter", "batch"),
  [
    ("ecaresnet26t", "pt2", 2),
    ("ecaresnet26t", "torchscript", 1),
    ("test_efficientnet_gn", "torchscript", None),
    ("convnextv2_atto", "dynamo", 1),
    ("vit_tiny_patch16_224", "torchscript", None),
    ("vit_tiny_patch16_224", "dynamo", 2),
    ("swin_tiny_patch4_window7_224", "pt2", 2),
    ("swin_tiny_patch4_window7_224", "dynamo", 1),
  ],
)
def test_timm(name, exporter, batch, tmp_path):
  create = library("timm").create_model
  model = seeded(lambda: create(name, num_classes=4, **ARCHITECTURES[name]))
  if exporter == "pt2":
    path = export(model, tmp_path, batch, SHAPE)
  else:
    path, example = tmp_path / "model.onnx", (nchw(images(batch or 2, SHAPE)),)
    free = {} if batch else {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
    torch.onnx.export(model, example, path, dynamo=exporter == "dynamo", **free)
  classifier = models.load(path)
  assert_same_to_second_order(classifier, model, count=3)
  ours = sum(np.size(weights) for weights in classifier.params.values())
  assert ours > 0.8 * sum(weights.numel() for weights in model.parameters())
