"""Builds the reference from the docstrings, and fails if a public name has none.

python docs/reference.py [FOLDER]

The pages go to build/reference unless a folder is given.
"""

import importlib
import inspect
import pathlib
import pkgutil
import sys

import pdoc
import pdoc.render

import twinfuzz_jax


def public_packages() -> list:
  found = pkgutil.iter_modules(twinfuzz_jax.__path__, "twinfuzz_jax.")
  packages = [importlib.import_module(each.name) for each in found if each.ispkg]
  return [package for package in packages if package.__all__]


def undocumented(package: object) -> list[str]:
  def lacks_docstring(value: object) -> bool:
    is_code = inspect.isclass(value) or inspect.isroutine(value)
    # Records get their signature as a docstring, if they are given none.
    return is_code and (
      not value.__doc__ or value.__doc__.startswith(value.__name__ + "(")
    )

  names = [name for name in package.__all__ if lacks_docstring(getattr(package, name))]
  return [f"{package.__name__}.{name}" for name in names]


def main(folder: str = "build/reference") -> None:
  packages = public_packages()
  if missing := [name for package in packages for name in undocumented(package)]:
    sys.exit(f"These public names have no docstring: {', '.join(missing)}")
  pdoc.render.configure(docformat="google", show_source=False)
  names = [package.__name__ for package in packages]
  pdoc.pdoc(*names, output_directory=pathlib.Path(folder))
  print(f"Reference: {folder}/index.html")


if __name__ == "__main__":
  main(*sys.argv[1:])
