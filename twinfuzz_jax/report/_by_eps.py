"""The evaluations of a directory that differ only in their eps."""

from twinfuzz_jax import store
from twinfuzz_jax.report import _text, _threat_text


def _terms(entry: store.ModelScores, usual_norm: str) -> tuple[object, ...]:
  """What two evaluations must share, to be points on one curve."""
  names = ("model", "path", "split", "suite", "attacks", "threats")
  return (
    *map(entry.get, names),
    entry["sizes"]["white_box"],
    entry.get("norm", usual_norm),
  )


def evaluations(results: store.Results) -> dict[float, dict[str, store.ModelScores]]:
  """By eps and then by model, those on the terms of that model's latest."""
  found: dict[float, dict[str, store.ModelScores]] = {}
  norm = results["config"]["norm"]
  for name, latest in results["models"].items():
    is_curve = latest["sizes"]["white_box"] and not latest.get("threats")
    every = results.get("evaluations", ()) if is_curve else ()
    alike = [e for e in every if _terms(e, norm) == _terms(latest, norm)]
    for entry in [*alike, latest]:
      found.setdefault(entry.get("eps", results["config"]["eps"]), {})[name] = entry
  return dict(sorted(found.items()))


def table(results: store.Results) -> list[list[str]]:
  """A head, and a row of white-box scores for each model; nothing for a single eps."""
  by_eps = evaluations(results)
  if sum(map(len, by_eps.values())) <= len(results["models"]):
    return []
  norm = results["evaluations"][-1].get("norm", results["config"]["norm"])
  rows = [["white-box at", *(_threat_text.ball(norm, eps) for eps in by_eps)]]
  for name in results["models"]:
    scores = (each.get(name) for each in by_eps.values())
    rows.append(
      [name, *(_text.percent(s and s["white_box"]["worst_case"]) for s in scores)]
    )
  return rows
