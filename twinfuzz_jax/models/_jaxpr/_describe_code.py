"""Describes a model that is written in Python, by reading it instead of tracing it.

The description holds the user's source and every value that it refers to, such as a
temperature that was read from a file. Of a library's code it holds only names, so an
upgrade of JAX or Flax leaves it as it was.
"""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from twinfuzz_jax._runtime import _jax_internals as internals

_LIBRARIES = {
  *sys.stdlib_module_names,
  *("chex", "flax", "jax", "jaxlib", "keras", "ml_dtypes", "numpy", "optax", "scipy"),
  *("torch", "twinfuzz_jax"),
}
# Flax's bookkeeping, and the switches that are set anew for each call.
_IGNORED = {"name", "parent", "scope", "rngs", "deterministic", "use_running_average"}
_MAX_DEPTH = 100


def is_users(thing: Any) -> bool:
  """Whether a function or class comes from outside the well-known libraries."""
  module = getattr(thing, "__module__", None) or "builtins"
  return module.partition(".")[0] not in _LIBRARIES


def array_hash(array: Any) -> str:
  if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
    array = jax.random.key_data(array)
  return hashlib.sha256(np.asarray(array).tobytes()).hexdigest()


def defaults(kind: type) -> dict[str, Any]:
  """The default of each argument of a class's constructors."""
  found: dict[str, Any] = {}
  for base in reversed(kind.__mro__):
    with contextlib.suppress(KeyError, TypeError, ValueError):
      arguments = inspect.signature(vars(base)["__init__"]).parameters
      found |= {name: argument.default for name, argument in arguments.items()}
  return found


def describe(value: Any) -> Any:
  """Plain data, fit for JSON, that changes when the value's behaviour may have."""
  # The objects are kept, since Python gives the id of a freed object to another.
  visited: dict[int, tuple[int, Any]] = {}

  def visit(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
      return value
    if isinstance(value, np.dtype):
      return value.name
    if isinstance(value, internals.Tracer | nnx.Variable) or depth > _MAX_DEPTH:
      return None  # A Variable holds weights, which are hashed apart from the code.
    if isinstance(value, np.ndarray | np.generic | jax.Array):
      return None if value.dtype == object else array_hash(value)
    if not isinstance(value, tuple):  # Python shares equal tuples as it sees fit.
      if id(value) in visited:
        return f"as {visited[id(value)][0]}"
      visited[id(value)] = len(visited), value
    return [visit(part, depth + 1) for part in _parts(value)]

  return visit(value, 0)


def _parts(value: Any) -> Sequence[Any]:
  """What a container, a function or another object is made of."""
  if isinstance(value, types.ModuleType):
    return []
  if isinstance(value, Mapping):
    return sorted(value.items(), key=lambda item: str(item[0]))
  if isinstance(value, range | bytes | bytearray):
    return [hashlib.sha256(repr(value).encode()).hexdigest()]
  if isinstance(value, Sequence):
    return list(value)
  if isinstance(value, functools.partial):
    return [value.func, value.args, value.keywords]
  if isinstance(value, types.MethodType):
    return [value.__func__, value.__self__]
  if isinstance(value, type):
    return [value.__name__, *_members(value)]
  # Look inside decorators, such as jax.jit.
  if callable(value) and (inner := getattr(value, "__wrapped__", None)):
    own = isinstance(value, types.FunctionType) and _is_users_code(value)
    return _function_parts(value) if own else _parts(inner)
  if isinstance(value, types.FunctionType) and _is_users_code(value):
    return _function_parts(value)
  if callable(value) and hasattr(value, "__name__") and not is_users(type(value)):
    return [value.__name__]
  return [type(value), _attributes(value)]


def _is_users_code(function: types.FunctionType) -> bool:
  """Goes by where the code is, since a decorator copies `__module__`."""
  return function.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES


def _members(kind: type) -> Iterator[Any]:
  """The methods and constants that the user gave a class."""
  for base in filter(is_users, kind.__mro__):
    for name, member in sorted(vars(base).items()):
      if isinstance(member, staticmethod | classmethod):
        member = member.__func__
      if name == "__call__" or not ("__" in name or name in _IGNORED):
        if isinstance(member, types.FunctionType):
          member = inspect.unwrap(member)
          if _is_users_code(member):
            yield member
        elif isinstance(member, float | int | tuple) and not name.startswith("_"):
          yield name, member


def _attributes(value: Any) -> dict[str, Any]:
  kind = type(value)
  found = dict(getattr(value, "__dict__", {}))
  if dataclasses.is_dataclass(value):
    found = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
  found = {k: v for k, v in found.items() if "__" not in k and k not in _IGNORED}
  if any(base.__module__.startswith("keras.") for base in kind.__mro__):
    return {}  # Mostly Keras's own bookkeeping.
  if is_users(kind) or isinstance(value, types.SimpleNamespace):
    return found
  if not kind.__module__.startswith("flax."):
    return {}
  # Settings at their default are left out, so that a release may add new ones.
  usual = defaults(kind) | {"layers": None}
  return {
    name: setting
    for name, setting in found.items()
    if name in usual
    and not name.endswith("_init")
    and describe(setting) != describe(usual[name])
  }


def _names(code: types.CodeType) -> set[str]:
  inner = (c for c in code.co_consts if isinstance(c, types.CodeType))
  return set(code.co_names).union(*map(_names, inner))


def _function_parts(function: types.FunctionType) -> list[Any]:
  """A function's source, and the values that it takes from outside itself."""
  names = _names(function.__code__)
  used = {name: function.__globals__[name] for name in names & {*function.__globals__}}
  cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
  for name, cell in cells:
    with contextlib.suppress(ValueError):  # The variable has no value yet.
      used[name] = cell.cell_contents
  for name, module in list(used.items()):  # As in `settings.TEMPERATURE`.
    is_module = isinstance(module, types.ModuleType)
    if is_module and module.__name__.partition(".")[0] not in _LIBRARIES:
      used[name] = {key: vars(module)[key] for key in names & {*vars(module)}}
  try:
    source = inspect.getsource(function.__code__)
  except (OSError, SyntaxError, TypeError):  # It was typed at a prompt.
    source = " ".join(sorted(names))
  return [source, used, function.__defaults__, function.__kwdefaults__]
