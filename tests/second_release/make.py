"""Wrote workdirs.tar.xz with commit 7cbebda. Never run it again.

The archive holds a folder of pictures with one split, a trained model, and the
directories of the commands below. `stopped` is `hardened`, interrupted half-way.
"""

import contextlib
import pathlib
import shutil
import signal
import tarfile
import tempfile

import numpy as np
from PIL import Image

from twinfuzz_jax import cli, data, models, training
from twinfuzz_jax.pipeline.engine import _checkpoints

OWN = "--model=plain --dataset=photos"
COMMANDS = (
  f"scan {OWN} --threats=contrast,pixelate,linf --level=4 --export_faults=2"
  " --workdir=scan",
  f"harden {OWN} --threats=contrast --harden_epochs=4 --workdir=mended",
  "evaluate --model=mended/models/hardened --dataset=photos --attacks=fgsm --eps=0.02"
  " --workdir=scored",
  f"fuzz {OWN} --epochs=1 --num_cases=8 --seed_attack=none --workdir=fuzzed",
  "run --model=lenet1 --train_size=400 --test_size=40 --epochs=3 --learning_rate=0.01"
  " --adversarial_fraction=0.02 --num_cases=16 --retrain_epochs=1 --harden_epochs=2"
  " --attacks=fgsm --attack_size=8 --workdir=run",
)
HARDEN = f"harden {OWN} --harden_epochs=12 --workdir=hardened".split()


def write_inputs() -> None:
  sample = data.load(train_size=3000)
  fresh = models.create("lenet1", (28, 28, 1), ("a", "b", "c"))
  train, test = (s[s.labels < 3] for s in (sample.train, sample.test))
  recipe = training.Recipe(epochs=3, learning_rate=0.01)
  models.save(training.train(fresh, train, recipe), "plain")
  for i, (image, label) in enumerate(zip(test.images[:300], test.labels, strict=False)):
    folder = pathlib.Path("photos", "abc"[label])
    folder.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.uint8(np.rint(255 * image[..., 0]))).save(folder / f"{i}.png")


def harden_with_a_stop() -> None:
  offer = _checkpoints._Slot.offer

  def stop(slot, state, **keywords):
    if state.training.done >= 12:
      signal.raise_signal(signal.SIGTERM)
    offer(slot, state, **keywords)

  _checkpoints._Slot.offer = stop
  assert cli.main(HARDEN) == 143
  shutil.copytree("hardened", "stopped")
  _checkpoints._Slot.offer = offer
  assert cli.main(HARDEN) == 0


if __name__ == "__main__":
  archive = pathlib.Path(__file__).resolve().with_name("workdirs.tar.xz")
  with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
    write_inputs()
    for command in COMMANDS:
      assert cli.main(command.split()) == 0
    harden_with_a_stop()
    with tarfile.open(archive, "w:xz") as tar:
      for path in sorted(pathlib.Path().iterdir()):
        tar.add(path)
