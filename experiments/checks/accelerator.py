"""Settles within ten minutes whether a GPU gives right, repeatable and fast results.

pip install -e ".[cuda,test,benchmark]"
python -m experiments.checks.accelerator

Each check has its own processes and time limit, and one that fails does not stop the
others. All go to `results/accelerator_PLATFORM.json`, and the exit code is 1 if any
failed. `--platform=cpu` rehearses it without a GPU.
"""

import argparse
import contextlib
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from experiments import RESULTS
from experiments.checks import kills

TESTS = [
  *("tests/kernels", "tests/fuzzing/test_transfers.py"),
  *("tests/fuzzers/test_hunt.py", "tests/runtime/test_policy.py"),
]
RUN = [
  *("--train_size=4000", "--test_size=500", "--epochs=6", "--retrain_epochs=1"),
  *("--harden_epochs=2", "--num_cases=2000", "--attacks=pgd", "--attack_size=500"),
]
# Rounding may turn a near tie, and an attack's path then differs.
TOLERANCES = {"clean": 0.003, "white_box": 0.015}
SECONDS = {"resuming": 170, "agreement": 60, "speed": 150, "tests": 210}


class Checks:
  def __init__(self, platform: str, root: pathlib.Path) -> None:
    self.platform, self.root, self.deadline = platform, root, 0.0
    # Named outright, a GPU that cannot start is an error rather than a CPU run.
    self.devices = platform if platform == "cpu" else f"{platform},cpu"

  @contextlib.contextmanager
  def started(self, *module: str, **environment: str) -> Iterator[subprocess.Popen]:
    environment = os.environ | {"JAX_PLATFORMS": self.devices} | environment
    command = [sys.executable, "-m", *module]
    with open(self.root / "output", "w") as log:
      process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
    try:
      yield process
    finally:
      process.terminate()
      process.wait()

  def run(self, *module: str, **environment: str) -> None:
    with self.started(*module, **environment) as process:
      if code := process.wait(self.deadline - time.time()):
        raise subprocess.CalledProcessError(code, module[0])

  def output(self) -> list[str]:
    return (self.root / "output").read_text().splitlines()[-20:]

  def resuming(self) -> dict:
    """A run that is stopped in the middle of training ends with the same bits."""
    unbroken, stopped = self.root / "unbroken", self.root / "stopped"
    command, exact = ("twinfuzz_jax", "run", *RUN), {"TWINFUZZ_DETERMINISTIC": "1"}
    self.run(*command, f"--workdir={unbroken}", **exact)
    with self.started(*command, f"--workdir={stopped}", **exact) as process:
      while not any(stopped.glob("stages/unfinished/*/*/*/[0-9]*")):
        if process.poll() is not None or time.time() > self.deadline:
          return {"passed": False, "error": "No checkpoint was seen to stop after."}
        time.sleep(0.01)
    before = list(kills.finished(stopped))
    self.run(*command, f"--workdir={stopped}", **exact)
    same = kills.contents(stopped) == kills.contents(unbroken)
    return {"passed": same, "finished_when_stopped": before}

  def agreement(self) -> dict:
    """One model gets the same scores here and on the CPU."""
    found, model = {}, f"--model={self.root}/unbroken/models/hardened"
    for side, devices in (("accelerator", self.devices), ("cpu", "cpu")):
      flags = (
        model,
        "--attacks=pgd",
        "--attack_size=500",
        f"--workdir={self.root / side}",
      )
      self.run("twinfuzz_jax", "evaluate", *flags, JAX_PLATFORMS=devices)
      results = json.loads((self.root / side / "results.json").read_text())
      scores = results["models"]["model"]
      found[side] = {
        "clean": scores["clean"],
        "white_box": scores["white_box"]["worst_case"],
      }
      found[side]["backend"] = results["versions"]["backend"]
    ours, cpu = found.values()
    close = all(abs(ours[name] - cpu[name]) <= gap for name, gap in TOLERANCES.items())
    return {"passed": close} | found

  def speed(self) -> dict:
    """LeNet-5's mutations and trained images a second, beside PyTorch's."""
    file = self.root / "speed.json"
    flags = ("--jobs=fuzzing,training", "--pairs=3", f"--out={file}")
    self.run("experiments.benchmarks.speed", *flags)
    return {"passed": True} | json.loads(file.read_text())

  def tests(self) -> dict:
    self.run("pytest", "-q", *TESTS, TWINFUZZ_TEST_PLATFORM=self.platform)
    return {"passed": True, "summary": self.output()[-1]}


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--platform", default="cuda", choices=("cuda", "cpu"))
  platform, found = parser.parse_args().platform, {}
  file = RESULTS / f"accelerator_{platform}.json"
  with tempfile.TemporaryDirectory() as scratch:
    checks, checks.deadline = Checks(platform, pathlib.Path(scratch)), time.time()
    for name, seconds in SECONDS.items():
      began = time.time()
      checks.deadline += seconds  # It inherits the time that the others left.
      try:
        result = getattr(checks, name)()
      except subprocess.SubprocessError as error:
        result = {"passed": False, "error": str(error), "output": checks.output()}
      found[name] = result | {"seconds": round(time.time() - began)}
      print(name, found[name], flush=True)
      file.write_text(json.dumps(found, indent=1) + "\n")
  sys.exit(not all(result["passed"] for result in found.values()))


if __name__ == "__main__":
  main()
