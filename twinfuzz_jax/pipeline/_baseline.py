"""Compares an evaluation with an earlier directory's, image by image."""

import collections
import pathlib
from typing import Any, NamedTuple

import numpy as np

from twinfuzz_jax import _errors, data, evaluation, store
from twinfuzz_jax.pipeline import _gate, stages
from twinfuzz_jax.pipeline.engine import Job, hashed
from twinfuzz_jax.pipeline.settings import Given

_TERMS = ("threats", "level", "suite", "attacks", "attack_args")
_BALLS = ("linf", "l2")
_CLASSES_NAMED = 3


class Baseline(NamedTuple):
  workdir: store.Workdir
  about: store.Evaluation  # Its latest, of the model that a user would ship.

  @property
  def record(self) -> store.Record:
    return self.workdir.stages[self.about["stages"]["score"]]


def read(path: str) -> Baseline:
  workdir = store.Workdir.open(pathlib.Path(path))
  done = [e for e in workdir.evaluations if e["stages"]["score"] in workdir.stages]
  if not done:
    raise _errors.InputError(
      f"--baseline={path} holds no scores. Name the --workdir of a finished "
      "`evaluate`, `scan` or `run`."
    )
  latest = {about["model"]: about for about in done}
  return Baseline(workdir, latest[_gate.to_ship(latest)])


def terms(baseline: Baseline, given: Given) -> Given:
  """The baseline's threats and attacks, for a command that names none of its own."""
  if given.keys() & set(_TERMS):
    return {}
  config = store.read(baseline.workdir.path).results["config"]
  found = {name: config[name] for name in _TERMS if config.get(name)}
  if baseline.about["suite"] == stages.SCAN:  # Its search of a ball is no suite's.
    others = [t for t in found.get("threats", ()) if t.partition("=")[0] not in _BALLS]
    return {"threats": others, "level": found.get("level")} if others else {}
  return found


def _split(job: Job, about: store.Evaluation) -> data.Split:
  split = job.inputs.stored_split(about["split"])
  return stages.shuffled(split) if about["suite"] == stages.SCAN else split


def attacked_rows(job: Job, baseline: Baseline) -> np.ndarray:
  """Refuses a baseline on other images; returns those that it attacked, as stored."""
  theirs, test = baseline.record.key["test_dataset"], job.inputs.dataset.test
  # Release 0.1 knew pictures by the hash of their pixels.
  if theirs != job.keys["test_dataset"] and theirs != hashed(
    test.with_other_source().fingerprint()
  ):
    raise _errors.InputError(
      f"--baseline={baseline.workdir.path} was scored on other images or labels. Give "
      "the same --dataset, --test_dataset, --test_size and --class_names."
    )
  return _attacked(job, baseline.about, baseline.record.result)


def _attacked(job: Job, about: store.Evaluation, result: dict[str, Any]) -> np.ndarray:
  if "rows" in result:
    return np.array(result["rows"], int)
  size = next(iter(result["white_box"].values()))["size"]  # Release 0.1 took the first.
  return job.inputs.split(about["split"]).first(size).indices


class _Score(NamedTuple):
  rows: np.ndarray  # As stored.
  right: np.ndarray
  terms: object  # What must be equal for two scores to be compared.


def _scores(
  job: Job, about: store.Evaluation, record: store.Record
) -> dict[str, _Score]:
  result, rows = record.result, _attacked(job, about, record.result)
  clean = stages.unpack(result["clean"])
  found = {"clean": _Score(_split(job, about).indices[: len(clean)], clean, None)}
  flags = {name: stages.unpack(bits) for name, bits in result["white_box"].items()}
  by_threat = result.get("threats", {})
  for name in by_threat.keys() - set(_BALLS):
    found[name] = _Score(rows, flags.pop(name), by_threat[name]["limit"])
  if flags:  # What is left are the attacks within a ball.
    limits = {n: t["limit"] for n, t in by_threat.items() if n in _BALLS}
    made_at = record.key | about
    ball = limits or {made_at["norm"]: made_at["eps"]}
    right = np.all([*flags.values()], 0)
    found[",".join(ball)] = _Score(rows, right, (ball, about["suite"]))
  return found


def compare(
  job: Job, baseline: Baseline, about: store.Evaluation, max_drop: float
) -> store.Comparison:
  """Tests clean accuracy, each class's, and the worst case under each threat."""
  old = _scores(job, baseline.about, baseline.record)
  new = _scores(job, about, job.workdir.stages[about["stages"]["score"]])
  test, names = job.inputs.split(about["split"]), job.inputs.class_names
  pairs: dict[str, tuple[np.ndarray, ...]] = {}  # Right before, right now, and labels.
  for name in sorted(old.keys() & new.keys(), key=list(new).index):
    rows, i, j = np.intersect1d(old[name].rows, new[name].rows, return_indices=True)
    if old[name].terms == new[name].terms and len(rows):
      labels = test.require_labels()[stages.positions(test, rows)]
      pairs[name] = old[name].right[i], new[name].right[j], labels
  if not job.inputs.labelled:  # A model always agrees with itself.
    pairs.pop("clean", None)
  compared = list(pairs)
  if not compared:
    raise _errors.InputError(
      f"--baseline={baseline.workdir.path} has no score on the terms of this one. "
      "Leave out --threats, --level, --suite and --attacks, so that its own are used."
    )
  for label in np.unique(pairs["clean"][2]) if "clean" in pairs else ():
    own = pairs["clean"][2] == label
    pairs[f"class {names[label]}, clean"] = tuple(a[own] for a in pairs["clean"])

  falls: list[store.Fall] = []
  for name, (before, now, labels) in pairs.items():
    # Scores and classes are tested apart, so that many classes blunt no score's test.
    tests = len(compared) if name in compared else len(pairs) - len(compared)
    difference, *interval = evaluation.paired_difference(now, before, tests)
    if interval[1] < -max_drop:
      lost = collections.Counter(labels[before & ~now].tolist())
      lost.subtract(labels[now & ~before].tolist())
      worst = (+lost).most_common(_CLASSES_NAMED) if name in compared else []
      falls.append(
        {
          "score": name,
          "before": float(before.mean()),
          "difference": difference,
          "interval": interval,
          "images": len(before),
          "classes": [f"{names[label]} ({count})" for label, count in worst],
        }
      )
  return {
    "workdir": str(baseline.workdir.path),
    "model": about["model"],
    "max_drop": max_drop,
    "compared": compared,
    "left_out": sorted((old.keys() | new.keys()) - {*compared}),
    "falls": falls,
  }
