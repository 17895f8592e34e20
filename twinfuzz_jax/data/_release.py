"""A switch that reads data as the first release did.

A work directory holds fingerprints of its splits. One that the first release
started can continue only on the splits as they were read then.
"""

import contextlib
import contextvars
from collections.abc import Iterator

_FIRST = contextvars.ContextVar("first_release", default=False)


def is_first() -> bool:
  """Whether the rules that came after the first release are turned off."""
  return _FIRST.get()


@contextlib.contextmanager
def first() -> Iterator[None]:
  token = _FIRST.set(True)
  try:
    yield
  finally:
    _FIRST.reset(token)
