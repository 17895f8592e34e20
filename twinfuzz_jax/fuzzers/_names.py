"""Fuzzers by the names that flags use."""

from collections.abc import Callable, Mapping
from typing import Any

from twinfuzz_jax import _plugins, fuzzing
from twinfuzz_jax.fuzzers import _controls, _twinfuzz

_FACTORIES: dict[str, Callable[..., fuzzing.Fuzzer]] = {
  "twinfuzz": _twinfuzz.twinfuzz,
  "none": _controls.none,
  "noise": _controls.noise,
}


def named(name: str, keywords: Mapping[str, Any]) -> fuzzing.Fuzzer:
  factory = _plugins.find("fuzzer", name, _FACTORIES)
  return _plugins.build(fuzzing.Fuzzer, name, factory, keywords)
