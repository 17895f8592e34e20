"""Assembles `results.json` from a directory's finished stages."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from twinfuzz_jax import data, evaluation, report, store
from twinfuzz_jax.pipeline import engine
from twinfuzz_jax.pipeline.engine import (
  CONTROL,
  GIVEN,
  HARDENED,
  MODELS,
  RETRAINED,
  Job,
)
from twinfuzz_jax.pipeline.settings import Settings, as_flags, where
from twinfuzz_jax.pipeline.stages import unpack

T = TypeVar("T")

NO_TRANSFER = (
  "A lone model has no earlier model to freeze attacks on. Give one as --vulnerable."
)
_OF_FUZZING = {"prepare": "prepared", "coverage": "coverage", "export": "exported"}


class _PerImage(NamedTuple):
  """Which images a model got right in one evaluation."""

  clean: np.ndarray
  transfer: dict[str, np.ndarray] | None
  white_box: dict[str, np.ndarray]


# What `results.json` leaves out of a stage, and of an evaluation.
_PER_IMAGE = (*_PerImage._fields, "rows", "probed", "stand_ins")
_BOOKKEEPING = ("stages", "flags", "on_trial")


def config(job: Job, settings: Settings) -> dict[str, Any]:
  """Every setting that bears on the results."""
  values = {name: getattr(settings, name) for name in where(lambda f: f.inherited)}
  ball = job.methods.budget if job.directory_ball is None else job.directory_ball
  return values | {"eps": ball.eps, "norm": ball.norm}


def _settings_used(workdir: store.Workdir) -> list[str]:
  """The flags that the finished stages read."""
  read = {name for record in workdir.stages.values() for name in record.key}
  read |= {"suite"} if workdir.evaluations else set()
  # Some act only through a stage's name, such as a scan's threats.
  read |= {a[2:].partition("=")[0] for each in workdir.commands for a in each[1:]}
  return list(where(lambda flag: flag.inherited and {flag.name, flag.part_of} & read))


def sizes(job: Job) -> tuple[int, int, int]:
  """How many images are trained, validated and tested on."""
  inputs, dataset = job.inputs, job.inputs.dataset
  if job.split == "whole" and dataset.whole is not None:
    return 0, 0, len(dataset.whole)
  return len(inputs.stored_split("train")), len(inputs.validation), len(dataset.test)


def _in_keys(workdir: store.Workdir, flags: tuple[str, ...]) -> engine.Key:
  keys = [record.key for record in workdir.stages.values()]
  return {name: key[name] for key in keys for name in flags if name in key}


def contents(workdir: store.Workdir) -> str:
  """A hash of the weights, data and plug-ins, which their names do not tell."""
  found = _in_keys(workdir, where(lambda flag: flag.names_contents))
  latest = {about["model"]: about for about in workdir.evaluations}
  if GIVEN in latest and latest[GIVEN]["path"]:  # Its stage's name has its fingerprint.
    found["extra model"] = latest[GIVEN]["stages"]["score"].split("/")[1]
  return engine.hashed(found)["sha256"]


def _per_image(job: Job, stages: Mapping[str, str]) -> _PerImage:
  score: store.ScoreStage = job.result(stages["score"])
  white_box = {name: unpack(bits) for name, bits in score["white_box"].items()}
  transfer = None
  if "transfer" in stages:
    transfer = {
      name: unpack(bits) for name, bits in job.result(stages["transfer"]).items()
    }
  worst = np.all([*white_box.values()], 0) if white_box else np.zeros(0, bool)
  return _PerImage(unpack(score["clean"]), transfer, {"worst_case": worst, **white_box})


def _map(function: Callable[..., T], first: _PerImage, *rest: _PerImage) -> Any:
  """`function` of each score's flags, nested as `results.json` nests the scores.

  A score on no images is None.
  """

  def by_attack(*tables: Any) -> dict[str, T | None] | None:
    return tables[0] and {
      k: function(*(t[k] for t in tables)) if len(flags) else None
      for k, flags in tables[0].items()
    }

  clean, transfer, white_box = zip(first, *rest, strict=True)
  return {
    "clean": function(*clean),
    "transfer": by_attack(*transfer),
    "white_box": by_attack(*white_box),
  }


def _scores(job: Job, about: store.Evaluation) -> store.ModelScores:
  stages, right = about["stages"], _per_image(job, about["stages"])
  frozen = job.result(stages["frozen"]) if "frozen" in stages else None
  details = job.result(stages["score"])
  entry: store.ModelScores = _map(lambda r: evaluation.Accuracy.of(r).value, right) | {
    "intervals": _map(lambda r: evaluation.Accuracy.of(r).interval, right),
    "sizes": {
      "clean": len(right.clean),
      "transfer": frozen and frozen["size"],
      "white_box": len(right.white_box["worst_case"]),
    },
    **{name: details[name] for name in details if name not in _PER_IMAGE},
    "transfer_set": frozen,
    **{name: value for name, value in about.items() if name not in _BOOKKEEPING},
  }
  if entry["transfer"] is None:
    attacked = len(right.white_box["worst_case"])
    entry["transfer_reason"] = NO_TRANSFER if attacked else "No attack was asked for."
  if "cases" in stages:
    cases: Any = {k: v for k, v in job.result(stages["cases"]).items() if k != "right"}
    accuracy = cases["correct"] / cases["size"] if cases["size"] else None
    entry["cases"] = cases | {"accuracy": accuracy}
  return entry


def _gain(job: Job, latest: Mapping[str, store.Evaluation]) -> store.Gain | None:
  """Retrained minus control, image by image, if both began and were scored alike."""
  if not latest.keys() >= {RETRAINED, CONTROL}:
    return None
  pair = [latest[name]["stages"] for name in (RETRAINED, CONTROL)]
  starts = {(m["start"], m["tunings"]) for m in map(job.result, (RETRAINED, CONTROL))}
  terms = {(each.get("frozen"), each["score"].split("/")[-1]) for each in pair}
  if len(starts) > 1 or len(terms) > 1:
    return None

  def difference(a: np.ndarray, b: np.ndarray) -> store.Difference:
    value, *interval = evaluation.paired_difference(a, b)
    return {"difference": value, "interval": interval}

  return _map(difference, *(_per_image(job, stages) for stages in pair))


def _fuzzing(job: Job) -> store.Fuzzing | None:
  done = job.workdir.stages
  if "fuzz" not in done:
    return None
  around = {key: job.result(name) for name, key in _OF_FUZZING.items() if name in done}
  return job.result("fuzz") | around


def _warnings(job: Job, scores: Mapping[str, store.ModelScores]) -> list[str]:
  found, done = list(job.inputs.warnings), job.workdir.stages
  for name, entry in scores.items():
    found += [f"About `{job.shown(name)}`: {text}" for text in entry["warnings"]]
    if frozen := entry["transfer_set"]:
      found += [f"In the transfer set: {text}" for text in frozen.get("warnings", ())]
  if "fuzz" in done:
    found += [f"In fuzzing: {text}" for text in job.result("fuzz").get("warnings", ())]
  if HARDENED in done:
    measure = "accuracy" if job.inputs.labelled else "consistency"
    made, names = job.result(HARDENED), job.inputs.class_names
    found += report.hardening_warnings(made, names, measure)
  return list(dict.fromkeys(map(as_flags, found)))


def _preprocessing(job: Job) -> store.Preprocessing | None:
  s = job.settings
  if s.black_box:
    return None
  model = job.inputs.outsider or job.inputs.model
  # The pictures are resized once, for the directory's own model.
  resize, is_resized = job.inputs.model.resize, data.holds_pictures(s.dataset)
  return {
    "mean": model.mean,
    "std": model.std,
    "channel_order": model.channel_order,
    "resize": resize.mode if is_resized or s.image_size else None,
    "crop_fraction": resize.crop_fraction,
  }


def assemble(job: Job) -> store.Results:
  inputs, workdir, done = job.inputs, job.workdir, job.workdir.stages
  finished = [about for about in workdir.evaluations if workdir.has_finished(about)]
  names = [(about["stages"], about["path"]) for about in finished]
  made = [about for i, about in enumerate(finished) if names[i] not in names[i + 1 :]]
  latest = {about["model"]: about for about in made}
  if job.subject != GIVEN and GIVEN in latest and not latest[GIVEN]["path"]:
    del latest[GIVEN]  # It has since become one of the twins.
  order = [*MODELS, GIVEN] if job.subject != GIVEN else [MODELS[0], GIVEN, *MODELS[1:]]
  scores = {name: _scores(job, latest[name]) for name in order if name in latest}
  computed = _in_keys(workdir, where(lambda flag: flag.computed))
  if HARDENED in done:
    computed["hardener"] = job.result(HARDENED)["hardener"]
  train, validation, test = sizes(job)
  return {
    "format_version": store.FORMAT_VERSION,
    "config": config(job, job.settings) | computed,
    "settings_used": _settings_used(workdir),
    "versions": engine.versions(),
    "commands": workdir.commands,
    "data": {
      "image_shape": inputs.dataset.train.image_shape,
      "class_names": inputs.class_names,
      "labelled": inputs.labelled,
      "train": train,
      "validation": validation,
      "test": test,
      "test_sha256": job.keys["test_dataset"]["sha256"],
      "test_is_held_out": inputs.dataset.whole is not None,
    },
    "preprocessing": _preprocessing(job),
    "contents": contents(workdir),
    "subject": job.subject,
    "subject_shown_as": job.shown(job.subject),
    "saved_models": {name: job.result(name) for name in MODELS if name in done},
    "fuzz": _fuzzing(job),
    "ranking": job.result("ranking") if "ranking" in done else None,
    "models": scores,
    "gain_over_control": _gain(job, latest),
    "evaluations": [_scores(job, about) for about in made],
    "warnings": _warnings(job, scores),
    "stages": {
      name: {
        "seconds": r.seconds,
        "kernel": r.versions["kernel"],
        "versions": r.versions,
      }
      for name, r in done.items()
    },
  }
