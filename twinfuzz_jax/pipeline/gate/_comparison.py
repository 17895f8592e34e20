"""Sets new scores beside a baseline's, image by image."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from twinfuzz_jax import evaluation, store
from twinfuzz_jax.pipeline import stages
from twinfuzz_jax.pipeline.engine import Job
from twinfuzz_jax.pipeline.gate._baseline import CASES, CLEAN, Score, Scoring

_CLASSES_NAMED = 3


class Pair(NamedTuple):
  """One score of two models, on the images that both were scored on.

  Attributes:
    earlier: The baseline's evaluation that holds it.
    sources: Each image's file or row.
    classes: The name of each image's class.
  """

  name: str
  earlier: Scoring
  before: np.ndarray
  after: np.ndarray
  sources: np.ndarray
  classes: np.ndarray

  @property
  def change(self) -> evaluation.Change:
    return evaluation.Change.of(self.before, self.after)


def _as_before(job: Job, earlier: Scoring, now: Scoring) -> bool:
  """Whether the same classes stood in for missing labels."""
  old, new = (each.stand_ins(job.inputs) or {} for each in (earlier, now))
  return all(old.get(row, label) == label for row, label in new.items())


def pair(job: Job, earlier: Scoring, old: Score, now: Scoring) -> Pair | None:
  """None if the new evaluation turns out to have no score on the same terms."""
  inputs, split = job.inputs, job.inputs.split(now.about["split"])
  scores = [now.clean(inputs), now.on_cases()]
  scores += now.under_threats(inputs, as_scanned=earlier.is_scan)
  new = next((each for each in scores if each and each.name == old.name), None)
  if not len(old.rows):
    nothing = np.zeros(0, bool)
    return Pair(old.title, earlier, nothing, nothing, nothing, nothing)
  shared = old.right.keys() & new.right.keys() if new else set()
  is_whole = new and (shared == new.right.keys() or shared == old.right.keys())
  if not (new and is_whole and _as_before(job, earlier, now)):
    return None
  rows, i, j = np.intersect1d(old.rows, new.rows, return_indices=True)
  before, after = (
    np.all([score.right[part][at] for part in shared], 0)
    for score, at in ((old, i), (new, j))
  )
  split = job.methods.cases.split if old.name == CASES else split
  labels = split.require_labels()[stages.positions(split, rows)]
  classes = np.array(inputs.class_names, object)[labels]
  return Pair(old.title, earlier, before, after, stages.sources(split, rows), classes)


def _by_class(clean: Pair) -> Iterator[Pair]:
  for name in dict.fromkeys(clean.classes):
    own = clean.classes == name
    yield Pair(f"class {name}, clean", clean.earlier, *(a[own] for a in clean[2:]))


def _described(
  found: Pair, verdict: evaluation.Verdict, *, with_classes: bool
) -> store.ComparedScore:
  change, lost = found.change, found.before & ~found.after
  net = collections.Counter(found.classes[lost])
  net.subtract(found.classes[found.after & ~found.before])
  worst = (+net).most_common(_CLASSES_NAMED) if with_classes else []
  return {
    "score": found.name,
    "verdict": verdict,
    "images": change.images,
    "before": change.before / max(change.images, 1),
    "after": change.after / max(change.images, 1),
    "difference": change.difference,
    "interval": change.interval(),
    "classes": [f"{name} ({count})" for name, count in worst],
    "newly_wrong": found.sources[lost].tolist(),
  }


def judged(
  pairs: Sequence[Pair], max_drop: float
) -> tuple[list[store.ComparedScore], list[store.ComparedScore]]:
  """Every score, and the classes that fail.

  Scores and classes are tested apart, so that many classes blunt no score's test.
  """
  scores = [
    _described(
      each,
      evaluation.score_verdict(each.change, max_drop, len(pairs)),
      with_classes=True,
    )
    for each in pairs
  ]
  classes = [part for each in pairs if each.name == CLEAN for part in _by_class(each)]
  return scores, [
    _described(each, "failed", with_classes=False)
    for each in classes
    if evaluation.class_verdict(each.change, max_drop, len(classes)) == "failed"
  ]
