"""Runs a grid's cells, each in a work directory of its own beside the others."""

import fcntl
import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from twinfuzz_jax import _errors, _files, _plugins, fuzzing, models, store
from twinfuzz_jax._runtime._progress import log
from twinfuzz_jax.pipeline import commands, engine, settings
from twinfuzz_jax.pipeline.inputs import Inputs, Methods
from twinfuzz_jax.pipeline.sweeps import _grid

FAILURE = "failures/{}.txt"
_FILES = ("dataset", "test_dataset", "model", "vulnerable", "cases", "seed_cases")
_CELLS_PER_CLEARING = 16  # Compiled programs would otherwise pile up without bound.


def _missing(flags: Mapping[str, Any]) -> set[str]:
  """The files that a command names, but which are not there."""

  def is_path(value: str) -> bool:
    remote = value.startswith("hf:") or _plugins.is_reference(value)
    return not remote and (os.sep in value or bool(pathlib.PurePath(value).suffix))

  named = (flags.get(name) for name in _FILES)
  return {v for v in named if v and is_path(v) and not os.path.exists(v)}


def _check_names(flags: Mapping[str, Any]) -> None:
  """Whatever can be checked with neither data nor models."""
  s = settings.Settings(flags)
  methods = Methods(s, Inputs(s), {})
  _ = methods.fuzzer, methods.seed_attack, methods.chosen_attacks, methods.criteria
  known = s.model in models.ARCHITECTURES or os.path.exists(s.model)
  if s.model.isidentifier() and not known:
    raise _errors.unknown("model", s.model, [*models.ARCHITECTURES, "module:factory"])


def _preview(cell: _grid.Cell, root: pathlib.Path, seen: set[str]) -> str:
  """What the cell's first command would make, given the stages `seen` before it."""
  command, flags = cell.commands[0]
  job = commands.plan(command, flags, root / cell.name).job
  identities: dict[str, str] = {}
  for name, stage in job.planned.items():
    inputs = [identities.get(read) for read in stage.after]
    identities[name] = engine.hashed([name, stage.key, inputs])["sha256"]
  new = [
    n for n, key in identities.items() if key not in seen and n not in job.finished
  ]
  seen.update(identities.values())
  kinds = dict.fromkeys(name.partition("/")[0] for name in new)
  return (
    f"makes {', '.join(kinds) or 'nothing'}; reuses {len(identities) - len(new)} stages"
  )


def _dry_run(cells: Sequence[_grid.Cell], root: pathlib.Path) -> commands.Outcome:
  lines, absent, seen, code = [], set[str](), set[str](), 0
  for cell in cells:
    lacking = set().union(*(_missing(flags) for _, flags in cell.commands))
    absent |= lacking
    try:
      for _, flags in cell.commands:
        _check_names(flags)
      plan = "waits for its inputs" if lacking else _preview(cell, root, seen)
    except _errors.InputError as error:
      plan, code = f"cannot run. {settings.as_flags(str(error))}", _errors.MISTAKE
    lines.append(f"{cell.name}: {plan}")
  names = ", ".join(command for command, _ in cells[0].commands) if cells else ""
  lines.append(f"{len(cells)} cells in {root}, each running: {names}")
  lines += [f"Missing: {path}" for path in sorted(absent)]
  return commands.Outcome("\n".join(lines), code)


def _run_cell(
  cell: _grid.Cell,
  root: pathlib.Path,
  reuse: str,
  candidates: dict[str, fuzzing.CandidateCache],
) -> tuple[int, str]:
  """The exit code, and the cause of any failure."""
  where = {"workdir": str(root / cell.name), "reuse": reuse}
  try:
    for command, flags in cell.commands:
      outcome = commands.execute(command, flags | where, candidates)
      if outcome.code:
        return outcome.code, f"{outcome.summary}\nIts gate did not pass."
  except Exception as error:
    code, cause = _errors.outcome_of(error)
    return code, settings.as_flags(cause)
  return 0, ""


def _note(root: pathlib.Path, file: pathlib.Path, cells: Sequence[_grid.Cell]) -> None:
  """Lists the cells, for `compare`. The shares of a job array take turns."""
  results = {
    "format_version": store.FORMAT_VERSION,
    "config": {"sweep": str(file)},
    "commands": [command for command, _ in cells[0].commands],
    "versions": engine.versions(),
    "cells": [cell.name for cell in cells],
  }
  root.mkdir(parents=True, exist_ok=True)
  with (root / ".lock").open("a") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)
    _files.write_json(root / store.RESULTS, results)


def sweep(
  file: pathlib.Path, given: Mapping[str, Any], parse: _grid.Parse
) -> commands.Outcome:
  """Runs the cells of this share. Its exit code is the worst of theirs."""
  every = _grid.read(file, parse, dict(given))
  root = pathlib.Path(
    given.get("workdir") or pathlib.Path("runs", file.stem).absolute()
  )
  commands.check_free(root, "cells")
  index, count = given.get("share", (0, 1))
  cells = every[index * len(every) // count : (index + 1) * len(every) // count]
  if given.get("dry_run"):
    return _dry_run(cells, root)

  _note(root, file, every)
  failures, worst = [], 0
  candidates: dict[str, fuzzing.CandidateCache] = {}
  for number, cell in enumerate(cells, start=1):
    log.info("Cell %d of %d: %s", number, len(cells), cell.name)
    code, cause = _run_cell(cell, root, given.get("reuse", str(root)), candidates)
    _files.remove(record := root / FAILURE.format(cell.name))
    if code:
      _files.write_text(record, cause + "\n")
      failures.append(f"  {cell.name}: {cause.splitlines()[-1]}")
      log.warning("This cell failed; see %s", record)
    worst = max(worst, code)
    if number % _CELLS_PER_CLEARING == 0:
      jax.clear_caches()
  lines = [f"{len(cells) - len(failures)} of {len(cells)} cells are done."]
  lines += [f"These failed, and {root / 'failures'} has the details:"] * bool(failures)
  return commands.Outcome(
    "\n".join([*lines, *failures, f"Next: twinfuzz compare {root}"]), worst
  )
