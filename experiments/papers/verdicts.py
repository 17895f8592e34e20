"""How the kept results judge a claim."""

from collections.abc import Iterable
from typing import NamedTuple

from experiments.papers import measures
from experiments.papers.measures import Side
from twinfuzz_jax.report._estimate import Estimate

MOST_APART = 0.1  # Of the scale: ten points.


class Published(NamedTuple):
  """A paper's scores for the two sides of a claim."""

  more: float
  less: float  # The baseline.

  @property
  def gain(self) -> float:
    return self.more - self.less


class Claim(NamedTuple):
  """That `more` exceeds `less`, which is the baseline."""

  text: str
  study: str
  more: Side
  less: Side
  paper: tuple[Published | None, ...] = (None, None)  # By data set.
  scale: int = 100
  digits: int = 1
  ceiling: float = 100  # The highest score there can be.
  white_box: bool = True
  datasets: tuple[str, ...] = measures.SMALL
  setting: str = ""  # What tells apart claims with the same text, such as the attack.


def by_sign(gain: Estimate) -> str:
  if gain.interval is None:
    return "undecided"
  low, high = gain.interval
  return "holds" if low > 0 else "fails" if high < 0 else "undecided"


def verdict(
  gain: Estimate, baseline: float, paper: Published | None, ceiling: float = 100
) -> str:
  if paper is None:
    return by_sign(gain)
  if abs(baseline - paper.less) > MOST_APART * ceiling:
    return "not comparable: baselines differ"
  if baseline + paper.gain > ceiling:
    return "not comparable: no room"
  if gain.interval is None or gain.interval[1] >= paper.gain:
    return by_sign(gain)
  return "holds, smaller" if by_sign(gain) == "holds" else "fails"


def _cells(claim: Claim, dataset: str, paper: Published | None) -> list[str]:
  def estimate(side: Side, white_box: bool = False) -> Estimate | None:
    return measures.estimate(
      claim.study, dataset, lambda scores: claim.scale * side(scores, white_box)
    )

  def text(found: Estimate) -> str:
    seeds = {1: " (one seed)", 2: " (two seeds)"}.get(found.seeds, "")
    return found.text(1, claim.digits, "+") + seeds

  difference, digits = measures.minus(claim.more, claim.less), claim.digits
  baseline, gain = estimate(claim.less), estimate(difference)
  theirs = ["", ""]
  if paper:
    theirs = [f"{paper.less:.{digits}f}", f"{paper.gain:+.{digits}f}"]
  if gain is None:
    return [theirs[0], "", theirs[1], "", "not run", ""]
  afresh = estimate(difference, white_box=True) if claim.white_box else None
  return [
    *(theirs[0], f"{baseline.mean:,.{digits}f}", theirs[1], text(gain)),
    verdict(gain, baseline.mean, paper, claim.ceiling),
    text(afresh) if afresh else "",
  ]


def table(claims: Iterable[Claim]) -> list[str]:
  lines = [
    "| Claim | Data | Their baseline | Our baseline | Their gain | Our gain | Verdict "
    "| White-box gain |",
    "|---|---|--:|--:|--:|--:|---|--:|",
  ]
  by_text: dict[str, list[Claim]] = {}
  for claim in claims:
    by_text.setdefault(claim.text, []).append(claim)
  for head, alike in by_text.items():
    for dataset, name in measures.DATASETS.items():
      for claim in (claim for claim in alike if dataset in claim.datasets):
        cells = _cells(claim, dataset, claim.paper[claim.datasets.index(dataset)])
        data = ", ".join(filter(None, (name, claim.setting)))
        lines.append(f"| {' | '.join([head, data, *cells])} |")
        head = ""
  return lines
