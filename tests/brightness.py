"""Pictures whose brightness is their class, and a model that reads it perfectly."""

import importlib.util
import os
import pathlib
import sys

import numpy as np
from PIL import Image


def images(levels):
  pixels = np.tile(20 + 20 * np.asarray(levels)[:, None, None], (1, 8, 8))
  pixels[:, 0, 0] += np.arange(len(pixels)) % 16  # So that no two are the same.
  return pixels.astype(np.uint8)


def folders(names, each=6):
  """Writes photos/NAME, where the k-th name has the k-th level."""
  for level, name in enumerate(names):
    pathlib.Path("photos", name).mkdir(parents=True)
    for i, image in enumerate(images([level] * each)):
      Image.fromarray(image).save(f"photos/{name}/{i}.png")
  return "--dataset=photos"


def module(name, source):
  """Writes a module into the current folder, to be imported afresh."""
  pathlib.Path(f"{name}.py").write_text(source)
  # Python keeps the bytecode of a file that is rewritten within a second, at one size.
  compiled = importlib.util.cache_from_source(os.path.abspath(f"{name}.py"))
  pathlib.Path(compiled).unlink(missing_ok=True)
  sys.modules.pop(name, None)


def model(levels, name="levels"):
  """The flag for a model whose k-th output is for the k-th of `levels`."""
  module(
    name,
    "import jax.numpy as jnp\ndef f():\n"
    f"  return lambda x: -abs(x.mean((1, 2)) * 255 - 20 - 20 * jnp.array({[*levels]}))",
  )
  return f"--model={name}:f"


EVALUATE = ("evaluate", "--image_size=8x8x1", "--attacks=fgsm", "--eps=0.01")
