"""Keeps the results of a work directory or a sweep, without local paths.

python -m experiments.keep runs/NAME

A sweep's finished cells join those that are kept already, in a file that `twinfuzz
compare` reads.
"""

import fcntl
import itertools
import json
import os
import pathlib
import sys
from collections.abc import Iterable
from typing import Any

from experiments import RESULTS
from twinfuzz_jax import evaluation
from twinfuzz_jax.pipeline import engine, settings, sweeps
from twinfuzz_jax.report import Run, _runs

_ALWAYS = ("dataset", "model", "norm", "seed", "fuzzer", "select", "method")


def _portable(value: Any) -> Any:
  text = json.dumps(value).replace(os.getcwd() + os.sep, "")
  return json.loads(text, parse_float=lambda digits: float(f"{float(digits):.6g}"))


def _write(file: pathlib.Path, head: dict, runs: Iterable[str] | None = None) -> None:
  lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in head.items()]
  if runs is not None:
    lines.append(' "runs": [\n' + ",\n".join(runs) + "\n ]")
  file.parent.mkdir(exist_ok=True)
  file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def cells(sweep: str) -> list[Run]:
  """The finished ones under runs/."""
  folder = pathlib.Path("runs", sweep)
  return list(sweeps.read_runs(folder)) if folder.exists() else []


def values(scores: evaluation.Scores) -> dict[str, float]:
  frozen = scores.transfer or {}
  transfer = {f"{_runs.TRANSFER}, {k}": v.value for k, v in frozen.items()}
  clean, white_box = scores.clean.value, scores.white_box.value
  return {_runs.CLEAN: clean, **transfer, _runs.WHITE_BOX: white_box}


def row(
  config: dict, label: str, found: dict[str, float], terms: dict, **flags: list[str]
) -> Run:
  """One seed of a column that a script has measured. `flags` tell like ones apart."""
  own = {name: config[name] for name in ("dataset", "model", "eps", "norm", "seed")}
  parts = [pathlib.Path(own["dataset"]).name, own["model"], f"seed={own['seed']}"]
  source = ",".join([*parts, *itertools.chain(*flags.values()), label])
  found = {name: float(value) for name, value in found.items()}
  return Run(source, own | flags | {"label": label}, {"": found}, {"": terms})


def kept(study: str) -> list[Run]:
  file = RESULTS / "studies" / f"{study}.json"
  return list(sweeps.read_runs(file)) if file.exists() else []


def add(study: str, runs: Iterable[Run]) -> None:
  """A run replaces any of the same source. Flags at their defaults are left out."""
  new = {}
  for run in runs:
    config = {
      name: value
      for name, value in run.config.items()
      if name in _ALWAYS
      or name not in settings.FLAGS
      or value != settings.FLAGS[name].default
    }
    run = Run(*_portable(run._replace(config=config, timeline=())))
    new[run.source] = run
  head = {"format_version": 1, "versions": engine.versions()}
  with open(__file__, "rb") as lock:  # Another process may be adding another seed.
    fcntl.flock(lock, fcntl.LOCK_EX)
    every = {run.source: run for run in kept(study)} | new
    lines = (json.dumps(r._asdict(), separators=(",", ":")) for r in every.values())
    _write(RESULTS / "studies" / f"{study}.json", head, lines)


def main(folder: pathlib.Path) -> None:
  results = json.loads((folder / "results.json").read_text())
  if "cells" in results:
    add(folder.name, sweeps.read_runs(folder))
  else:
    del results["evaluations"], results["data"]["class_names"]
    _write(RESULTS / f"{folder.name}.json", _portable(results))


if __name__ == "__main__":
  main(pathlib.Path(sys.argv[1]))
