"""The error for a user's mistake, and the checks that raise it."""

import contextlib
import difflib
import math
import numbers
import os
import re
import traceback
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from twinfuzz_jax import _machine

GATE_FAILED, MISTAKE, CRASH = 1, 2, 3  # Exit codes.


class InputError(ValueError):
  """A mistake that the user can mend. The message gives cause and remedy."""


def outcome_of(error: BaseException) -> tuple[int, str]:
  """The exit code for an error that ended a command, and what to tell the user."""
  worded = isinstance(error, InputError) and isinstance(error.__cause__, OSError)
  if not worded and (message := _machine.explain(error)):
    return MISTAKE, " ".join([message, *getattr(error, "__notes__", ())])
  if isinstance(error, InputError):
    return MISTAKE, str(error)
  return CRASH, "".join(traceback.format_exception(error)).rstrip()


def unknown(kind: str, name: object, choices: Iterable[str]) -> InputError:
  """The error for a name that is not among `choices`."""
  choices = list(choices)
  near = difflib.get_close_matches(str(name), choices, n=1)
  hint = f" Did you mean {near[0]}?" if near else ""
  return InputError(
    f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices) or 'nothing'}."
  )


@contextlib.contextmanager
def reading(
  path: str | os.PathLike[str], remedy: str = "Copy or download it again."
) -> Iterator[None]:
  """Turns a failure to decode `path` into a message that names the file."""
  try:
    yield
  except InputError:
    raise
  except FileNotFoundError as error:
    raise InputError(f"{path} does not exist. Check the path.") from error
  except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
    if not isinstance(error, PermissionError) and _machine.explain(error):
      raise
    raise InputError(
      f"Cannot read {path}: it is truncated, damaged or of another format "
      f"({error}). {remedy}"
    ) from error


def check_number(
  name: str, value: Any, low: float, high: float = math.inf, *, whole: bool = False
) -> None:
  """Raises `InputError` unless `value` is a finite number in [low, high]."""
  kind = numbers.Integral if whole else numbers.Real
  if not (isinstance(value, kind) and low <= value <= high and math.isfinite(value)):  # type: ignore[operator]
    span = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
    span = re.sub(r"\.0\b", "", span)
    raise InputError(
      f"{name} must be a {'whole ' if whole else ''}number {span}, not {value!r}."
    )


def check_shape(expected: tuple[int, ...], given: tuple[int, ...]) -> None:
  if tuple(given) != expected:
    raise InputError(
      f"The model takes images of shape {expected} (height, width, channels), but got "
      f"{tuple(given)}. Use data of the model's shape."
    )
