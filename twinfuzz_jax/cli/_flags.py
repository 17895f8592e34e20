"""Parses a command's flags with absl, and writes its help."""

import textwrap
from collections.abc import Sequence
from typing import Any

from absl import flags

from twinfuzz_jax import _errors
from twinfuzz_jax.pipeline import _settings, _values
from twinfuzz_jax.pipeline._settings import COMMANDS, FLAGS


def parse(command: str, arguments: Sequence[str]) -> dict[str, Any]:
  """The flags given. A flagfile may serve several commands; a command line may not."""
  values = flags.FlagValues()
  for name, flag in FLAGS.items():
    define: Any = flags.DEFINE_string if flag.parse else flags.DEFINE_boolean
    define(name, None, flag.help, flag_values=values)
  try:
    _, *stray = values([command, *arguments])
  except (flags.Error, UnicodeError) as error:
    cause = str(error).rstrip(".")
    raise _errors.InputError(f"{cause}. See: twinfuzz {command} --help") from error
  if stray:
    raise _errors.InputError(
      f"Unexpected argument {stray[0]!r}. Flags take the form --name=value."
    )

  typed = {a.lstrip("-").partition("=")[0] for a in arguments if a.startswith("-")}
  given = {}
  for name, flag in FLAGS.items():
    if not values[name].present:
      continue
    if command not in flag.commands and typed & {name, f"no{name}"}:
      raise _errors.InputError(
        f"--{name} is not a flag of `{command}`. It belongs to: "
        f"{', '.join(flag.commands)}."
      )
    text: Any = values[name].value
    try:
      given[name] = flag.parse(text) if flag.parse else text
    except ValueError as error:
      raise _errors.InputError(f"Bad value in --{name}={text}. {error}") from error
  return given


def usage() -> str:
  return "\n".join(
    [
      "Finds where an image classifier fails, retrains it, and scores its robustness.",
      "\nUsage: twinfuzz COMMAND [--flag=value ...] [--flagfile=FILE]\n",
      *(f"  {name:<12}{purpose}" for name, purpose in COMMANDS.items()),
      "\n`twinfuzz COMMAND --help` lists a command's flags.",
    ]
  )


def _entry(name: str, flag: _settings.Flag) -> str:
  default = "" if flag.default in (None, False) else f"={_values.show(flag.default)}"
  if flag.default is True:
    name, default = f"no{name}", ""
  start = f"  --{name}{default}".ljust(29) + " "
  return textwrap.fill(flag.help, 100, initial_indent=start, subsequent_indent=" " * 30)


def help_of(command: str) -> str:
  lines = [f"Usage: twinfuzz {command} [--flag=value ...] [--flagfile=FILE]\n"]
  lines.append(COMMANDS[command])
  for title, everyday in (("Everyday flags", True), ("More flags", False)):
    lines.append(f"\n{title}:")
    lines += [
      _entry(name, flag)
      for name, flag in FLAGS.items()
      if command in flag.commands and flag.everyday == everyday
    ]
  return "\n".join(lines)
