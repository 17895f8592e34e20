"""The papers' claims, each as a difference between two of our kept scores."""

import json
from collections.abc import Iterator, Mapping

import numpy as np

from experiments import RESULTS
from experiments.papers import measures
from experiments.papers.cagfuzz.readings import READINGS
from experiments.papers.measures import Side, attacked, mean, minus, robust, value
from experiments.papers.twinfuzz import published
from experiments.papers.verdicts import Claim, Published

_ATTACK_NAMES = {"deepfool": "DeepFool", "bim": "BIM", "mim": "MIM"}
_CONTROLS = {
  "control": "retraining on no cases",
  "none": "the unmutated candidates",
  "noise": "`noise`",
}
_PARTS = {"NoAM": "Agreement mining", "NoSS": "SSIM selection", "NoLIB": "LIB"}


def _regime_score(label: str, seeds_from: str, scored_by: str) -> Side:
  has_cases = label not in ("resistant", "control")
  flags = {"seed_attack": [seeds_from]} if has_cases else {}
  return value(f"Transfer, {scored_by}", label=label, **flags)


def _in_regime(
  text: str,
  labels: tuple[str, str],
  pairs: tuple = measures.SAME,
  figures: Mapping = published.SAME_ATTACK,
) -> Iterator[Claim]:
  """A claim for each pair of a seed attack and a frozen attack."""
  for i, (seeds_from, scored_by) in enumerate(pairs):
    paper = (None, None)
    if set(labels) <= set(figures):
      paper = tuple(
        Published(*(figures[x][data][i] for x in labels)) for data in (0, 1)
      )
    sides = (_regime_score(label, seeds_from, scored_by) for label in labels)
    names = (_ATTACK_NAMES[x] for x in dict.fromkeys((seeds_from, scored_by)))
    yield Claim(text, "authors_regime", *sides, paper, setting=" to ".join(names))


def twinfuzz_claims() -> Iterator[Claim]:
  yield from _in_regime("It beats the resistant twin", ("twinfuzz", "resistant"))
  longer = "twinfuzz, 10 epochs"
  figures = published.SAME_ATTACK | {longer: published.SAME_ATTACK["twinfuzz"]}
  text = "The same, retrained for ten epochs"
  yield from _in_regime(text, (longer, "resistant"), measures.SAME[:1], figures)
  for name in ("robot", "adapt", "dlfuzz", "deepxplore"):
    yield from _in_regime(f"It beats `{name}`", ("twinfuzz", name))
  sides = (
    mean(*(_regime_score(label, *pair) for pair in measures.SAME))
    for label in ("resistant", "adapt")
  )
  paper = (Published(62.3, 56.7), Published(56.2, 53.7))
  yield Claim("`adapt` harms the twin", "authors_regime", *sides, paper, setting="mean")


def twinfuzz_across_attacks() -> Iterator[Claim]:
  crossed = (measures.CROSSED, published.ACROSS_ATTACKS)
  yield from _in_regime("It beats `robot`", ("twinfuzz", "robot"), *crossed)


def twinfuzz_controls() -> Iterator[Claim]:
  for label, text in _CONTROLS.items():
    yield from _in_regime(f"It beats {text}", ("twinfuzz", label))


def twinfuzz_ablations() -> Iterator[Claim]:
  for label, part in _PARTS.items():
    yield from _in_regime(f"{part} helps", ("twinfuzz", label))


def twinfuzz_with_our_defaults() -> Iterator[Claim]:
  for label, text in (_CONTROLS | {"robot": "`robot`"}).items():
    other = attacked(of=label) if label == "control" else attacked(fuzzer=label)
    yield Claim(f"It beats {text}", "same_attack", attacked(fuzzer="twinfuzz"), other)
  for label, part in _PARTS.items():
    sides = (attacked(label=name) for name in ("twinfuzz", label))
    yield Claim(f"{part} helps", "ablations", *sides)


def twinfuzz_on_other_models() -> Iterator[Claim]:
  sides = (attacked(fuzzer=name) for name in ("twinfuzz", "robot"))
  paper = (Published(87.0, 78.1), Published(81.2, 71.0))
  yield Claim("On LeNet-4, it beats `robot`", "lenet4", *sides, paper, setting="mean")
  by_bim = [attacked((("bim", "bim"),), fuzzer=name) for name in ("twinfuzz", "robot")]
  for study, dataset, paper in (
    ("cifar10", "cifar10", Published(42.8, 31.0)),
    ("imagenet", "imagenet_sample", Published(52.4, 47.8)),
    ("pacs", "pacs", Published(22.4, 20.7)),
  ):
    text = "On a ResNet, it beats `robot`"
    yield Claim(text, study, *by_bim, (paper,), datasets=(dataset,), setting="BIM")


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
  paper = (Published(79.35, 69.90), Published(45.20, 31.07))
  yield Claim(text, "fuzzed_tests", by_fol, value(*faults, label="deepgini"), paper)
  # Table V gives each method's gain over the model before retraining.
  ours, start = robust(fuzzer="robot"), robust(of="resistant")
  gains = (minus(side, start) for side in (ours, robust(fuzzer="adapt")))
  paper = (Published(49.89, 36.52), Published(54.55, 16.31))
  yield Claim("RQ3: FOL-Fuzz beats ADAPT", "equal_time", *gains, paper)
  control = robust(of="control")
  yield Claim("Control: it beats retraining on no cases", "equal_time", ours, control)


def cagfuzz_claims() -> Iterator[Claim]:
  for label, reading in READINGS.items():
    yield from (claim._replace(setting=reading) for claim in _of_cagfuzz(label))


def _of_cagfuzz(label: str) -> Iterator[Claim]:
  lenets = measures.LENETS
  ours = value("Clean", label=label)
  foreign = mean(
    *(
      value("Clean", model=a, label=f"fgsm on {b}")
      for a in lenets
      for b in lenets
      if a != b
    )
  )
  for text, other, paper in (
    ("no cases", value("Clean", label="control"), Published(72.97, 60.73)),
    ("FGSM's from another model", foreign, Published(72.97, 67.32)),
    ("plain copies", value("Clean", label="copies"), None),
  ):
    text = f"RQ1: on few images, its cases beat {text}"
    yield Claim(text, "few_images", ours, other, (paper, None))
  ours = value("Origins broken", label=label)
  counted = {"scale": 1, "digits": 0, "ceiling": 2000, "white_box": False}
  for name, theirs in {"fgsm": 162, "deephunter": 670, "deepxplore": 34}.items():
    text, other = f"RQ2: more errors than `{name}`", value("Origins broken", label=name)
    yield Claim(text, "errors", ours, other, (Published(894, theirs), None), **counted)
  every_child = value("Origins broken", label=f"{label}, all children")
  text = "Keeping every similar child finds more errors than keeping five"
  yield Claim(text, "errors", every_child, ours, **counted)
  flags = {"model": "lenet5", "reading": [label]}
  for text, measure, other in (
    ("accuracy on test images and cases", "Test images and cases, epoch 4", "control"),
    ("it more than their origins do", "Test images and cases, epoch 4", "origins"),
    ("it after one epoch", "Test images and cases, epoch 1", "control"),
    ("clean accuracy", "Clean", "control"),
  ):
    sides = (value(measure, label=name, **flags) for name in ("cagfuzz", other))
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
