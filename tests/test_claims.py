"""The page of claims says what the kept results do."""

import pathlib

import pytest

from twinfuzz_jax.report._pooling import Estimate


@pytest.fixture
def claims(monkeypatch):
  monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[1])
  from experiments import claims

  return claims


def test_the_page_is_current(claims):
  page = claims.PAGE.read_text(encoding="utf-8")
  assert page.count("| Claim |") == 4
  assert claims.rewritten(page) == page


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
def test_a_verdict_follows_the_interval(claims, mean, reach, paper, verdict):
  assert claims.verdict(Estimate(mean, reach, 3), paper) == verdict
