"""Curves, and progress bars, shown when the package's logger is at INFO or below."""

import contextlib
import contextvars
import logging
import sys
from collections.abc import Callable, Iterator, Mapping

import tqdm

log = logging.getLogger("twinfuzz_jax")
recorder: contextvars.ContextVar[Callable[[int, Mapping[str, float]], None] | None]
recorder = contextvars.ContextVar("recorder", default=None)


def record(step: int, **values: float) -> None:
  """Adds a point to each named curve, if anyone follows them."""
  if write := recorder.get():
    write(step, values)


@contextlib.contextmanager
def noting_warnings(found: list[str]) -> Iterator[None]:
  """Adds the warnings that are logged meanwhile to `found`, for the report."""

  def note(entry: logging.LogRecord) -> bool:
    if entry.levelno >= logging.WARNING:
      found.append(entry.getMessage())
    return True

  log.addFilter(note)
  try:
    yield
  finally:
    log.removeFilter(note)


def bar(description: str, total: float | None, unit: str) -> tqdm.tqdm:
  """A bar on a terminal; in a log file, a line every half minute."""
  interval = 0.2 if sys.stderr.isatty() else 30.0
  return tqdm.tqdm(
    desc=description,
    total=total,
    unit=f" {unit}",
    leave=False,
    dynamic_ncols=True,
    mininterval=interval,
    maxinterval=10 * interval,
    delay=interval,
    disable=not log.isEnabledFor(logging.INFO),
  )
