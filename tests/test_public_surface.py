"""The public names, signatures and flags, against public_surface.txt.

A line of that file is a promise: add lines, and only ever extend one with optional
arguments. `python tests/test_public_surface.py` rewrites it.
"""

import dataclasses
import importlib
import inspect
import pathlib
import pkgutil
import typing

import twinfuzz_jax
from twinfuzz_jax import models
from twinfuzz_jax.pipeline import settings

PINNED = pathlib.Path(__file__).with_name("public_surface.txt")


def signature(function):
  found = inspect.signature(function)
  parameters = [
    p.replace(annotation=p.empty, default=shown(p.default))
    for p in found.parameters.values()
  ]
  return found.replace(parameters=parameters, return_annotation=found.empty)


def shown(default):
  return "<function>" if inspect.isfunction(default) else default


def members(cls):
  fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
  names = {*vars(cls), *getattr(cls, "_fields", ()), *(field.name for field in fields)}
  for name in sorted(n for n in names if n[0] != "_" or n in ("__call__", "__iter__")):
    value = getattr(cls, name, None)
    is_field = name in {field.name for field in fields}
    yield name + (str(signature(value)) if callable(value) and not is_field else "")


def python_lines():
  found = pkgutil.iter_modules(twinfuzz_jax.__path__, "twinfuzz_jax.")
  for package in ["twinfuzz_jax", *(each.name for each in found if each.ispkg)]:
    module = importlib.import_module(package)
    for name in module.__all__:
      value, full = getattr(module, name), f"{package.rpartition('.')[2]}.{name}"
      if typing.is_typeddict(value):
        yield from (f"{full}[{key!r}]" for key in value.__annotations__)
        continue
      is_class = inspect.isclass(value)
      opaque = is_class and issubclass(value, Exception)
      typed = type(value).__module__ in ("typing", "collections.abc")
      plain = opaque or typed or not callable(value)
      yield full + ("" if plain else str(signature(value)))
      if is_class:
        yield from (f"{full}.{member}" for member in members(value))


def lines():
  flags = (
    f"--{name}={flag.default!r}: {' '.join(flag.commands)}"
    for name, flag in settings.FLAGS.items()
  )
  architectures = (f"--model {name}" for name in models.ARCHITECTURES)
  return [*python_lines(), *flags, *architectures]


def test_the_public_surface_is_as_promised():
  assert lines() == PINNED.read_text().splitlines()


if __name__ == "__main__":
  PINNED.write_text("\n".join(lines()) + "\n")
