"""Runs a command, and turns its outcome into an exit code."""

import logging
import sys
import traceback
from collections.abc import Sequence

import tqdm

import twinfuzz_jax
from twinfuzz_jax import _errors, _progress
from twinfuzz_jax.cli import _flags
from twinfuzz_jax.pipeline import _settings

GATE_FAILED, MISTAKE, CRASH, INTERRUPTED = 1, 2, 3, 130
_HELP = {"--help", "-h", "--helpfull", "--helpshort"}


class _Console(logging.Handler):
  """Writes to standard error without tearing a progress bar."""

  def emit(self, record: logging.LogRecord) -> None:
    prefix = "Warning: " if record.levelno >= logging.WARNING else ""
    tqdm.tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def _run(arguments: Sequence[str]) -> int:
  if not arguments or arguments[0] in {*_HELP, "help"}:
    print(_flags.usage())
    return 0 if arguments else MISTAKE
  command, *rest = arguments
  if command == "--version":
    print(twinfuzz_jax.__version__)
    return 0
  if command not in _settings.COMMANDS:
    raise _errors.unknown("command", command, _settings.COMMANDS)
  if _HELP & set(rest):
    print(_flags.help_of(command))
    return 0
  given = _flags.parse(command, rest)
  _progress.log.setLevel(logging.WARNING if given.get("quiet") else logging.INFO)

  # JAX takes seconds to import, so only real work does.
  from twinfuzz_jax import kernels
  from twinfuzz_jax.pipeline import _command

  kernels.use_all_cores()
  outcome = _command.execute(command, given)
  print(outcome.summary)
  return 0 if outcome.passed else GATE_FAILED


def main(arguments: Sequence[str] | None = None) -> int:
  """Runs `twinfuzz` with these arguments, by default the process's own.

  Returns:
    0; 1 for a failed gate; 2 for a user's mistake; 3 for a crash.
  """
  log, console = _progress.log, _Console()
  before = log.level, log.propagate
  log.addHandler(console)
  log.propagate = False
  try:
    return _run(sys.argv[1:] if arguments is None else arguments)
  except _errors.InputError as error:
    print(f"Error: {error}", file=sys.stderr)
    return MISTAKE
  except KeyboardInterrupt:
    print(
      "\nInterrupted. The work directory keeps its finished stages.", file=sys.stderr
    )
    return INTERRUPTED
  except Exception:
    traceback.print_exc()
    return CRASH
  finally:
    log.removeHandler(console)
    log.setLevel(before[0])
    log.propagate = before[1]
