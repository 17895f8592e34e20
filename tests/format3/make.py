"""Wrote models.tar.xz. Never run it again.

It holds a model folder of format 3, which adds ways to resize, and one of format 1
whose crop fraction has no effect. The argument is a checkout of release 0.2.0, which
writes the second.
"""

import pathlib
import subprocess
import sys
import tarfile
import tempfile

SAVE = """
import sys
from twinfuzz_jax import data, models
model = models.create("lenet1", (4, 4, 1), 2).replace(resize=data.Resize{})
models.save(model, sys.argv[1])
"""

if __name__ == "__main__":
  here = pathlib.Path(__file__).resolve().parent
  with (
    tempfile.TemporaryDirectory() as scratch,
    tarfile.open(here / "models.tar.xz", "w:xz") as tar,
  ):
    for name, checkout, resize in [
      ("version1", sys.argv[1], ("stretch", 0.95, "bicubic")),
      ("version3", here.parents[1], ("stretch", 0.8, "lanczos", "down")),
    ]:
      command = [sys.executable, "-c", SAVE.format(resize), f"{scratch}/{name}"]
      subprocess.run(command, cwd=checkout, check=True)
      tar.add(f"{scratch}/{name}", name)
