"""The measures that a comparison takes from one run."""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from twinfuzz_jax import store
from twinfuzz_jax.report import _by_eps, _naming

Values = dict[str, float]  # By measure.

CLEAN, WHITE_BOX, TRANSFER = "Clean", "White-box", "Transfer"
BROKEN = "Origins broken"  # Its name in files. Readers see "Images broken".
TRAINING_EPS = "training_eps"  # In a run's config, if it was scored at another eps.
_OF_FUZZING = {
  "seeds_tried": "Seeds tried",
  "origins_broken": BROKEN,
  "cases": "Cases",
  "faults": "Faults",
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
  timeline: Sequence[Sequence[float]] = ()  # (seconds, mutations, images broken)


def _config(results: store.Results) -> dict[str, Any]:
  config: dict[str, Any] = {}
  for name, value in results["config"].items():
    keys = value.items() if isinstance(value, dict) else ()
    config |= {f"{name}.{key}": each for key, each in keys}
    config |= {} if isinstance(value, dict) or value is None else {name: value}
  if "threats" not in config:  # It has no effect then, and release 0.1 lacks it.
    config.pop("level", None)
  if config.get("optimizer") == "adam":  # Earlier releases lack it.
    del config["optimizer"]
  return config


def _model_values(entry: store.ModelScores) -> Values:
  transfer = {f"{TRANSFER}, {k}": v for k, v in (entry["transfer"] or {}).items()}
  worst = entry["white_box"]["worst_case"]
  white_box = {} if worst is None else {WHITE_BOX: worst}
  values = {CLEAN: entry["clean"], **transfer, **white_box}
  values |= {f"Under {n}": t["worst_case"] for n, t in entry.get("threats", {}).items()}
  if "cases" in entry and (on_cases := entry["cases"]["accuracy"]) is not None:
    values["On the cases"] = on_cases
  return values


def _model_terms(entry: store.ModelScores) -> dict[str, Any]:
  limits = [f"{name}={t['limit']:g}" for name, t in entry.get("threats", {}).items()]
  return {
    "threats": ",".join(limits) or "the ball",
    "test_size": entry["sizes"]["clean"],
    "suite": entry["suite"],
    "attack_args": zlib.crc32(json.dumps(entry["attacks"], sort_keys=True).encode()),
    "attack_size": entry["sizes"]["white_box"],
  }


def runs_of(source: str, results: store.Results) -> Iterator[Run]:
  """A run for each eps at which the directory's models were scored."""
  results = _naming.for_readers(results)
  own, fuzz = _config(results), results["fuzz"]
  timeline = [(p[0], p[1], p[4]) for p in (fuzz.get("timeline", ()) if fuzz else ())]
  by_eps = _by_eps.evaluations(results) or {own["eps"]: {}}
  # Fuzzing ran only once, so its counts must not pass for a curve over these.
  counted_at = min(by_eps, key=lambda eps: abs(eps - own["eps"]))
  for eps, scored in by_eps.items():
    counts = _own_values(results) if eps == counted_at else {}
    norm = next((e["norm"] for e in scored.values() if "norm" in e), own["norm"])
    config = own | {"eps": eps, "norm": norm}
    if list(by_eps) != [own["eps"]]:
      config[TRAINING_EPS] = own["eps"]
    shared = {"dataset": results["data"]["test_sha256"], "eps": eps, "norm": norm}
    yield Run(
      f"{source}, eps={eps:g}" if len(by_eps) > 1 else source,
      config,
      {"": counts} | {k: _model_values(e) for k, e in scored.items()},
      {"": shared} | {k: shared | _model_terms(e) for k, e in scored.items()},
      results.get("contents", ""),
      timeline if counts else (),
    )


def with_training_eps(runs: Sequence[Run]) -> list[Run]:
  """Once one run tells training's eps from evaluation's, all of them do."""
  if not any(TRAINING_EPS in run.config for run in runs):
    return list(runs)
  return [r._replace(config={TRAINING_EPS: r.config["eps"]} | r.config) for r in runs]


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


def scale(measure: str) -> int:
  """Scores are kept as fractions, and shown as percentages."""
  return 1 if is_count(measure) else 100


def in_order(measures: Iterable[str]) -> list[str]:
  """Each once, with the scores first."""
  first = (CLEAN, TRANSFER, WHITE_BOX, "")
  return sorted(
    dict.fromkeys(measures),
    key=lambda name: [name.startswith(p) for p in first].index(True),
  )


def title(measure: str) -> str:
  return "Images broken" if measure == BROKEN else measure
