"""Runs a command, and turns its outcome into an exit code."""

import logging
import os
import pathlib
import signal
import sys
import traceback
from collections.abc import Sequence

import tqdm

import twinfuzz_jax
from twinfuzz_jax import _errors, _progress
from twinfuzz_jax._errors import CRASH, GATE_FAILED, MISTAKE
from twinfuzz_jax.cli import _flags
from twinfuzz_jax.pipeline import _settings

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
  given, operands = _flags.parse(command, rest)
  _progress.log.setLevel(logging.WARNING if given.get("quiet") else logging.INFO)

  # JAX takes seconds to import, so only real work does.
  import jax

  from twinfuzz_jax import kernels
  from twinfuzz_jax.data import _cache
  from twinfuzz_jax.pipeline import _command, _compare, _sweep

  kernels.use_all_cores()
  if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
    jax.config.update("jax_compilation_cache_dir", str(_cache.root() / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
  if command == "sweep":
    outcome = _sweep.execute(pathlib.Path(*operands), given, _flags.of_a_cell)
  elif command == "compare":
    outcome = _compare.execute(operands, given)
  else:
    outcome = _command.execute(command, given)
  if jax.process_index() == 0:
    print(outcome.summary)
  return outcome.code


def _code_of(arguments: Sequence[str]) -> int:
  try:
    return _run(arguments)
  except _errors.InputError as error:
    print(f"Error: {error}", file=sys.stderr)
    return MISTAKE
  except KeyboardInterrupt as stop:
    print("\nStopped.", *getattr(stop, "__notes__", ()), file=sys.stderr)
    return 128 + getattr(stop, "number", signal.SIGINT)
  except Exception:
    traceback.print_exc()
    return CRASH


def main(arguments: Sequence[str] | None = None) -> int:
  """Runs `twinfuzz` with these arguments, by default the process's own.

  Returns:
    0; 1 for a failed gate; 2 for a user's mistake; 3 for a crash; 128 plus its
    number after a signal.
  """
  log, console = _progress.log, _Console()
  before = log.level, log.propagate
  log.addHandler(console)
  log.propagate = False
  try:
    code = _code_of(sys.argv[1:] if arguments is None else arguments)
  finally:
    log.removeHandler(console)
    log.setLevel(before[0])
    log.propagate = before[1]
  jax = sys.modules.get("jax")
  if code > GATE_FAILED and jax and jax.distributed.is_initialized():
    sys.stderr.flush()
    os._exit(code)  # A normal exit would wait for processes that are waiting for it.
  return code
