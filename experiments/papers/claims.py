"""The papers' claims, and how the kept results judge them."""

import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from experiments import RESULTS
from experiments.papers import measures
from experiments.papers.measures import Side, attacked, mean, robust, value
from twinfuzz_jax.report._pooling import Estimate


class Claim(NamedTuple):
  """That `more` exceeds `less`."""

  text: str
  study: str
  more: Side
  less: Side
  paper: tuple[float | None, ...] = (None, None)  # By data set.
  scale: int = 100
  digits: int = 1
  white_box: bool = True
  datasets: tuple[str, ...] = measures.SMALL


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
  across = (attacked(measures.CROSSED, fuzzer=name) for name in ("twinfuzz", "robot"))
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
  text = "On LeNet-4, it beats `robot`"
  yield Claim(text, "lenet4", ours, attacked(fuzzer="robot"), (8.9, 10.2))
  by_bim = [attacked((("bim", "bim"),), fuzzer=name) for name in ("twinfuzz", "robot")]
  for study, dataset, paper in (
    ("cifar10", "cifar10", 11.8),
    ("imagenet", "imagenet_sample", 4.6),
    ("pacs", "pacs", 1.7),
  ):
    text = "Under BIM, it beats `robot`"
    yield Claim(text, study, *by_bim, (paper,), datasets=(dataset,))


def robot_claims() -> Iterator[Claim]:
  fols, fuzzed = measures.FOLS, measures.COVERAGE_FUZZERS
  of_fol = {"scale": 1, "digits": 2, "white_box": False}
  sides = (value(*fols, label=share) for share in ("0%", "10%"))
  yield Claim("RQ1: retraining lowers FOL", "fol", *sides, **of_fol)
  sides = (value(each, label="0%") for each in fols)
  yield Claim("RQ1: PGD has a lower FOL than FGSM", "fol", *sides, **of_fol)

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
  lenets = measures.LENETS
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
  counted = {"scale": 1, "digits": 0, "white_box": False}
  for name, paper in {"fgsm": 732, "deephunter": 224, "deepxplore": 860}.items():
    text, other = f"RQ2: more errors than `{name}`", value("Origins broken", label=name)
    yield Claim(text, "errors", ours, other, (paper, None), **counted)
  for text, measure, other in (
    ("accuracy on test images and cases", "Test images and cases, epoch 4", "control"),
    ("it more than their origins do", "Test images and cases, epoch 4", "origins"),
    ("it after one epoch", "Test images and cases, epoch 1", "control"),
    ("clean accuracy", "Clean", "control"),
  ):
    sides = (value(measure, model="lenet5", label=name) for name in ("cagfuzz", other))
    text, final = f"RQ3: its cases raise {text}", measure.endswith("epoch 4")
    yield Claim(text, "fresh_weights", *sides, white_box=final)


def lbt_claims() -> Iterator[Claim]:
  kept = json.loads((RESULTS / "prioritisers.json").read_text())

  def apfd(method: str) -> Side:
    return lambda s, _: np.mean(
      [kept[s.dataset][s.seed][kind]["apfd"][method] for kind in ("fgsm", "jsma")]
    )

  for name in ("random", "coverage", "lsa", "dsa", "deepgini"):
    sides = (apfd("lbt, published"), apfd(name))
    yield Claim(f"Its APFD beats `{name}`", "prioritisers", *sides, white_box=False)
  for name in ("random", "deepgini"):
    sides = (value("APFD", label=each) for each in ("lbt", name))
    text = f"On its own targets, its APFD beats `{name}`"
    yield Claim(text, "targets", *sides, white_box=False)
  for text, other in {
    "no cases": {"of": "control"},
    "a random choice": {"of": "retrained", "label": "random"},
  }.items():
    ours = value("Transfer, fgsm", of="retrained", label="lbt")
    text = f"Retraining on its choice beats {text}"
    yield Claim(text, "targets", ours, value("Transfer, fgsm", **other))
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


def judged(claim: Claim, dataset: str, paper: float | None, white_box: bool) -> str:
  def difference(scores: measures.Scores) -> float:
    return claim.scale * (claim.more(scores, white_box) - claim.less(scores, white_box))

  found, digits = measures.estimate(claim.study, dataset, difference), claim.digits
  if found is None:
    return "" if white_box else "not run"
  reach = "" if found.reach is None else f" ± {found.reach:.{digits}f}"
  seeds = {1: " (one seed)", 2: " (two seeds)"}.get(found.seeds, "")
  return f"{found.mean:+z.{digits}f}{reach}{seeds}: {verdict(found, paper)}"


def table(claims: Iterator[Claim]) -> list[str]:
  lines = ["| Claim | Study | Data | Paper | Ours | Ours, white-box |"]
  lines.append("|---|---|---|--:|---|---|")
  for claim in claims:
    heads = [claim.text, f"`{claim.study}`"]
    for dataset, paper in zip(claim.datasets, claim.paper, strict=False):
      cells = [measures.DATASETS[dataset], "" if paper is None else f"{paper:+}"]
      cells.append(judged(claim, dataset, paper, False))
      cells.append(judged(claim, dataset, paper, True) if claim.white_box else "")
      lines.append(f"| {' | '.join([*heads, *cells])} |")
      heads = ["", ""]
  return lines
