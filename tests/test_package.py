"""The package as users get it: its wheel, its layers and its Python example."""

import ast
import json
import os
import pathlib
import re
import shutil
import subprocess
import sys

import pytest

from twinfuzz_jax.pipeline import settings

ROOT = pathlib.Path(__file__).parents[1]
LAYERS = [
  *("cli", "pipeline", "report", "store", "repair", "fuzzers", "fuzzing", "selection"),
  *(
    "training",
    "evaluation",
    "attacks",
    "threats",
    "data models",
    "kernels",
    "_runtime",
  ),
]


def test_each_layer_imports_only_from_those_below_it():
  depth = {name: i for i, layer in enumerate(LAYERS) for name in layer.split()}
  pattern = r"from twinfuzz_jax(?:\.(\w+)| import (\([^)]*\)|.*))"
  for file in (ROOT / "twinfuzz_jax").glob("*/**/*.py"):
    own = file.relative_to(ROOT).parts[1]
    found = re.findall(pattern, file.read_text())
    for name in set(re.findall(r"\w+", str(found))) & depth.keys() - {own}:
      assert depth[name] > depth[own], f"{file} imports {name}"


def imports(file):
  """The parts of each dotted name that a file imports from this project."""
  for node in ast.walk(ast.parse(file.read_text())):
    if isinstance(node, ast.ImportFrom) and node.module.startswith("twinfuzz_jax."):
      yield from ([*node.module.split(".")[1:], alias.name] for alias in node.names)


def test_no_package_reaches_into_the_private_modules_of_another():
  for file in (ROOT / "twinfuzz_jax").glob("*/**/*.py"):
    for package, *inside in imports(file):
      if package != file.relative_to(ROOT).parts[1] and package[0] != "_":
        assert not any(part[0] == "_" for part in inside), f"{file}: {package}.{inside}"


def test_only_the_command_line_speaks_of_flags():
  flag = re.compile(rf"(?<![\w-])--({'|'.join(settings.FLAGS)})\b")
  for layer in " ".join(LAYERS[LAYERS.index("repair") :]).split():
    for file in (ROOT / "twinfuzz_jax" / layer).rglob("*.py"):
      assert not flag.findall(file.read_text()), file


@pytest.mark.slow
@pytest.mark.documented
def test_the_python_example_runs():
  page = (ROOT / "docs/python.md").read_text()
  scope = {}
  exec(re.search("```python\n(.*?)```", page, re.S)[1], scope)
  assert scope["scores"].clean.value > 0.7
  assert scope["scores"].white_box.value > 0.5
  assert len(scope["found"].cases) == 200


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [True, False])
def test_an_installed_wheel_runs_from_elsewhere(tmp_path, compiler):
  if compiler and not shutil.which("g++"):
    pytest.skip("needs g++")
  source, site = tmp_path / "source", tmp_path / "site"
  skipped = shutil.ignore_patterns("*.so", "__pycache__")
  for name in ("twinfuzz_jax", "third_party"):
    shutil.copytree(ROOT / name, source / name, ignore=skipped)
  for name in ("setup.py", "pyproject.toml", "README.md"):
    shutil.copy(ROOT / name, source)
  absent = {} if compiler else {"CC": "/no/compiler", "CXX": "/no/compiler"}
  install = [sys.executable, "-m", "pip", "install", "--no-deps", f"--target={site}"]
  subprocess.run([*install, source], env=os.environ | absent, check=True)

  flags = "--model=lenet1 --train_size=300 --test_size=50 --epochs=1 --attacks=pgd"
  flags += " --noharden"
  # -S keeps the checkout's own editable install out of reach.
  paths = [str(site), *(p for p in sys.path if p.endswith("site-packages"))]
  done = subprocess.run(
    [sys.executable, "-S", "-m", "twinfuzz_jax", "run", *flags.split()],
    cwd=tmp_path,
    env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
    capture_output=True,
    text=True,
  )
  assert done.returncode == 0, done.stderr
  assert done.stderr.count("slower") == (not compiler)
  (results,) = tmp_path.glob("runs/*/results.json")
  assert (json.loads(results.read_text())["versions"]["kernel"] != "plain") == compiler
