"""A switch that reads data as the first release did.

A work directory holds fingerprints of its splits. One that the first release
started can continue only on the splits as they were read then. The switch
is on only inside `load_as_first_release`.
"""

import contextlib
import contextvars
from collections.abc import Iterator

_APPLIES = contextvars.ContextVar("first_release", default=False)


def applies() -> bool:
  """Whether the rules that came after the first release are turned off."""
  return _APPLIES.get()


@contextlib.contextmanager
def rules() -> Iterator[None]:
  token = _APPLIES.set(True)
  try:
    yield
  finally:
    _APPLIES.reset(token)
