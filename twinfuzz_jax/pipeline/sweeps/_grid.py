"""Reads a sweep's file into cells, each a name and its flags."""

import functools
import hashlib
import itertools
import math
import pathlib
import re
import shlex
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from twinfuzz_jax import _errors
from twinfuzz_jax.pipeline import settings

Flags = settings.Given
Parse = Callable[[Sequence[str]], Flags]  # Arguments to flags, of any command.

MAX_CELLS = 10_000
_SECTIONS = ("commands", "flags", "grid")
_MAX_NAME = 120
_OF_THE_SWEEP = ("workdir", "from", "reuse", "dry_run", "share")


class Cell(NamedTuple):
  name: str  # Of its work directory.
  commands: list[tuple[str, Flags]]  # Run in turn.


def _axes(grid: Mapping[str, Any]) -> Iterator[tuple[str, list[Any]]]:
  for name, values in grid.items():
    if isinstance(values, dict):  # TOML nests `fuzzer_args.beta`.
      yield from _axes({f"{name}.{key}": each for key, each in values.items()})
    elif isinstance(values, list) and values:
      yield name, values
    else:
      raise _errors.InputError(f"In [grid], {name} must be a list of values.")


def _points(name: str, values: list[Any]) -> list[Flags]:
  """An axis is one flag's values, or tables of flags unless that flag takes JSON."""
  flag = settings.FLAGS.get(name)
  takes_tables = flag is not None and isinstance(flag.default, dict)
  if not takes_tables and all(isinstance(v, dict) for v in values):
    return values
  return [{name: value} for value in values]


def _parsed(table: Flags, parse: Parse, folder: pathlib.Path) -> tuple[Flags, Flags]:
  """The flags of a table's flagfile, and those that it sets itself."""
  filed: Flags = {}
  own: Flags = {}
  for key, value in table.items():
    name, dot, inner = key.partition(".")
    if name in _OF_THE_SWEEP or name not in (*settings.FLAGS, "flagfile"):
      raise _errors.unknown(
        "flag of a cell", name, [n for n in settings.FLAGS if n not in _OF_THE_SWEEP]
      )
    if name == "harden_minutes":
      raise _errors.InputError(
        "A sweep needs harden_epochs: harden_minutes would train each seed differently."
      )
    text = settings.show({inner: value} if dot else value)
    if name == "flagfile":
      filed = parse([f"--flagfile={folder / text}"])
    else:
      own = _merged(own, parse([f"--{name}={text}"]))
  return filed, own


def _merged(old: Flags, new: Flags) -> Flags:
  """JSON keywords add to those that are there."""
  both = {k: old[k] | v for k, v in new.items() if k in old and isinstance(v, dict)}
  return old | new | both


def _name(points: Sequence[Flags]) -> str:
  def word(key: str, value: Any) -> str:
    if key == "flagfile":
      return pathlib.PurePath(value).stem
    return str(value) if key == "label" else f"{key}={settings.show(value)}"

  shown = ({"label": p["label"]} if "label" in p else p for p in points)
  full = ",".join(word(*item) for point in shown for item in point.items()) or "default"
  safe = re.sub(r"[^\w=,.+-]+", "_", full, flags=re.ASCII).lstrip(".-")[:_MAX_NAME]
  return (
    full if safe == full else f"{safe}-{hashlib.sha256(full.encode()).hexdigest()[:6]}"
  )


def _cells(plan: Flags, folder: pathlib.Path, parse: Parse, given: Flags) -> list[Cell]:
  for key in plan.keys() - set(_SECTIONS):
    raise _errors.unknown("entry", key, _SECTIONS)
  lines, shared, grid = (
    plan.get("commands", ["run"]),
    *(plan.get(k, {}) for k in _SECTIONS[1:]),
  )
  if not (isinstance(shared, dict) and isinstance(grid, dict)):
    raise _errors.InputError("[flags] and [grid] must be tables.")
  if not (
    isinstance(lines, list)
    and lines
    and all(isinstance(x, str) and x.strip() for x in lines)
  ):
    raise _errors.InputError('commands must be a list, such as ["train", "fuzz"].')
  commands = [(command, parse(rest)) for command, *rest in map(shlex.split, lines)]
  for command in {command for command, _ in commands} - set(settings.STAGED):
    raise _errors.unknown("command", command, settings.STAGED)

  axes = [_points(*axis) for axis in _axes(grid)]
  if (count := math.prod(map(len, axes))) > MAX_CELLS:
    raise _errors.InputError(
      f"Its {count:,} cells are over the limit of {MAX_CELLS:,}."
    )
  base = _parsed(shared, parse, folder)
  parsed = [[(p, _parsed(p, parse, folder)) for p in axis] for axis in axes]
  varied = {name for axis in parsed for p, _ in axis for name in p}
  for name in varied & given.keys():
    raise _errors.InputError(f"--{name} is given, but the grid varies it.")
  cells: dict[str, Cell] = {}
  for chosen in itertools.product(*parsed):
    name = _name([point for point, _ in chosen])
    filed, written = zip(base, *(both for _, both in chosen), strict=True)
    flags: Flags = functools.reduce(_merged, (*filed, *written))
    if name.lower() in cells:
      raise _errors.InputError(f"Two cells are named {name}. Give each its own label.")
    each = [(c, _merged(_merged(flags, own), given)) for c, own in commands]
    cells[name.lower()] = Cell(name, each)
  return list(cells.values())


def read(path: pathlib.Path, parse: Parse, given: Flags) -> list[Cell]:
  """The grid's cells, its first axis slowest. The `given` flags win over the file's."""
  with _errors.reading(path, "A sweep's file is TOML."):
    plan = tomllib.loads(path.read_text(encoding="utf-8-sig"))
  given = {name: value for name, value in given.items() if name not in _OF_THE_SWEEP}
  try:
    return _cells(plan, path.parent, parse, given)
  except (ValueError, TypeError) as error:
    raise _errors.InputError(f"{path}: {error}") from error
