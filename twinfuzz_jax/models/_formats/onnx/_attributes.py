"""Refuses a node with an attribute, or a choice, that would otherwise be ignored."""

import inspect
import typing
from collections.abc import Callable
from typing import Any, Literal

from twinfuzz_jax.models._formats.onnx import _file
from twinfuzz_jax.models._formats.onnx._builder import UnsupportedError
from twinfuzz_jax.models._formats.onnx._file import Call


def check_translated(call: Call, translation: Callable[..., Any]) -> None:
  """A translation has an argument for each attribute, and a `Literal` for a choice."""
  arguments = list(inspect.signature(translation).parameters.values())
  named = {argument.name: argument.annotation for argument in arguments[2:]}
  for name, value in call.attributes.items():
    if name not in named:
      raise UnsupportedError(f"its attribute {name} is not supported")
    is_choice = typing.get_origin(named[name]) is Literal
    if is_choice and value not in typing.get_args(named[name]):
      raise UnsupportedError(f"{name}={value!r} is not supported")


def check_standard(call: Call, opset: int) -> None:
  """ONNX's reference implementation knows the attributes that the standard lists."""
  defs = _file.package().defs
  version = opset if defs.has(call.op, opset) else defs.onnx_opset_version()
  if unknown := call.attributes.keys() - defs.get_schema(call.op, version).attributes:
    raise UnsupportedError(f"its attribute {min(unknown)} is not supported")
