"""Grey images, dark or light, and models that part them at a threshold.

An image is right if it lies on its own side, and robust if by more than eps.
"""

import pathlib

import brightness
import numpy as np
from PIL import Image

PLAIN = ("--mean=0", "--std=1")


def greys(count):
  """Evenly spread over [0.1, 0.45] and [0.55, 0.9], with their classes. All differ."""
  labels = np.arange(count) % 2
  spread = np.random.default_rng(count).permutation(count) / count
  levels = np.rint(255 * (0.1 + 0.35 * spread + 0.45 * labels))
  pixels = np.tile(levels[:, None, None], (1, 8, 8)).astype(np.uint8)
  for bit in range(12):
    pixels.reshape(count, -1)[:, bit] += (np.arange(count) >> bit & 1).astype(np.uint8)
  return pixels, labels


def pictures(count, folder="photos", labelled=True):
  pixels, labels = greys(count)
  for i, (image, label) in enumerate(zip(pixels, labels, strict=True)):
    path = pathlib.Path(folder, ("dark", "light")[label] * labelled, f"{i:04}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path)
  return f"--dataset={folder}", "--image_size=8x8x1"


def right(count, threshold, eps=0):
  pixels, labels = greys(count)
  return (pixels.mean((1, 2)) / 255 - threshold) * (2 * labels - 1) > eps


def model(threshold):
  name = f"at_{threshold}".replace(".", "_").replace("-", "_")
  brightness.module(
    name,
    "import jax.numpy as jnp\ndef f():\n"
    f"  return lambda x: (x.mean((1, 2)) - {threshold}) * jnp.array([-9.0, 9.0])",
  )
  return f"--model={name}:f"
