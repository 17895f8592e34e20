"""Assembles `results.json` from a directory's finished stages."""

import functools
import importlib.metadata
import platform
from typing import Any

import jax
import numpy as np

import twinfuzz_jax
from twinfuzz_jax import _sources, evaluation, kernels, store
from twinfuzz_jax.pipeline.engine import _fingerprints
from twinfuzz_jax.pipeline.engine._job import (
  CONTROL,
  GIVEN,
  HARDENED,
  MODELS,
  RETRAINED,
  Job,
)
from twinfuzz_jax.pipeline.settings import _settings
from twinfuzz_jax.pipeline.stages._scoring import unpack

NO_TRANSFER = (
  "A lone model has no earlier model to freeze attacks on. Give one as --vulnerable."
)
_OF_FUZZING = {"prepare": "prepared", "coverage": "coverage", "export": "exported"}
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "dm-pix", "numpy")
_NAMING_CONTENTS = (
  *("dataset", "model", "vulnerable", "cases", "seed_cases", "black_box"),
  *("fuzzer", "fuzzer_args", "seed_attack", "hardener", "select", "method"),
)
# Defaults that depend on the data or the model; a finished stage knows their values.
RESOLVED = (
  *("learning_rate", "harden_learning_rate"),
  *("num_cases", "max_mutations", "batch_size", "attack_size"),
)


def versions() -> dict[str, Any]:
  return {
    "twinfuzz_jax": twinfuzz_jax.__version__,
    "source": _sources.of_this_package(),
    "python": platform.python_version(),
    **{name: importlib.metadata.version(name) for name in _LIBRARIES},
    "backend": jax.default_backend(),
    "devices": jax.device_count(),
    "processes": jax.process_count(),
    "kernel": kernels.kernel_path(),
  }


def config(job: Job, settings: _settings.Settings) -> dict[str, Any]:
  """Every setting that bears on the results."""
  names = [name for name in _settings.FLAGS if name not in _settings.PASSING]
  values = {name: getattr(settings, name) for name in names}
  return values | {"eps": job.inputs.budget.eps}


def sizes(job: Job) -> dict[str, int]:
  """How many images are trained, validated and tested on."""
  inputs, dataset = job.inputs, job.inputs.dataset
  if job.split == "whole" and dataset.whole is not None:
    return {"train": 0, "validation": 0, "test": len(dataset.whole)}
  train, validation = len(inputs.stored_split("train")), len(inputs.validation)
  return {"train": train, "validation": validation, "test": len(dataset.test)}


def contents(workdir: store.Workdir) -> str:
  """A hash of the weights, data and plug-ins, which their names do not tell."""
  keys = [record.key for record in workdir.stages.values()]
  found = {name: key[name] for key in keys for name in _NAMING_CONTENTS if name in key}
  latest = {about["model"]: about for about in workdir.evaluations}
  if latest.get(GIVEN, {}).get("path"):  # Its stage is named by its fingerprint.
    found["visitor"] = latest[GIVEN]["stages"]["score"].split("/")[1]
  return _fingerprints.hashed(found)["sha256"]


def _outcomes(job: Job, stages: dict[str, str]) -> dict[str, Any]:
  """An evaluation's per-image outcomes, nested as its scores are."""
  score = job.workdir.stages[stages["score"]].result
  white_box = {name: unpack(bits) for name, bits in score["white_box"].items()}
  transfer = None
  if "transfer" in stages:
    found = job.workdir.stages[stages["transfer"]].result
    transfer = {name: unpack(bits) for name, bits in found.items()}
  worst = functools.reduce(np.logical_and, white_box.values())
  return {
    "clean": unpack(score["clean"]),
    "transfer": transfer,
    "white_box": {"worst_case": worst, **white_box},
  }


def _each(function: Any, first: Any, *rest: Any) -> Any:
  """`jax.tree.map` that keeps the order of keys."""
  if isinstance(first, dict):
    return {k: _each(function, first[k], *(r[k] for r in rest)) for k in first}
  return None if first is None else function(first, *rest)


def _scores(job: Job, about: dict[str, Any]) -> dict[str, Any]:
  stages = {
    kind: job.workdir.stages[name].result for kind, name in about["stages"].items()
  }
  outcomes, score = _outcomes(job, about["stages"]), stages["score"]
  entry = _each(lambda right: evaluation.Accuracy.of(right).value, outcomes) | {
    "intervals": _each(lambda right: evaluation.Accuracy.of(right).interval, outcomes),
    "sizes": {
      "clean": len(outcomes["clean"]),
      "transfer": stages["frozen"]["size"] if "frozen" in stages else None,
      "white_box": len(outcomes["white_box"]["worst_case"]),
    },
    **{k: v for k, v in score.items() if k not in outcomes},
    "transfer_set": stages.get("frozen"),
    **{k: about[k] for k in ("model", "suite", "split", "path")},
  }
  if entry["transfer"] is None:
    entry["transfer_reason"] = NO_TRANSFER
  if cases := stages.get("cases"):
    accuracy = cases["correct"] / cases["size"] if cases["size"] else None
    entry["cases"] = cases | {"accuracy": accuracy}
  return entry


def _gain(job: Job, latest: dict[str, dict[str, Any]]) -> Any:
  """Retrained minus control, image by image, if both began and were scored alike."""
  if not latest.keys() >= {RETRAINED, CONTROL}:
    return None
  pair = [latest[name]["stages"] for name in (RETRAINED, CONTROL)]
  made = (job.workdir.stages[name].result for name in (RETRAINED, CONTROL))
  starts = {(each["start"], each["tunings"]) for each in made}
  if len(starts) > 1 or pair[0].get("frozen") != pair[1].get("frozen"):
    return None

  def difference(a: np.ndarray, b: np.ndarray) -> dict[str, Any]:
    value, *interval = evaluation.paired_difference(a, b)
    return {"difference": value, "interval": interval}

  return _each(difference, *(_outcomes(job, stages) for stages in pair))


def _warnings(records: dict[str, Any], scores: dict[str, Any]) -> list[str]:
  found = [
    f"About `{k}`: {w}" for k, entry in scores.items() for w in entry["warnings"]
  ]
  frozen = (entry["transfer_set"] or {} for entry in scores.values())
  found += [f"In the transfer set: {w}" for s in frozen for w in s.get("warnings", ())]
  if "fuzz" in records:
    found += [f"In fuzzing: {w}" for w in records["fuzz"].result.get("warnings", ())]
  if HARDENED in records and records[HARDENED].result["collapsed"]:
    found.append(
      "Robustness collapsed during hardening, and the best checkpoint was kept. Lower "
      """--harden_learning_rate or --eps, or use --hardener_args='{"steps": 8}'."""
    )
  return found


def assemble(job: Job) -> dict[str, Any]:
  inputs, workdir = job.inputs, job.workdir
  records, dataset = workdir.stages, inputs.dataset
  made = [
    about
    for about in workdir.evaluations
    if all(stage in records for stage in about["stages"].values())
  ]
  latest = {about["model"]: about for about in made}
  if job.subject != GIVEN and not latest.get(GIVEN, {}).get("path"):
    latest.pop(GIVEN, None)  # It has since become one of the twins.
  order = [*MODELS, GIVEN] if job.subject != GIVEN else [MODELS[0], GIVEN, *MODELS[1:]]
  scores = {name: _scores(job, latest[name]) for name in order if name in latest}
  resolved = {n: r.key[n] for r in records.values() for n in RESOLVED if n in r.key}

  fuzz = records["fuzz"].result if "fuzz" in records else None
  for stage, name in _OF_FUZZING.items():
    if fuzz and stage in records:
      fuzz = fuzz | {name: records[stage].result}
  warnings = inputs.warnings + _warnings(records, scores)
  return {
    "format_version": store.FORMAT_VERSION,
    "config": config(job, job.settings) | resolved,
    "versions": versions(),
    "commands": workdir.commands,
    "data": {
      "image_shape": dataset.train.image_shape,
      "class_names": inputs.class_names,
      "labelled": inputs.labelled,
      **sizes(job),
      "test_sha256": job.facts["test_dataset"]["sha256"],
      "test_is_held_out": dataset.whole is not None,
    },
    "contents": contents(workdir),
    "subject": job.subject,
    "saved_models": {name: records[name].result for name in MODELS if name in records},
    "fuzz": fuzz,
    "ranking": records["ranking"].result if "ranking" in records else None,
    "models": scores,
    "gain_over_control": _gain(job, latest),
    "evaluations": [_scores(job, about) for about in made],
    "warnings": list(dict.fromkeys(warnings)),
    "stages": {
      n: {"seconds": r.seconds, "kernel": r.versions["kernel"], "versions": r.versions}
      for n, r in records.items()
    },
  }
