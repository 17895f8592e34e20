"""Standard output and error, which must not end a run by failing."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

import tqdm

from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.pipeline import settings


class _Forgiving:
  """Drops the text that a closed pipe or a full log does not take."""

  def __init__(self, stream: TextIO) -> None:
    self._stream = stream

  def __getattr__(self, name: str) -> Any:
    return getattr(self._stream, name)

  def write(self, text: str) -> int:
    encoding = self._stream.encoding or "utf-8"
    with contextlib.suppress(OSError):
      self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    return len(text)

  def flush(self) -> None:
    with contextlib.suppress(OSError):
      self._stream.flush()

  def finish(self) -> None:
    """Python flushes again as it exits, and a failure there would change the code."""
    try:
      self._stream.flush()
    except OSError:
      with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), self._stream.fileno())


class _Console(logging.Handler):
  """Writes to standard error without tearing a progress bar; each warning once."""

  def __init__(self) -> None:
    super().__init__()
    self._warned: set[str] = set()

  def emit(self, record: logging.LogRecord) -> None:
    text = _progress.as_text(settings.as_flags(record.getMessage()))
    if record.levelno >= logging.WARNING:
      if text in self._warned:
        return
      self._warned.add(text)
      text = f"Warning: {text}"
    tqdm.tqdm.write(text, file=sys.stderr)


@contextlib.contextmanager
def console() -> Iterator[None]:
  """Shows the package's log, and makes both streams forgiving, for plug-ins too."""
  log, handler = _progress.log, _Console()
  with contextlib.ExitStack() as stack:
    nowhere = stack.enter_context(open(os.devnull, "w"))  # For a stream that is closed.
    for name in ("stdout", "stderr"):
      stream = _Forgiving(getattr(sys, name) or nowhere)
      stack.callback(setattr, sys, name, getattr(sys, name))
      stack.callback(stream.finish)
      setattr(sys, name, stream)
    stack.callback(log.setLevel, log.level)
    stack.callback(setattr, log, "propagate", log.propagate)
    stack.callback(log.removeHandler, handler)
    log.addHandler(handler)
    log.propagate = False
    yield
