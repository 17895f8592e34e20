"""Turns the keywords in the library's messages into the command line's flags."""

import ast
import contextlib
import json
import re
import shlex

from twinfuzz_jax.pipeline.settings import _values
from twinfuzz_jax.pipeline.settings._settings import FLAGS

# Keywords whose flags have other names.
_FLAG_OF = {
  "input_shape": "image_size",
  "test": "test_dataset",
  "fraction": "adversarial_fraction",
  "starts": "seed_cases",
}
_PHRASES = {
  "the hardening recipe's `learning_rate=`": "--harden_learning_rate",
  "`input_shape=(HEIGHT, WIDTH, CHANNELS)`": "--image_size=HEIGHTxWIDTHxCHANNELS",
  "`models.with_new_classes`": "--fine_tune",
}
_KEYWORD = re.compile(
  r"(?P<owner>[Tt]he (?P<kind>fuzzer|hardener|method|attack)'s )?"
  r"`(?P<name>\w+)=(?P<value>[^`]*)`"
)


def _literal(text: str) -> object:
  with contextlib.suppress(ValueError, SyntaxError):
    return ast.literal_eval(text)
  return text


def _flag(match: re.Match[str]) -> str:
  name, value = match["name"], _literal(match["value"])
  if kind := match["kind"]:
    if not match["value"]:
      return f"{name} in --{kind}_args"
    return f"--{kind}_args={shlex.quote(json.dumps({name: value}, default=str))}"
  if (flag := _FLAG_OF.get(name, name)) not in FLAGS:
    return match[0]
  if not match["value"]:
    return f"--{flag}"
  return f"--{flag}={_values.show(list(value) if isinstance(value, tuple) else value)}"


def as_flags(message: str) -> str:
  """The library writes "pass `layout='nchw'`", and here that reads --layout=nchw."""
  for phrase, flag in _PHRASES.items():
    message = message.replace(phrase, flag)
  return _KEYWORD.sub(_flag, message)
