"""The measures that a comparison takes from one run."""

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from twinfuzz_jax import store

Values = dict[str, float]  # By measure.

CLEAN, WHITE_BOX, TRANSFER = "Clean", "White-box", "Transfer"
_OF_FUZZING = {
  "cases": "Cases",
  "faults": "Faults",
  "origins_broken": "Origins broken",
  "pairs_confused": "Pairs confused",
  "mutations": "Mutations",
  "seconds": "Seconds of fuzzing",
}


class Run(NamedTuple):
  """What a comparison needs of one `results.json`."""

  source: str
  config: dict[str, Any]  # With JSON keywords as `fuzzer_args.beta`.
  # By model, and under "" the run's own: its values, and what they were measured on.
  values: dict[str, Values]
  terms: dict[str, dict[str, Any]]
  contents: str = ""  # A hash of the weights, data and code that its flags name.

  @classmethod
  def of(cls, source: str, results: store.Results) -> "Run":
    config: dict[str, Any] = {}
    for name, value in results["config"].items():
      keys = value.items() if isinstance(value, dict) else ()
      config |= {f"{name}.{key}": each for key, each in keys}
      config |= {} if isinstance(value, dict) or value is None else {name: value}
    if "threats" not in config:  # It has no effect then, and release 0.1 lacks it.
      config.pop("level", None)
    if config.get("optimizer") == "adam":  # Earlier releases lack it.
      del config["optimizer"]
    data = {"dataset": results["data"]["test_sha256"]}
    budget = {name: config[name] for name in ("eps", "norm")}
    values, terms = {"": _own_values(results)}, {"": data | budget}
    for model, entry in results["models"].items():
      transfer = {f"{TRANSFER}, {k}": v for k, v in (entry["transfer"] or {}).items()}
      worst = entry["white_box"]["worst_case"]
      white_box = {} if worst is None else {WHITE_BOX: worst}
      values[model] = {CLEAN: entry["clean"], **transfer, **white_box}
      by_threat = entry.get("threats", {})
      values[model] |= {f"Under {n}": t["worst_case"] for n, t in by_threat.items()}
      if "cases" in entry and (on_cases := entry["cases"]["accuracy"]) is not None:
        values[model]["On the cases"] = on_cases
      limits = ",".join(f"{name}={t['limit']:g}" for name, t in by_threat.items())
      terms[model] = terms[""] | {
        "threats": limits or "the ball",
        "test_size": entry["sizes"]["clean"],
        "suite": entry["suite"],
        "attack_args": zlib.crc32(
          json.dumps(entry["attacks"], sort_keys=True).encode()
        ),
        "attack_size": entry["sizes"]["white_box"],
      }
    return cls(source, config, values, terms, results.get("contents", ""))


def _own_values(results: store.Results) -> Values:
  fuzz: Mapping[str, Any] = results["fuzz"] or {}
  found = results["ranking"] and results["ranking"]["metrics"]
  values = {title: fuzz[key] for key, title in _OF_FUZZING.items() if key in fuzz}
  for name, shares in fuzz.get("coverage", {}).items():
    values[f"Coverage, {name}"] = shares["cases"]
  if found:
    values["Fault share"] = found["fault_share"]
    values |= {k.upper(): found["ranking"][k] for k in ("rauc", "apfd")}
    tenth = np.searchsorted(found["budgets"], found["inputs"] / 10)
    values["FDR of the first tenth"] = found["ranking"]["precision"][tenth]
  return {name: value for name, value in values.items() if value is not None}


def is_count(measure: str) -> bool:
  return measure in _OF_FUZZING.values()
