"""Runs a command, and turns its outcome into an exit code."""

import logging
import os
import pathlib
import signal
import sys
from collections.abc import Sequence

import twinfuzz_jax
from twinfuzz_jax import _errors
from twinfuzz_jax._errors import GATE_FAILED, MISTAKE
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.cli import _flags, _streams
from twinfuzz_jax.pipeline import settings

_HELP = {"--help", "-h", "--helpfull", "--helpshort"}


def _reported(error: BaseException) -> int:
  """Tells the user of an error, and returns the exit code for it."""
  code, message = _errors.outcome_of(error)
  message = f"Error: {settings.as_flags(message)}" if code == MISTAKE else message
  print(_progress.as_text(message), file=sys.stderr, flush=True)
  return code


def _run(arguments: Sequence[str]) -> int:
  if not arguments or arguments[0] in {*_HELP, "help"}:
    print(_flags.usage())
    return 0 if arguments else MISTAKE
  command, *rest = arguments
  if command == "--version":
    print(twinfuzz_jax.__version__)
    return 0
  if command not in settings.COMMANDS:
    raise _errors.unknown("command", command, settings.COMMANDS)
  if _HELP & set(rest):
    print(_flags.help_of(command))
    return 0
  given, operands = _flags.parse(command, rest)
  _progress.log.setLevel(logging.WARNING if given.get("quiet") else logging.INFO)

  if command == "scan":
    _progress.log.info("Loading the model and the images")
  # JAX takes seconds to import, so only real work does.
  import jax

  from twinfuzz_jax import data, kernels
  from twinfuzz_jax.cli import _compiled, _watchdog
  from twinfuzz_jax.pipeline import commands, sweeps

  kernels.use_all_cores()
  _compiled.keep_in(data.cache_root() / "compiled")
  with _watchdog.watching(lambda error: os._exit(_reported(error))):
    if command == "sweep":
      outcome = sweeps.sweep(pathlib.Path(*operands), given, _flags.of_a_cell)
    elif command == "compare":
      outcome = sweeps.compare(operands, given)
    else:
      outcome = commands.execute(command, given)
  if jax.process_index() == 0:
    print(_progress.as_text(outcome.summary))
  return outcome.code


def _code_of(arguments: Sequence[str]) -> int:
  try:
    return _run(arguments)
  except KeyboardInterrupt as stop:
    notes = map(_progress.as_text, getattr(stop, "__notes__", ()))
    print("\nStopped.", *notes, file=sys.stderr)
    return 128 + getattr(stop, "number", signal.SIGINT)
  except (Exception, SystemExit) as error:  # A plug-in's exit is no failed gate.
    return _reported(error)


def main(arguments: Sequence[str] | None = None) -> int:
  """Runs `twinfuzz` with these arguments, by default the process's own.

  Returns:
    0; 1 for a failed gate; 2 for an undecided one, a user's mistake or a failing
    machine; 3 for a crash; 128 plus its number after a signal.
  """
  with _streams.console():
    code = _code_of(sys.argv[1:] if arguments is None else arguments)
  jax = sys.modules.get("jax")
  if code > GATE_FAILED and jax and jax.distributed.is_initialized():
    os._exit(code)  # A normal exit would wait for processes that are waiting for it.
  return code
