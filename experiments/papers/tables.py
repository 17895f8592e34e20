"""Rewrites the tables of docs/claims.md from the kept results.

python -m experiments.papers.tables
"""

import functools
import pathlib
import re

from experiments.papers import claims, verdicts

PAGE = pathlib.Path(__file__).parents[2] / "docs/claims.md"


@functools.cache
def tables() -> dict[str, list[str]]:
  by_name = {
    "twinfuzz": claims.twinfuzz_claims(),
    "twinfuzz_controls": claims.twinfuzz_controls(),
    "twinfuzz_ablations": claims.twinfuzz_ablations(),
    "twinfuzz_other_models": claims.twinfuzz_on_other_models(),
    "robot": claims.robot_claims(),
    "cagfuzz": claims.cagfuzz_claims(),
    "lbt": claims.lbt_claims(),
  }
  return {name: verdicts.table(each) for name, each in by_name.items()}


def rewritten(page: str) -> str:
  """Each table follows a comment with its name."""

  def current(match: re.Match) -> str:
    return f"<!-- {match[1]} -->\n" + "".join(f"{x}\n" for x in tables()[match[1]])

  return re.sub(r"<!-- (\w+) -->\n(?:\|.*\n)*", current, page)


if __name__ == "__main__":
  PAGE.write_text(rewritten(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
