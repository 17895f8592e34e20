"""Hashes of source code, which tell whether stored results are still current."""

import ast
import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.util
import pathlib
import sys
from collections.abc import Iterable, Iterator

_PACKAGE = pathlib.Path(__file__).parent
# Libraries wherever they lie, as after `pip install --target`.
_FRAMEWORKS = (
  _PACKAGE.name,
  "jax",
  "flax",
  "optax",
  "keras",
  "torch",
  "numpy",
  "scipy",
)


def digest(files: Iterable[pathlib.Path]) -> str:
  return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


@functools.cache
def of_this_package() -> str:
  """Tells apart two checkouts that have the same version number."""
  return digest(sorted(_PACKAGE.rglob("*.py")))


def is_library(name: str, file: str | None) -> bool:
  """Whether a top-level module came with Python or pip, and is not the user's."""
  folders = set(pathlib.PurePath(file or "").parts)
  installed = folders & {"site-packages", "dist-packages"}
  return bool(installed) or name in sys.stdlib_module_names or name in _FRAMEWORKS


def _specs(name: str) -> Iterator[importlib.machinery.ModuleSpec]:
  """Finds `a`, `a.b` and `a.b.c`, as far as they are modules. None is imported."""
  top, *rest = name.split(".")
  with contextlib.suppress(ImportError, ValueError):
    spec = importlib.util.find_spec(top)
    while spec:
      yield spec
      if not (rest and (folders := spec.submodule_search_locations)):
        return
      inner = f"{spec.name}.{rest.pop(0)}"
      spec = importlib.machinery.PathFinder.find_spec(inner, list(folders))


def _imported(file: pathlib.Path, package: str | None) -> Iterator[str]:
  """The names in a file's import statements, also those inside functions."""
  for node in ast.walk(ast.parse(file.read_bytes())):
    if isinstance(node, ast.Import):
      yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and (package or not node.level):
      with contextlib.suppress(ImportError):  # It climbs out of its package.
        relative = "." * node.level + (node.module or "")
        module = importlib.util.resolve_name(relative, package)
        yield from (f"{module}.{alias.name}" for alias in node.names)


def helpers(module: str) -> list[pathlib.Path]:
  """The user's own files that `module` imports, directly or through one another.

  Installed libraries are left out, unless `module` is a part of one: an upgrade of
  JAX does not make a plug-in another method.
  """
  own = module.partition(".")[0]
  files: dict[str, pathlib.Path] = {}
  waiting = [module] if own != _PACKAGE.name else []
  while waiting:
    for spec in _specs(waiting.pop()):
      top, origin = spec.name.partition(".")[0], spec.origin or ""
      if top != own and is_library(top, origin):
        break
      if origin.endswith(".py") and spec.name not in files:
        files[spec.name] = pathlib.Path(origin)
        with contextlib.suppress(
          SyntaxError
        ):  # Never imported, or it would have failed.
          waiting += _imported(files[spec.name], spec.parent)
  return [files[name] for name in sorted(files.keys() - {module})]
