"""Checks the functions that users give to a fuzzer's parts."""

import inspect

from twinfuzz_jax import _errors


def no_state(*_: object) -> None:
  return None


def check_calls(part: object, **arguments: str) -> None:
  """Each named function of a part, if given, must take these arguments."""
  for field, names in arguments.items():
    if (function := getattr(part, field)) is not None:
      try:
        inspect.signature(function).bind(*names.split(", "))
      except TypeError as error:
        raise _errors.InputError(
          f"A {type(part).__name__}'s `{field}` must be a function of ({names})."
        ) from error
