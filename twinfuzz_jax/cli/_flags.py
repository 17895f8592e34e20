"""Parses a command's flags with absl, and writes its help."""

import textwrap
from collections.abc import Sequence
from typing import Any

from absl import flags

from twinfuzz_jax import _errors
from twinfuzz_jax.pipeline import settings
from twinfuzz_jax.pipeline.settings import COMMANDS, FLAGS, OPERANDS, Given


def parse(command: str, arguments: Sequence[str]) -> tuple[Given, list[str]]:
  """The flags and the operands. A flagfile may serve several commands."""
  given, stray = _read(command, arguments)
  most = {"sweep": 1, "compare": len(stray)}.get(command, 0)
  if stray[most:]:
    raise _errors.InputError(
      f"Unexpected argument {stray[most]!r}. Flags take the form --name=value."
    )
  if command in OPERANDS and not stray:
    raise _errors.InputError(f"Usage: twinfuzz {command} {OPERANDS[command]}")
  typed = {a.lstrip("-").partition("=")[0] for a in arguments if a.startswith("-")}
  for name in given:
    commands = FLAGS[name].commands
    of_cells = command == "sweep" and commands != ("compare",) and name != "from"
    if command not in commands and not of_cells and typed & {name, f"no{name}"}:
      raise _errors.InputError(
        f"--{name} is not a flag of `{command}`. It belongs to: {', '.join(commands)}."
      )
  return given, stray


def of_a_cell(arguments: Sequence[str]) -> Given:
  given, stray = _read("run", arguments)
  if stray:
    raise _errors.InputError(f"Unexpected argument {stray[0]!r}.")
  return given


def _read(command: str, arguments: Sequence[str]) -> tuple[Given, list[str]]:
  values = flags.FlagValues()
  for name, flag in FLAGS.items():
    define: Any = flags.DEFINE_string if flag.parse else flags.DEFINE_boolean
    define(name, None, flag.help, flag_values=values)
  try:
    _, *stray = values([command, *settings.expand_flagfiles(arguments)])
  except (flags.Error, UnicodeError) as error:
    cause = str(error).rstrip(".")
    raise _errors.InputError(f"{cause}. See: twinfuzz {command} --help") from error
  given = {}
  for name, flag in FLAGS.items():
    if not values[name].present:
      continue
    text: Any = values[name].value
    try:
      given[name] = flag.parse(text) if flag.parse else text
    except ValueError as error:
      raise _errors.InputError(f"Bad value in --{name}={text}. {error}") from error
  return given, stray


def usage() -> str:
  return "\n".join(
    [
      "Finds where an image classifier fails, retrains it, and scores its robustness.",
      "\nUsage: twinfuzz COMMAND [--flag=value ...] [--flagfile=FILE]\n",
      *(f"  {name:<12}{purpose}" for name, purpose in COMMANDS.items()),
      "\n`twinfuzz COMMAND --help` lists a command's flags.",
    ]
  )


def _entry(name: str, flag: settings.Flag[Any]) -> str:
  default = "" if flag.default in (None, False) else f"={settings.show(flag.default)}"
  if flag.default is True:
    name, default = f"no{name}", ""
  start = f"  --{name}{default}".ljust(29) + " "
  return textwrap.fill(flag.help, 100, initial_indent=start, subsequent_indent=" " * 30)


def help_of(command: str) -> str:
  start = f"{command} {OPERANDS.get(command, '')}".strip()
  lines = [f"Usage: twinfuzz {start} [--flag=value ...] [--flagfile=FILE]\n"]
  lines.append(COMMANDS[command])
  if command == "sweep":
    lines.append("A flag of any other command applies to every cell, over the file's.")
  for title, everyday in (("Everyday flags", True), ("More flags", False)):
    lines.append(f"\n{title}:")
    lines += [
      _entry(name, flag)
      for name, flag in FLAGS.items()
      if command in flag.commands and flag.everyday == everyday
    ]
  return "\n".join(lines)
