"""Rewrites the manual's generated tables from the kept results.

python -m experiments.papers.tables
"""

import functools
import pathlib
import re

from experiments.benchmarks import repair_table
from experiments.papers import claims, verdicts

DOCS = pathlib.Path(__file__).parents[2] / "docs"
PAGES = (DOCS / "claims.md", DOCS / "results.md")


@functools.cache
def tables() -> dict[str, list[str]]:
  by_name = {
    "twinfuzz": claims.twinfuzz_claims(),
    "twinfuzz_across_attacks": claims.twinfuzz_across_attacks(),
    "twinfuzz_ablations": claims.twinfuzz_ablations(),
    "twinfuzz_controls": claims.twinfuzz_controls(),
    "twinfuzz_our_defaults": claims.twinfuzz_with_our_defaults(),
    "twinfuzz_other_models": claims.twinfuzz_on_other_models(),
    "robot": claims.robot_claims(),
    "cagfuzz": claims.cagfuzz_claims(),
    "lbt": claims.lbt_claims(),
  }
  of_claims = {name: verdicts.table(each) for name, each in by_name.items()}
  return of_claims | {"repair": repair_table.table()}


def rewritten(page: str) -> str:
  """Each table follows a comment with its name."""

  def current(match: re.Match) -> str:
    return f"<!-- {match[1]} -->\n" + "".join(f"{x}\n" for x in tables()[match[1]])

  return re.sub(r"<!-- (\w+) -->\n(?:\|.*\n)*", current, page)


if __name__ == "__main__":
  for page in PAGES:
    page.write_text(rewritten(page.read_text(encoding="utf-8")), encoding="utf-8")
