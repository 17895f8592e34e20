"""Parsers of flag values. Each raises ValueError that says what it expects."""

import collections
import csv
import json
import math
import os
from collections.abc import Callable
from typing import Any

from twinfuzz_jax import _errors, _plugins


def number(low: float = -math.inf, high: float = math.inf) -> Callable[[str], float]:
  def parse(text: str) -> float:
    top, slash, bottom = text.partition("/")
    try:
      value = float(top) / float(bottom) if slash else float(top)
    except (ValueError, ZeroDivisionError):
      raise ValueError("Give a number, such as 0.1 or 8/255.") from None
    _errors.check_number("It", value, low, high)
    return value

  return parse


def one_or_more(text: str) -> float | list[float]:
  """A number from zero up, or a list of distinct ones."""
  values = list(dict.fromkeys(map(number(0), text.split(","))))
  return values if len(values) > 1 else values[0]


def whole(low: int, high: float = 2**31 - 1) -> Callable[[str], int]:
  def parse(text: str) -> int:
    value = number()(text)
    _errors.check_number(
      "It", int(value) if value.is_integer() else value, low, high, whole=True
    )
    return int(value)

  return parse


def count_or_share(text: str) -> int | float:
  return whole(1)(text) if text.isdigit() else number(0, 1)(text)


def share(text: str) -> tuple[int, int]:
  index, slash, count = text.partition("/")
  if not slash or whole(0)(index) >= whole(1)(count):
    raise ValueError("Give INDEX/COUNT, counting from 0: 0/4 to 3/4.")
  return whole(0)(index), whole(1)(count)


def numbers(text: str) -> list[float]:
  return [number()(part) for part in text.strip("[]() ").split(",")]


def names(text: str) -> list[str]:
  parts = [part.strip() for part in text.split(",")]
  if not all(parts) or len(set(parts)) < len(parts):
    raise ValueError("Give distinct names, separated by commas.")
  return parts


def _names_in_file(file: str) -> list[str]:
  with (
    _errors.reading(file, "Save it as UTF-8."),
    open(file, encoding="utf-8-sig") as f,
  ):
    lines = list(filter(None, map(str.strip, f)))
  # ImageNet has two classes called "crane".
  counts = collections.Counter(lines)
  return [n if counts[n] == 1 else f"{n} ({i})" for i, n in enumerate(lines)]


def class_names(text: str) -> list[str]:
  """From a file with a name on each line, a JSON list, or a row of CSV."""
  if os.path.isfile(file := os.path.expanduser(text)):
    parts = _names_in_file(file)
  elif text.startswith('["'):
    parts = list(map(str, json.loads(text)))
  else:
    rows = csv.reader(text.splitlines(), skipinitialspace=True)
    parts = [part.strip() for row in rows for part in row]
  if len(parts) < 2 or not all(parts) or len(set(parts)) < len(parts):
    raise ValueError(
      "Give two or more distinct names, separated by commas, with double quotes around "
      "any that holds a comma; or an existing file with a name on each line."
    )
  return parts


def names_or_none(text: str) -> list[str]:
  return [] if text == "none" else names(text)


def name_and_number(text: str) -> tuple[str, float | None]:
  """Splits `kmnc:100`; the number may be left out."""
  name, colon, rest = text.partition(":")
  value = number(0)(rest) if colon else None
  return name, int(value) if value is not None and value.is_integer() else value


def criteria(text: str) -> list[str]:
  return [part for part in names_or_none(text) if name_and_number(part)]


def name_and_limit(text: str) -> tuple[str, float | None]:
  """Splits `rotation=15`; the limit may be left out."""
  name, equals, limit = text.partition("=")
  return name, number(0)(limit) if equals else None


def threats(text: str) -> list[str]:
  parts = names(text)
  if len({name_and_limit(part)[0] for part in parts}) < len(parts):
    raise ValueError("Name each threat once.")
  return parts


def floors(text: str) -> float | dict[str, float]:
  """One fraction, or a fraction for each name."""
  if text.startswith("{"):  # As `show` writes it.
    text = ",".join(f"{name}={floor}" for name, floor in keywords(text).items())
  if "=" not in text:
    return number(0, 1)(text)
  pairs = (part.partition("=") for part in threats(text))
  return {name: number(0, 1)(floor) for name, _, floor in pairs}


def size(text: str) -> list[int]:
  parts = [whole(1, 4096)(part) for part in text.lower().replace(",", "x").split("x")]
  if len(parts) > 3:
    raise ValueError("Give a side, HEIGHTxWIDTH, or HEIGHTxWIDTHxCHANNELS.")
  return parts * 2 if len(parts) == 1 else parts


def choice(*choices: str) -> Callable[[str], str]:
  def parse(text: str) -> str:
    if text not in choices:
      raise _errors.unknown("value", text, choices)
    return text

  return parse


def keywords(text: str) -> dict[str, Any]:
  advice = """Give a JSON object, quoted for the shell: '{"steps": 5}'."""
  try:
    value = json.loads(text)
    json.dumps(value, allow_nan=False)
  except ValueError as error:
    raise ValueError(f"It is not JSON ({error}). {advice}") from None
  if not isinstance(value, dict):
    raise ValueError(advice)
  return value


def path(text: str) -> str:
  """An absolute path, so that a later command may run from another folder."""
  if not text:
    raise ValueError("Give a path.")
  return os.path.abspath(os.path.expanduser(text))


def name_or_path(*reserved: str) -> Callable[[str], str]:
  def parse(text: str) -> str:
    return path(text) if text not in reserved and os.path.exists(path(text)) else text

  return parse


def path_or_none(text: str) -> str:
  return text if text == "none" else path(text)


def name_or_csv(text: str) -> str:
  return path(text) if text.lower().endswith(".csv") else text


def reference(text: str) -> str:
  if not _plugins.is_reference(text):
    raise ValueError("Give module:function.")
  return text


def show(value: Any) -> str:
  """The text that parses back to `value`."""
  if isinstance(value, dict | bool):
    return json.dumps(value)
  if isinstance(value, list):
    parts = list(map(str, value))
    if all(p.isprintable() and p == p.strip() and not {*p} & {*',"'} for p in parts):
      return ",".join(parts) or "none"
    return json.dumps(parts)
  return str(value)
