"""Resolves a built-in name or a user's `module:function`."""

import dataclasses
import importlib
import importlib.machinery
import inspect
import os
import pathlib
import re
import shlex
import sys
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar, cast

from twinfuzz_jax import _errors, _sources

T = TypeVar("T")


def is_reference(name: str) -> bool:
  return re.fullmatch(r"[^\W\d][\w.]*:\w+", name) is not None


def optional(module: str, purpose: str, *requirements: str) -> Any:
  """Imports one of the extras, or says how to install it."""
  try:
    return importlib.import_module(module)
  except ModuleNotFoundError as error:
    raise _errors.InputError(
      f"{purpose} needs {error.name}, which is not installed. Run: "
      f"pip install {shlex.join(requirements)}"
    ) from error


def _import(name: str) -> Any:
  """Imports a module. One in the current folder goes before an installed one."""
  top, here = name.partition(".")[0], os.getcwd()
  local = importlib.machinery.PathFinder.find_spec(top, [here])
  if local and local.origin and top in sys.modules:
    loaded = getattr(sys.modules[top], "__file__", None)
    if loaded != local.origin and _sources.is_library(top, loaded):
      raise _errors.InputError(
        f"{local.origin} has the name of a library that is in use. Rename it."
      )
  # Afterwards the folder comes last, so that its files hide no library from us.
  if here not in sys.path:
    sys.path.append(here)
  sys.path.insert(0, here)
  try:
    return importlib.import_module(name)
  finally:
    sys.path.remove(here)


def resolve(reference: str) -> Callable[..., Any]:
  """Imports `module:function`, looking in the current folder first."""
  module_name, _, function = reference.partition(":")
  try:
    module = _import(module_name)
  except ModuleNotFoundError as error:
    raise _errors.InputError(
      f"Cannot import {reference}: {error}. Install that module, or run from the "
      "folder that holds it."
    ) from error
  if not callable(getattr(module, function, None)):
    names = [n for n, v in vars(module).items() if callable(v) and n[0] != "_"]
    raise _errors.unknown(f"function in {module_name}", function, names)
  return getattr(module, function)


def _with_source(name: str, helpers: Callable[[str], list[pathlib.Path]]) -> str:
  if not is_reference(name):
    return name
  resolve(name)
  module = name.partition(":")[0]
  files = [pathlib.Path(inspect.getfile(sys.modules[module])), *helpers(module)]
  return f"{name} (source {_sources.digest(files)})"


def fingerprint(name: str) -> str:
  """A built-in name itself; a reference, with a hash of the user's code behind it."""
  return _with_source(name, _sources.helpers)


def first_release_fingerprint(name: str) -> str:
  """As release 0.1 recorded it: a hash of the named module alone."""
  return _with_source(name, lambda _: [])


@dataclasses.dataclass(frozen=True)
class Registry(Generic[T]):
  """One kind of method, by name: the built-in ones, and any `module:function`.

  Attributes:
    kind: What messages call it, such as "attack".
    product: The class of what each function returns.
    built_in: The functions by name.
  """

  kind: str
  product: type
  built_in: Mapping[str, Callable[..., T]]

  def find(self, name: str) -> Callable[..., T]:
    if is_reference(name):
      return resolve(name)
    if name not in self.built_in:
      raise _errors.unknown(self.kind, name, [*self.built_in, "module:factory"])
    return self.built_in[name]

  def build(self, name: str, keywords: Mapping[str, Any], *arguments: Any) -> T:
    """Calls a function with keywords that a user typed, and checks what it returns."""
    factory = self.find(name)
    check_keywords(name, factory, keywords, len(arguments))
    made = factory(*arguments, **keywords)
    if not isinstance(made, self.product):
      raise _errors.InputError(
        f"{name} returned a {type(made).__name__}; it must return a "
        f"{self.product.__name__}."
      )
    return cast(T, made)


def check_keywords(
  name: str, function: Callable[..., Any], keywords: Mapping[str, Any], leading: int = 0
) -> None:
  """Checks keywords that a user typed, for a call with `leading` other arguments."""
  signature = inspect.signature(function)
  parameters = dict(list(signature.parameters.items())[leading:])
  if all(p.kind != p.VAR_KEYWORD for p in parameters.values()):
    for key in keywords.keys() - parameters.keys():
      raise _errors.unknown(f"setting of {name}", key, parameters)
  for key in keywords.keys() & parameters.keys():
    _check_like(parameters[key].default, keywords[key], f"{key} of {name}")
  try:
    signature.bind(*[None] * leading, **keywords)
  except TypeError as error:
    raise _errors.InputError(f"Cannot call {name}: {error}.") from error


def _check_like(default: Any, value: Any, what: str) -> None:
  """Catches `"false"` for `false` and `"0.1"` for `0.1`, which JSON allows."""
  kinds: dict[type, tuple[tuple[type, ...], str]] = {
    bool: ((bool,), "true or false"),
    int: ((int, float), "a number"),
    float: ((int, float), "a number"),
  }
  if type(default) in kinds and type(value) not in kinds[type(default)][0]:
    raise _errors.InputError(
      f"The setting {what} must be {kinds[type(default)][1]}, not {value!r}."
    )
