"""Wrote model.tar.xz with release 0.2.0. Never run it again.

It holds a model folder of format 2, which adds `channel_order`, and its logits.
"""

import pathlib
import sys
import tarfile
import tempfile

import numpy as np

from twinfuzz_jax import models

if __name__ == "__main__":
  model = models.create("lenet1", (16, 16, 3), 2).replace(channel_order="bgr")
  images = np.random.default_rng(0).random((2, 16, 16, 3), np.float32)
  with (
    tempfile.TemporaryDirectory() as scratch,
    tarfile.open(pathlib.Path(sys.argv[0]).with_name("model.tar.xz"), "w:xz") as tar,
  ):
    models.save(model, f"{scratch}/model")
    np.savez(f"{scratch}/expected.npz", images=images, logits=model(images))
    for name in ("model", "expected.npz"):
      tar.add(f"{scratch}/{name}", name)
