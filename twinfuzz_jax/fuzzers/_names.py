"""Fuzzers by the names that flags use."""

from collections.abc import Mapping
from typing import Any

from twinfuzz_jax import _plugins, fuzzers, fuzzing


def named(name: str, keywords: Mapping[str, Any]) -> fuzzing.Fuzzer:
  built_in = {key: getattr(fuzzers, key) for key in fuzzers.__all__}
  return _plugins.Registry("fuzzer", fuzzing.Fuzzer, built_in).build(name, keywords)
