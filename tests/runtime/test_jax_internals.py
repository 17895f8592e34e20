"""What keeps a new release of JAX from breaking the package."""

import ast
import pathlib
import re

ROOT = pathlib.Path(__file__).parents[2]
UNSTABLE = (
  r"\bjax(lib\b|[./](_src|core|extend|interpreters|lib)\b)|(?<!\.)\bflax(\.\w+)*\._"
)


def names_in(file):
  """Every import, dotted name and one-line string."""
  for node in ast.walk(ast.parse(file.read_text())):
    if isinstance(node, ast.ImportFrom):
      yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import | ast.Attribute):
      yield ast.unparse(node)
    elif isinstance(node, ast.Constant) and re.match(r"jax[./]\S+$", str(node.value)):
      yield node.value


def test_one_file_holds_the_unstable_imports():
  users = {
    file.name
    for file in (ROOT / "twinfuzz_jax").rglob("*.py")
    if any(re.search(UNSTABLE, name) for name in names_in(file))
  }
  assert users == {"_jax_internals.py"}


def test_every_requirement_of_jax_or_flax_has_an_upper_bound():
  setup = (ROOT / "setup.py").read_text()
  bounds = dict(re.findall(r'^(\w+) = "(>=.*)"', setup, re.M))
  found = re.findall(r'"(jaxlib|jax|flax)(?:\[\w+\])?([^"]*)"[],]', setup)
  assert {name for name, _ in found} == {"jax", "jaxlib", "flax"}
  assert all(",<" in bound.format(**bounds) for _, bound in found)
