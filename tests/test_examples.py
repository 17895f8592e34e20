"""The examples in public docstrings run, and print what they show."""

import doctest
import importlib
import inspect
import pkgutil

import jax
import numpy as np
import pytest

import twinfuzz_jax
from twinfuzz_jax import kernels

PACKAGES = {
  found.name: importlib.import_module(f"twinfuzz_jax.{found.name}")
  for found in pkgutil.iter_modules(twinfuzz_jax.__path__)
  if found.ispkg
}
PUBLIC = {
  f"{name}.{member}": getattr(package, member)
  for name, package in PACKAGES.items()
  for member in package.__all__
}
WITH_EXAMPLES = [
  name for name, value in PUBLIC.items() if ">>>" in (value.__doc__ or "")
]
COSTLY = ("repair.", "selection.")  # They train or compile.


@pytest.mark.parametrize(
  "name",
  [
    pytest.param(name, marks=[pytest.mark.slow] if name.startswith(COSTLY) else [])
    for name in WITH_EXAMPLES
  ],
)
def test_the_example_runs(name, twins, sample):
  value = PUBLIC[name]
  scope = vars(inspect.getmodule(getattr(value, "func", value))) | PACKAGES
  scope |= {"jax": jax, "jnp": jax.numpy, "np": np, "budget": kernels.Budget(0.1)}
  scope |= {"model": twins[0], "split": sample.test[:32]}
  example = doctest.DocTestParser().get_doctest(value.__doc__, scope, name, None, None)
  assert doctest.DocTestRunner().run(example).failed == 0


def test_every_method_has_an_example():
  methods = [name for name in PUBLIC if name.startswith(("fuzzers.", "attacks."))]
  lacking = set(methods) - {*WITH_EXAMPLES, "attacks.Attack", "attacks.Result"}
  assert not lacking
