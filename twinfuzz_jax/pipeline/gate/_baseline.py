"""Reads the scores of an earlier directory, image by image, and how they were made."""

import dataclasses
import functools
import math
import os
import pathlib
from typing import Any, NamedTuple

import numpy as np

from twinfuzz_jax import _errors, data, store
from twinfuzz_jax.pipeline import stages
from twinfuzz_jax.pipeline.engine import Job, hashed
from twinfuzz_jax.pipeline.gate import _floors
from twinfuzz_jax.pipeline.inputs import Inputs
from twinfuzz_jax.pipeline.settings import Given

CLEAN, CASES = "clean", "cases"
BALLS = ("linf", "l2")


class Score(NamedTuple):
  """Which images a model got right in one score.

  Attributes:
    limit: Of its threat, if it has one.
    rows: The images, as stored.
    right: By the attack that they withstood, where each attacked them all; else under
      one description of all that was tried.
    terms: What tells it from the baseline's other scores under the same threat.
  """

  name: str
  limit: float | None
  rows: np.ndarray
  right: dict[str, np.ndarray]
  terms: str = ""

  @property
  def title(self) -> str:
    return self.name + self.terms


@dataclasses.dataclass(frozen=True, eq=False)
class Scoring:
  """One evaluation or scan of a work directory."""

  workdir: store.Workdir
  about: store.Evaluation

  @property
  def record(self) -> store.Record:
    return self.workdir.stages[self.about["stages"]["score"]]

  @property
  def is_scan(self) -> bool:
    return self.about["suite"] == stages.SCAN

  @property
  def attacks(self) -> list[str] | None:
    """Those that were named in place of a suite."""
    is_named = self.about["stages"]["score"].split("/")[-1].startswith("attacks-")
    return self.about["suite"].split(",") if is_named else None

  @functools.cached_property
  def flags(self) -> Given:
    """Those that repeat it."""
    made_at, suite = self.record.key | self.about, self.about["suite"]
    if (typed := self.about.get("flags")) is None:  # The latest command's may serve.
      config = store.read(self.workdir.path).results["config"]
      if self.is_scan:
        stored = self.workdir.flags
        config = {n: stored.get(f"scan.{n}") for n in ("threats", "level")}
        config["threats"] = config["threats"] or ["camera", made_at["norm"]]
      typed = {name: config.get(name) for name in stages.TERMS}
    found = typed | {name: made_at[name] for name in ("eps", "norm")}
    found["attacks"] = ["none"] if suite == "none" else self.attacks
    found["attack_args"] = (self.attacks and found.get("attack_args")) or {}
    is_suite = not found["attacks"] and suite not in (stages.SCAN, "search")
    return found | ({"suite": suite} if is_suite else {})

  def replaced_by(self, job: Job, now: store.Evaluation) -> str:
    """The path of its model, if the new one has been saved over that; else empty."""
    path = self.about["path"] or self.workdir.flags.get("model", "")
    is_there = path == (now["path"] or job.settings.model) and os.path.exists(path)
    hashes = [
      (identity(about), workdir.stages[about["stages"]["score"]].key["model"])
      for about, workdir in ((self.about, self.workdir), (now, job.workdir))
    ]
    return path if is_there and hashes[0] != hashes[1] else ""

  def dataset(self, inputs: Inputs) -> data.Dataset:
    """The data, divided as it was for this."""
    sizes = (self.record.key[name] for name in ("train_size", "test_size"))
    return inputs.divided(self.workdir.split_rule, *sizes)

  def clean(self, inputs: Inputs) -> Score:
    right, dataset = stages.unpack(self.record.result["clean"]), self.dataset(inputs)
    split = self.about["split"]
    part = (
      stages.scan_order(dataset, split) if self.is_scan else getattr(dataset, split)
    )
    return Score(CLEAN, None, part.indices[: len(right)], {CLEAN: right})

  def stand_ins(self, inputs: Inputs) -> dict[int, int] | None:
    """By stored row, the classes that served as labels where the data has none."""
    if (classes := self.record.result.get("stand_ins")) is None:
      return None
    return dict(zip(self.clean(inputs).rows.tolist(), classes, strict=True))

  def _attacked(self, inputs: Inputs) -> np.ndarray:
    result = self.record.result
    if self.is_scan:
      return self.clean(inputs).rows
    if "rows" in result:
      return np.array(result["rows"], int)
    # Release 0.1 took the first images.
    size = next(iter(result["white_box"].values()))["size"]
    return getattr(self.dataset(inputs), self.about["split"]).first(size).indices

  def under_threats(self, inputs: Inputs, *, as_scanned: bool = False) -> list[Score]:
    """With `as_scanned`, only a scan's own search counts, which leaves out balls."""
    result: dict[str, Any] = self.record.result
    limits = {
      name: math.inf if each["limit"] is None else each["limit"]
      for name, each in result.get("threats", {}).items()
    }
    as_scanned = as_scanned or self.is_scan
    stored = result["white_box"] | (result.get("probed", {}) if as_scanned else {})
    if not (flags := {name: stages.unpack(bits) for name, bits in stored.items()}):
      return []
    rows, found = self._attacked(inputs), []
    limits = limits or {self.flags["norm"]: self.flags["eps"]}
    by_attack = [right for name, right in flags.items() if name not in limits]
    attacks = [hashed(each)["sha256"] for each in result["attacks"]]
    for name, limit in limits.items():
      if as_scanned and name in BALLS:
        continue
      right = flags[name] if name in flags else np.all(by_attack, 0)
      tried = self.about["suite"] if name in BALLS else "search"
      parts = {" ".join(attacks) if self.attacks else tried: right}
      if self.attacks and name not in flags:
        parts = dict(zip(attacks, by_attack, strict=True))
      found.append(Score(name, limit, rows[: len(right)], parts))
    return found

  def on_cases(self) -> Score | None:
    if not (stage := self.about["stages"].get(CASES)):
      return None
    result = self.workdir.stages[stage].result
    # Without a flag for each case, the counts still give the fall.
    right = np.arange(result["size"]) < result["correct"]
    right = stages.unpack(result["right"]) if "right" in result else right
    return Score(CASES, None, np.arange(len(right)), {stage.split("/")[-1]: right})


class Baseline(NamedTuple):
  workdir: store.Workdir
  scorings: list[Scoring]  # Of the model that a user would ship, the oldest first.

  @property
  def needs_its_fifth(self) -> bool:
    """Whether it has no score on the rest of a lone split."""
    return all(each.about["split"] == "test" for each in self.scorings)

  @property
  def takes_plain_pixels(self) -> bool:
    """Whether its model is known to have needed no preprocessing."""
    used = store.read(self.workdir.path).results.get("preprocessing")
    return bool(used and not any(used["mean"]) and set(used["std"]) == {1})

  def check_images(self, inputs: Inputs) -> None:
    """Refuses a baseline that was scored on other images."""
    for each in self.scorings:
      key, theirs, ours = each.record.key, each.dataset(inputs), inputs.dataset
      splits = {"test_dataset": theirs.test}
      splits |= {"dataset": theirs.train} if each.about["split"] == "whole" else {}
      is_same = len(theirs.whole or theirs.test) == len(ours.whole or ours.test)
      if not (is_same and all(_is_known_as(s, key[n]) for n, s in splits.items())):
        raise _errors.InputError(
          f"--baseline={self.workdir.path} was scored on other images or labels. Give "
          "the same --dataset, --test_dataset, --test_size and --class_names, and the "
          "same way of resizing. If the data has changed, score the earlier model on "
          "it again."
        )
      if len(each.record.result["per_class"]) != len(inputs.class_names):
        raise _errors.InputError(
          f"The model of --baseline={self.workdir.path} has another number of classes."
        )


def _is_known_as(split: data.Split, fingerprint: dict[str, str]) -> bool:
  # Release 0.1 knew pictures by the hash of their pixels.
  return fingerprint == hashed(split.fingerprint()) or fingerprint == hashed(
    split.with_other_source().fingerprint()
  )


def identity(about: store.Evaluation) -> str:
  """Of the model that was scored. For one from outside, a hash of its weights."""
  return about["stages"]["score"].split("/")[1]


def read_baseline(path: str, own_folder: pathlib.Path) -> Baseline:
  """A model that has not passed its gate is no baseline, unless it is named as one."""
  workdir = store.Workdir.open(pathlib.Path(path))
  done = [e for e in workdir.evaluations if workdir.has_finished(e)]
  accepted = [about for about in done if not about.get("on_trial")]
  if accepted or workdir.path.resolve() == own_folder.resolve():
    done = accepted
  if not done:
    raise _errors.InputError(
      f"--baseline={path} holds no scores to compare with. Name the --workdir of a "
      "finished `evaluate`, `scan` or `run`."
    )

  latest = {about["model"]: about for about in done}
  shipped = identity(latest[_floors.to_ship(latest)])
  return Baseline(
    workdir, [Scoring(workdir, e) for e in done if identity(e) == shipped]
  )
