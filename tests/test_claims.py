"""The pages of claims and studies say what the kept results do."""

import pathlib

import pytest

from twinfuzz_jax.report._pooling import Estimate


@pytest.fixture
def tables(monkeypatch):
  monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[1])
  from experiments.papers import tables

  return tables


def test_the_pages_are_current(tables):
  pages = "".join(page.read_text(encoding="utf-8") for page in tables.PAGES)
  assert all(f"<!-- {name} -->" in pages for name in tables.tables())
  assert tables.rewritten(pages) == pages


@pytest.mark.parametrize(
  ("mean", "reach", "paper", "verdict"),
  [
    (5, 1, 5.5, "holds"),
    (5, 1, 7, "holds, smaller"),
    (0, 1, 7, "fails"),
    (-2, 1, None, "fails"),
    (0, 1, None, "undecided"),
    (3, 5, 7, "undecided"),
    (9, None, 7, "undecided"),
  ],
)
def test_a_verdict_follows_the_interval(tables, mean, reach, paper, verdict):
  assert tables.claims.verdict(Estimate(mean, reach, 3), paper) == verdict
