"""Wrote workdirs.tar.xz with release 0.1.0 and jax 0.10.2. Never run it again.

Its directories hold what later releases read or fingerprint in another way: a model
and an attack that import a helper, folders that `sorted()` orders differently, and an
archive with a validation split.
"""

import contextlib
import pathlib
import sys
import tarfile
import tempfile

import numpy as np
from PIL import Image

from twinfuzz_jax import cli

FILES = {
  "shades.py": "LEVELS = (40, 90, 140, 190)\n",
  "bright.py": """
import jax.numpy as jnp
from flax import nnx
import shades
from twinfuzz_jax import attacks

class Nearest(nnx.Module):
  def __init__(self):
    self.levels = nnx.Param(jnp.array(shades.LEVELS) / 255)

  def __call__(self, x):
    return -abs(x.mean((1, 2)) - self.levels[...])

def model():
  return Nearest()

def attack():
  return attacks.Attack("darken", lambda model, x, label, budget, key: x - budget.eps)
""",
}
SHARED = "--model=bright:model --image_size=8x8x1 --eps=0.01"
COMMANDS = (
  "evaluate --workdir=scored --dataset=photos --attacks=bright:attack",
  "train --workdir=trained --dataset=set.npz --epochs=1",
)


def main() -> None:
  for name, text in FILES.items():
    pathlib.Path(name).write_text(text)
  labels = np.arange(40) % 4
  images = np.tile(40 + 50 * labels[:, None, None], (1, 8, 8)).astype(np.uint8)
  images[:, 0, 0] = np.arange(40)
  names = sorted(["Leaf_Blight", "Leaf_Curl", "Leaf_Spot", "Leaf_healthy"])
  for i, label in enumerate(labels):
    pathlib.Path("photos", names[label]).mkdir(parents=True, exist_ok=True)
    Image.fromarray(images[i]).save(f"photos/{names[label]}/{i}.png")
  parts = {"X_train": images[:30], "X_val": images[30:]}
  np.savez("set.npz", y_train=labels[:30], y_val=labels[30:], **parts)
  for command in COMMANDS:
    assert cli.main([*command.split(), *SHARED.split()]) == 0


if __name__ == "__main__":
  archive = pathlib.Path(sys.argv[0]).resolve().with_name("workdirs.tar.xz")
  sys.dont_write_bytecode = True
  with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
    main()
    with tarfile.open(archive, "w:xz") as tar:
      for path in sorted(pathlib.Path().iterdir()):
        tar.add(path)
