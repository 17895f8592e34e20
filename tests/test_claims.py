"""The generated tables say what the kept results do."""

import pathlib

import pytest

from twinfuzz_jax.report._estimate import Estimate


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
  ("interval", "baseline", "paper", "verdict"),
  [
    ((4, 6), 50, (55.5, 50), "holds"),
    ((4, 6), 59, (57, 50), "holds, smaller"),
    ((-1, 1), 50, (57, 50), "fails"),
    ((-3, -1), 50, None, "fails"),
    ((-1, 1), 50, None, "undecided"),
    ((-2, 8), 50, (57, 50), "undecided"),
    (None, 50, (57, 50), "undecided"),
    ((-1, 1), 96.7, (77.7, 11.7), "not comparable: baselines differ"),
    ((4, 6), 39, (55, 50), "not comparable: baselines differ"),
    ((-1, 1), 96, (95, 88), "not comparable: no room"),
  ],
)
def test_a_verdict_needs_a_like_baseline(tables, interval, baseline, paper, verdict):
  gain = Estimate(sum(interval or [9, 9]) / 2, interval, 3)
  paper = paper and tables.verdicts.Published(*paper)
  assert tables.verdicts.verdict(gain, baseline, paper) == verdict
