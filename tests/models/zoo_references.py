"""Imports timm and transformers, the references for architectures and hub models."""

import importlib.metadata
import importlib.util

import numpy as np
import pytest


def library(name):
  torch = pytest.importorskip("torch")
  if importlib.util.find_spec("torchvision"):
    # PyPI's torchvision cannot load its detection operators beside a CPU build of
    # torch, and then fails to import. Classifiers need them declared, no more.
    builds = [importlib.metadata.version(n) for n in ("torch", "torchvision")]
    if [build.endswith("+cpu") for build in builds] == [True, False]:
      for operator in ("nms", "qnms"):
        if not hasattr(torch.ops.torchvision, operator):
          schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
          torch.library.define(f"torchvision::{operator}", schema)
  return pytest.importorskip(name)


def torch_logits(module, images, mean=0.0, std=1.0):
  """A PyTorch model's logits for NHWC images in [0, 1]."""
  torch = pytest.importorskip("torch")
  inputs = ((images - np.array(mean)) / np.array(std)).transpose(0, 3, 1, 2)
  with torch.no_grad():
    outputs = module.eval()(torch.tensor(inputs, dtype=torch.float32))
  return getattr(outputs, "logits", outputs).numpy()


def images_for(classifier, count=2):
  shape = (count, *classifier.input_shape)
  return np.random.default_rng(0).random(shape, np.float32)


def assert_close(ours, reference, tolerance=1e-4):
  """Compares relative to the largest value."""
  assert np.shape(ours) == np.shape(reference)
  error = np.abs(ours - reference).max() / np.abs(reference).max()
  print(f"relative error {error:.1e}")
  assert error < tolerance
