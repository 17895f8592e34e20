"""Wrote workdirs.tar.xz with release 0.1.0. Never run it again: a later format gets a
folder of its own.

The archive holds a finished `run`, and the same one as it was stopped in three stages.
"""

import pathlib
import shutil
import signal
import sys
import tarfile
import tempfile

from twinfuzz_jax import cli
from twinfuzz_jax.pipeline import _keeping

FLAGS = "--model=lenet1 --train_size=400 --test_size=40 --epochs=3 --learning_rate=0.01"
FLAGS += (
  " --adversarial_fraction=0.02 --num_cases=40 --batch_size=16 --retrain_epochs=1"
)
FLAGS += " --harden_epochs=2 --attacks=fgsm --attack_size=8"
# Each is stopped after its first step once this file exists.
STOPS = {"training": "flags.cfg", "fuzzing": "models/resistant"}
STOPS |= {"hardening": "models/control"}


def main(root: pathlib.Path) -> None:
  workdir, offer = root / "finished", _keeping._Slot.offer
  command = ["run", *FLAGS.split(), f"--workdir={workdir}"]
  for name, mark in STOPS.items():

    def stop(*arguments, mark=mark, **keywords):
      if (workdir / mark).exists():
        signal.raise_signal(signal.SIGTERM)
      offer(*arguments, **keywords)

    _keeping._Slot.offer = stop
    assert cli.main(command) == 143
    shutil.copytree(workdir, root / name)
  _keeping._Slot.offer = offer
  assert cli.main(command) == 0
  with tarfile.open(
    pathlib.Path(sys.argv[0]).with_name("workdirs.tar.xz"), "w:xz"
  ) as tar:
    for folder in sorted(root.iterdir()):
      tar.add(folder, folder.name)


if __name__ == "__main__":
  with tempfile.TemporaryDirectory() as scratch:
    main(pathlib.Path(scratch))
