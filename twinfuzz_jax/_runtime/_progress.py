"""Curves, and progress bars, shown when the package's logger is at INFO or below."""

import contextlib
import contextvars
import logging
import re
import sys
from collections.abc import Callable, Iterator, Mapping

import tqdm

_LOG_SECONDS = 30.0
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

log = logging.getLogger("twinfuzz_jax")
recorder: contextvars.ContextVar[Callable[[int, Mapping[str, float]], None] | None]
recorder = contextvars.ContextVar("recorder", default=None)


def as_text(message: str) -> str:
  """Spells out control codes, by which a name in the data could steer the terminal."""
  return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], message)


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


class _Lines(tqdm.tqdm):
  """Progress for a log file: whole lines, with no bar and no carriage returns."""

  def display(self, msg: str | None = None, pos: int | None = None) -> bool:
    if msg is None:  # An empty message is tqdm wiping its bar.
      print(f"  {self}", file=self.fp, flush=True)
    return False

  def clear(self, nolock: bool = False) -> None:
    pass

  def refresh(self, nolock: bool = False, lock_args: object = None) -> None:
    if not nolock:  # Without the lock, tqdm is only redrawing after a logged line.
      super().refresh()


def bar(description: str, total: float | None, unit: str) -> tqdm.tqdm:
  """A bar on a terminal; in a log file, a line every half minute."""
  is_terminal = sys.stderr.isatty()
  interval = 0.2 if is_terminal else _LOG_SECONDS
  return (tqdm.tqdm if is_terminal else _Lines)(
    desc=as_text(description),
    total=total,
    unit=f" {unit}",
    leave=False,
    dynamic_ncols=is_terminal,
    ncols=None if is_terminal else 0,  # Zero leaves out the bar itself.
    mininterval=interval,
    maxinterval=10 * interval,
    delay=interval,
    disable=not log.isEnabledFor(logging.INFO),
  )
