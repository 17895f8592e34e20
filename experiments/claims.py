"""Rewrites the tables of docs/claims.md from the kept results.

python -m experiments.claims
"""

import functools
import json
import pathlib
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from experiments import keep
from twinfuzz_jax.report._pooling import Estimate
from twinfuzz_jax.report._runs import Run

PAGE = pathlib.Path(__file__).parents[1] / "docs/claims.md"
DATASETS, SEEDS = {"mnist": "MNIST", "fashion_mnist": "Fashion"}, (0, 1, 2)
ATTACKS = ("deepfool", "bim", "mim")
CROSSED = (("bim", "deepfool"), ("deepfool", "bim"), ("deepfool", "mim"))
WHITE_BOX = "White-box"


class Scores:
  """One study's values for one data set and seed."""

  def __init__(self, runs: list[Run], dataset: str, seed: int) -> None:
    wanted = {"dataset": f"data/{dataset}", "seed": seed}.items()
    self.runs = [run for run in runs if wanted <= run.config.items()]
    self.dataset, self.seed = dataset, seed

  def __call__(self, measure: str, of: str = "retrained", **flags: object) -> float:
    """The mean over the runs with these flags. A LookupError if there is none."""
    found = [
      r.values[of][measure] for r in self.runs if flags.items() <= r.config.items()
    ]
    if not found:
      raise LookupError(flags)
    return float(np.mean(found))


Side = Callable[[Scores, bool], float]  # Under the paper's score, or else white-box.


class Claim(NamedTuple):
  """That `more` exceeds `less`."""

  text: str
  study: str
  more: Side
  less: Side
  paper: tuple[float | None, float | None] = (None, None)  # By data set.
  scale: int = 100
  white_box: bool = True


def attacked(pairs: tuple = tuple(zip(ATTACKS, ATTACKS, strict=True)), **flags) -> Side:
  """The mean over pairs of a seed attack and a frozen attack."""

  def side(scores: Scores, white_box: bool) -> float:
    return np.mean(
      [
        scores(WHITE_BOX if white_box else f"Transfer, {b}", seed_attack=[a], **flags)
        for a, b in pairs
      ]
    )

  return side


def robust(**flags: object) -> Side:
  """RobOT's score: on frozen FGSM and PGD examples together."""

  def side(scores: Scores, white_box: bool) -> float:
    measures = [WHITE_BOX] if white_box else ["Transfer, fgsm", "Transfer, pgd"]
    return np.mean([scores(measure, **flags) for measure in measures])

  return side


def value(*measures: str, of: str = "", **flags: object) -> Side:
  def side(scores: Scores, white_box: bool) -> float:
    return np.mean(
      [scores(m, of, **flags) for m in ([WHITE_BOX] if white_box else measures)]
    )

  return side


def mean(*sides: Side) -> Side:
  return lambda *arguments: np.mean([side(*arguments) for side in sides])


def twinfuzz_claims() -> Iterator[Claim]:
  ours, study = attacked(fuzzer="twinfuzz"), "same_attack"
  twin = attacked(of="resistant")
  yield Claim("It beats the resistant twin", study, ours, twin, (23.7, 22.3))
  for name, paper in {
    "robot": (8.7, 11.7),
    "adapt": (29.3, 24.8),
    "dlfuzz": (51.0, 52.1),
    "deepxplore": (44.1, 33.2),
  }.items():
    yield Claim(f"It beats `{name}`", study, ours, attacked(fuzzer=name), paper)
  across = (attacked(CROSSED, fuzzer=name) for name in ("twinfuzz", "robot"))
  yield Claim("It beats `robot` across attacks", study, *across, (14.3, 23.7))
  adapt = attacked(fuzzer="adapt")
  yield Claim("`adapt` harms the twin", study, twin, adapt, (5.7, 2.5))
  for text, control in {
    "retraining on no cases": attacked(of="control"),
    "the unmutated candidates": attacked(fuzzer="none"),
    "`noise`": attacked(fuzzer="noise"),
  }.items():
    yield Claim(f"Control: it beats {text}", study, ours, control)
  for text, label, paper in (
    ("Agreement mining", "NoAM", (12.0, 12.9)),
    ("SSIM selection", "NoSS", (13.1, 13.2)),
    ("LIB", "NoLIB", (12.7, 16.9)),
  ):
    sides = (attacked(label=name) for name in ("twinfuzz", label))
    yield Claim(f"{text} helps", "ablations", *sides, paper)


def robot_claims() -> Iterator[Claim]:
  fols = ("FOL in hundredths, fgsm", "FOL in hundredths, pgd")
  sides = (value(*fols, label=share) for share in ("0%", "10%"))
  yield Claim("RQ1: retraining lowers FOL", "fol", *sides, white_box=False)
  sides = (value(each, label="0%") for each in fols)
  yield Claim("RQ1: PGD has a lower FOL than FGSM", "fol", *sides, white_box=False)
  fuzzed = ("deepxplore", "dlfuzz", "adapt")

  def chosen(sources: tuple[str, ...], *selectors: str) -> Side:
    return mean(*(robust(fuzzer=f, select=s) for f in sources for s in selectors))

  for text, sources in (("attacks'", ("none",)), ("fuzzers'", fuzzed)):
    by_fol = chosen(sources, "be_st", "km_st")
    claim = f"RQ2: on {text} cases, FOL selects better than"
    yield Claim(f"{claim} DeepGini", "selectors", by_fol, chosen(sources, "deepgini"))
    yield Claim(f"{claim} chance", "selectors", by_fol, chosen(sources, "random"))
  sides = (chosen(each, "be_st", "km_st", "deepgini") for each in (("none",), fuzzed))
  yield Claim("RQ2: attacks' cases repair more than fuzzers'", "selectors", *sides)
  faults = [f"On faults from {name}" for name in fuzzed]
  by_fol = mean(*(value(*faults, label=name) for name in ("be_st", "km_st")))
  text = "Table IV: FOL beats DeepGini on fuzzers' faults"
  yield Claim(
    text, "fuzzed_tests", by_fol, value(*faults, label="deepgini"), (9.5, 14.1)
  )
  ours, adapt = (robust(fuzzer=name) for name in ("robot", "adapt"))
  yield Claim("RQ3: FOL-Fuzz beats ADAPT", "equal_time", ours, adapt, (13.4, 38.2))
  control = robust(of="control")
  yield Claim("Control: it beats retraining on no cases", "equal_time", ours, control)


def cagfuzz_claims() -> Iterator[Claim]:
  lenets = ("lenet1", "lenet4", "lenet5")
  ours = value("Clean", label="cagfuzz")
  foreign = mean(
    *(
      value("Clean", model=a, label=f"fgsm on {b}")
      for a in lenets
      for b in lenets
      if a != b
    )
  )
  for text, other, paper in (
    ("no cases", value("Clean", label="control"), 12.2),
    ("FGSM's from another model", foreign, 5.7),
    ("plain copies", value("Clean", label="copies"), None),
  ):
    text = f"RQ1: on few images, its cases beat {text}"
    yield Claim(text, "few_images", ours, other, (paper, None))
  ours = value("Origins broken", label="cagfuzz")
  for name, paper in {"fgsm": 732, "deephunter": 224, "deepxplore": 860}.items():
    text, other = f"RQ2: more errors than `{name}`", value("Origins broken", label=name)
    yield Claim(text, "errors", ours, other, (paper, None), scale=1, white_box=False)
  for text, measure, other in (
    ("accuracy on test images and cases", "Test images and cases, epoch 4", "control"),
    ("it more than their origins do", "Test images and cases, epoch 4", "origins"),
    ("it after one epoch", "Test images and cases, epoch 1", "control"),
    ("clean accuracy", "Clean", "control"),
  ):
    sides = (value(measure, model="lenet5", label=name) for name in ("cagfuzz", other))
    yield Claim(f"RQ3: its cases raise {text}", "fresh_weights", *sides)


def lbt_claims() -> Iterator[Claim]:
  kept = json.loads((keep.RESULTS / "prioritisers.json").read_text())

  def apfd(method: str) -> Side:
    return lambda s, _: np.mean(
      [kept[s.dataset][s.seed][kind]["apfd"][method] for kind in ("fgsm", "jsma")]
    )

  for name in ("random", "coverage", "lsa", "dsa", "deepgini"):
    sides = (apfd("lbt, published"), apfd(name))
    yield Claim(f"Its APFD beats `{name}`", "prioritisers", *sides, white_box=False)
  for rate in ("0.003", "0.1"):
    sides = (value("RAUC", label=f"rate{each}") for each in ("0.03", rate))
    text = f"A rate of 0.03 ranks better than {rate}, by RAUC"
    yield Claim(text, "rate", *sides, white_box=False)


def verdict(found: Estimate, paper: float | None) -> str:
  if found.reach is None:
    return "undecided"
  low, high = found.mean - found.reach, found.mean + found.reach
  smaller = paper is not None and high < paper
  if low > 0:
    return "holds, smaller" if smaller else "holds"
  return "fails" if smaller or high < 0 else "undecided"


_kept = functools.cache(keep.kept)


def difference(claim: Claim, dataset: str, white_box: bool) -> Estimate | None:
  runs, found = _kept(claim.study), []
  for seed in SEEDS:
    scores = Scores(runs, dataset, seed)
    try:
      more, less = (side(scores, white_box) for side in (claim.more, claim.less))
    except LookupError:
      continue
    found.append(claim.scale * (more - less))
  return Estimate.of(found) if found else None


def judged(found: Estimate | None, paper: float | None, digits: int) -> str:
  if found is None:
    return "not run"
  reach = "" if found.reach is None else f" ± {found.reach:.{digits}f}"
  seeds = "" if found.seeds == len(SEEDS) else f" ({found.seeds} of 3 seeds)"
  return f"{found.mean:+z.{digits}f}{reach}{seeds}: {verdict(found, paper)}"


def claims_table(claims: Iterator[Claim]) -> list[str]:
  lines = ["| Claim | Study | Data | Paper | Ours | Ours, white-box |"]
  lines.append("|---|---|---|--:|---|---|")
  for claim in claims:
    heads, digits = [claim.text, f"`{claim.study}`"], int(claim.scale > 1)
    for (dataset, name), paper in zip(DATASETS.items(), claim.paper, strict=True):
      cells = [name, "" if paper is None else f"{paper:+}"]
      cells.append(judged(difference(claim, dataset, False), paper, digits))
      fresh = claim.white_box and judged(
        difference(claim, dataset, True), paper, digits
      )
      cells.append(fresh if fresh and fresh != "not run" else "")
      lines.append(f"| {' | '.join([*heads, *cells])} |")
      heads = ["", ""]
  return lines


TABLES: dict[str, Callable[[], list[str]]] = {
  "twinfuzz": lambda: claims_table(twinfuzz_claims()),
  "robot": lambda: claims_table(robot_claims()),
  "cagfuzz": lambda: claims_table(cagfuzz_claims()),
  "lbt": lambda: claims_table(lbt_claims()),
}


def rewritten(page: str) -> str:
  """Each table follows a comment with its name."""

  def table(match: re.Match) -> str:
    return f"<!-- {match[1]} -->\n" + "".join(f"{x}\n" for x in TABLES[match[1]]())

  return re.sub(r"<!-- (\w+) -->\n(?:\|.*\n)*", table, page)


if __name__ == "__main__":
  PAGE.write_text(rewritten(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
