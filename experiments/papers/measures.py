"""Reads figures out of the kept studies, seed by seed."""

import contextlib
import functools
import pathlib
from collections.abc import Callable

import numpy as np

from experiments import keep
from twinfuzz_jax.report._estimate import Estimate
from twinfuzz_jax.report._runs import WHITE_BOX

DATASETS = {
  "mnist": "MNIST",
  "fashion_mnist": "Fashion",
  "cifar10": "CIFAR-10",
  "pacs": "PACS",
  "imagenet_sample": "ImageNet",
}
SMALL, SEEDS = ("mnist", "fashion_mnist"), (0, 1, 2)
ATTACKS, LENETS = ("deepfool", "bim", "mim"), ("lenet1", "lenet4", "lenet5")
SAME = tuple(zip(ATTACKS, ATTACKS, strict=True))
CROSSED = (("bim", "deepfool"), ("deepfool", "bim"), ("deepfool", "mim"))
COVERAGE_FUZZERS = ("deepxplore", "dlfuzz", "adapt")
# Named for `compare`, which prints every value times 100.
FOLS = ("FOL in hundredths, fgsm", "FOL in hundredths, pgd")

_kept = functools.cache(keep.kept)


class Scores:
  """One study's values for one data set and seed."""

  def __init__(self, study: str, dataset: str, seed: int) -> None:
    self.dataset, self.seed = dataset, seed
    self.runs = [
      run
      for run in _kept(study)
      if pathlib.Path(run.config["dataset"]).stem == dataset
      and run.config["seed"] == seed
    ]

  def __call__(self, measure: str, of: str = "retrained", **flags: object) -> float:
    """The mean over the runs with these flags. A LookupError if there is none."""
    found = [
      r.values[of][measure] for r in self.runs if flags.items() <= r.config.items()
    ]
    if not found:
      raise LookupError(flags)
    return float(np.mean(found))


Side = Callable[[Scores, bool], float]  # Under the paper's score, or else white-box.


def attacked(pairs: tuple = SAME, **flags) -> Side:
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


def minus(more: Side, less: Side) -> Side:
  return lambda *arguments: more(*arguments) - less(*arguments)


def estimate(
  study: str,
  dataset: str,
  figure: Callable[[Scores], float],
  limits: tuple[float, float] = (-np.inf, np.inf),
) -> Estimate | None:
  """Over the seeds that have been run, if any has."""
  found = []
  for seed in SEEDS:
    with contextlib.suppress(LookupError):
      found.append(figure(Scores(study, dataset, seed)))
  return Estimate.of(found, limits) if found else None
