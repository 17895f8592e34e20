"""Flagfiles: an argument on each line, in UTF-8."""

import json
import os
from collections.abc import Iterable, Iterator

from twinfuzz_jax import _errors


def flagfile_text(arguments: Iterable[str]) -> str:
  """An argument that a plain line would change is written as a JSON string."""
  lines = (
    a if a.isprintable() and a == a.strip() else json.dumps(a) for a in arguments
  )
  return "".join(f"{line}\n" for line in lines)


def _read(path: str) -> list[str]:
  remedy = "Save it as UTF-8 text, with one --flag=value on each line."
  with _errors.reading(path, remedy), open(path, encoding="utf-8-sig") as file:
    lines = [line.strip() for line in file]
    lines = [line for line in lines if line and not line.startswith(("#", "//"))]
    return [json.loads(line) if line[0] == '"' else line for line in lines]


def expand_flagfiles(
  arguments: Iterable[str], inside: tuple[str, ...] = ()
) -> Iterator[str]:
  """Puts each --flagfile's arguments in its place. absl fails on a byte-order mark."""
  waiting = iter(arguments)
  for argument in waiting:
    name, equals, path = argument.partition("=")
    if name not in ("--flagfile", "-flagfile"):
      yield argument
      continue
    if not (
      path := os.path.expanduser((path if equals else next(waiting, "")).strip())
    ):
      raise _errors.InputError("--flagfile needs a path: --flagfile=FILE.")
    if (real := os.path.realpath(path)) not in inside:  # It may name itself.
      yield from expand_flagfiles(_read(path), (*inside, real))
