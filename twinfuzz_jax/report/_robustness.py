"""The page's sections on how robustness falls, on rounds, and on hardening."""

from typing import Any

from twinfuzz_jax.report import _by_eps, _hardening_text, _plots, _text
from twinfuzz_jax.report._html import Markup, note, section, table, tag
from twinfuzz_jax.report._text import Results


def _breaking_eps(results: Results) -> Markup | None:
  scored = {name: entry for name, entry in results["models"].items() if entry["by_eps"]}
  series = {}
  for name, entry in scored.items():
    curve: Any = entry["by_eps"]
    eps, accuracy = curve["eps"], [100 * value for value in curve["accuracy"]]
    # The run's own eps may lie far beyond the rest, and would squeeze the curve.
    end = -1 if len(eps) > 2 and eps[-1] > 2 * eps[-2] else None
    series[name] = eps[:end], accuracy[:end]
  if not series:
    return None
  measure = _text.measure(results)
  medians = [[name, _text.breaking_eps(entry)] for name, entry in scored.items()]
  return section(
    f"{measure.capitalize()} against eps",
    _plots.lines(series, "eps", f"white-box {measure}, %"),
    table(["Model", "Median breaking eps"], medians),
    note(
      "From the smallest eps at which a search broke each attacked image. From the "
      "run's eps on, those that the suite broke count as broken."
    ),
  )


def _at_each_eps(results: Results) -> Markup | None:
  if not (rows := _by_eps.table(results)):
    return None
  title = f"White-box {_text.measure(results)} at each eps"
  suite = results["evaluations"][-1]["suite"]
  about = note(f"Each figure is an evaluation of its own, with the suite {suite}.")
  return section(title, table(rows[0], rows[1:]), about)


def _broken(results: Results) -> Markup | None:
  attacked = ((k, e) for k, e in results["models"].items() if e["suite"] != "scan")
  if not (scored := {k: e for k, e in attacked if e["broken"]}):
    return None
  names = list(dict.fromkeys(k for entry in scored.values() for k in entry["broken"]))
  rows = [
    [k, *(f"{e['broken'][k]:,}" if k in e["broken"] else "" for e in scored.values())]
    for k in names
  ]
  rows[0][0] = "wrong when clean"
  left = (e["sizes"]["white_box"] - sum(e["broken"].values()) for e in scored.values())
  return section(
    "What each attack broke",
    table(["Images", *scored], [*rows, ["still standing", *(f"{n:,}" for n in left)]]),
    note("An image counts for the first attack that broke it, from top to bottom."),
  )


def _hardening(results: Results) -> Markup | None:
  made = results["saved_models"].get("hardened")
  if not made or not (checks := made["checks"]):
    return None
  epochs = [check["epochs"] for check in checks]
  series = {
    "clean": (epochs, [100 * check["clean"] for check in checks]),
    "white-box": (epochs, [100 * check["white_box"] for check in checks]),
  }
  return section(
    "Hardening",
    _plots.lines(series, "epochs", f"validation {_text.measure(results)}, %"),
    note(_hardening_text.summary(results, _text.measure(results))),
    note(
      "The other checkpoints had a lighter attack, so their scores may be too high."
    ),
  )


def _rounds(results: Results) -> list[Markup]:
  if not (rounds := results["saved_models"].get("retrained", {}).get("rounds")):
    return []
  columns = zip(
    *((r["clean"], r["transfer"], r["white_box"]) for r in rounds), strict=True
  )
  scores = {
    name: (range(len(rounds)), [100 * value for value in column])
    for name, column in zip(("clean", "transfer", "white-box"), columns, strict=True)
  }
  label = f"validation {_text.measure(results)}, %"
  parts = [
    section(
      "Scores by round",
      _plots.lines(scores, "round", label),
      note(f"{_text.rounds(results)} Transfer is that of the worst attack."),
    )
  ]
  spread = {
    f"round {i}": (fol, [100 * j / (len(fol) - 1) for j in range(len(fol))])
    for i, each in enumerate(rounds)
    if (fol := each.get("fol"))
  }
  if spread:
    plot = _plots.lines(spread, "FOL", "cases at or below it, %")
    about = note("Of each round's cases, on the model that it began with.")
    parts.append(section("FOL by round", plot, about))
  return parts


def sections(results: Results) -> Markup:
  parts = (_at_each_eps, _breaking_eps, _broken) if results["models"] else ()
  return tag(
    "div", (part(results) for part in (*parts, _rounds, _hardening)), class_="pair"
  )
