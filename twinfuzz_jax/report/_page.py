"""`report.html`: one page with no scripts and no outside files."""

import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from twinfuzz_jax import store
from twinfuzz_jax.report import (
  _classes,
  _fuzzing_text,
  _gallery,
  _gate,
  _naming,
  _plots,
  _ranking,
  _remedy,
  _robustness,
  _text,
  _threats,
)
from twinfuzz_jax.report._html import Markup, bar, note, prose, section, table, tag
from twinfuzz_jax.report._text import Results, percent

_ROLES = {
  "vulnerable": "the weaker twin",
  "resistant": "the stronger twin",
  "control": "fine-tuned, no cases",
  "retrained": "fine-tuned on the cases",
  "hardened": "trained on live mutants",
}
_MAX_ROWS = 10
_STYLES = (pathlib.Path(__file__).with_name("page.css"), _plots.STYLE)


def _cell(value: float | None, interval: Sequence[float] | None) -> Any:
  if interval is None:
    return "n/a"
  span = "\N{EN DASH}".join(f"{100 * end:.1f}" for end in interval)
  return [percent(value), tag("small", span)]


def _method(results: Results) -> list[Markup]:
  entry, facts = list(results["models"].values())[-1], results["data"]
  split = "the test split"
  if facts["test_is_held_out"]:
    split = (
      "the whole set" if entry["split"] == "whole" else "a held-out fifth of the set"
    )
  attacks = ", ".join(attack["name"] for attack in entry["attacks"]) or "by a search"
  notes = [
    f"Clean: {entry['sizes']['clean']:,} images of {split}. Small figures are 95% "
    "intervals for the sampling of images; they leave out the spread between seeds.",
  ]
  if not entry["sizes"]["white_box"]:
    return [note(notes[0])]
  notes.append(
    f"White-box: the first {entry['sizes']['white_box']:,} of them, attacked afresh on "
    f"each model ({attacks}). An image counts only if it withstands every attack. This "
    "is the robustness figure, and a stronger attack could only lower it. An image is "
    "broken if it is right when clean and wrong under attack."
  )
  if frozen := entry["transfer_set"]:
    notes.append(
      f"Transfer: {frozen['size']:,} images attacked once on {_text.frozen_on(entry)} "
      "and frozen. The fuzzing papers call this robust accuracy, but it says little "
      "about a new attack."
      + "".join(
        f" {name} is not held to the budget; its median distance is "
        f"{frozen['median_distance'][name]:.3g}."
        for name in frozen["unprojected"]
      )
    )
  else:
    notes.append(f"Transfer: {entry['transfer_reason']}")
  return [note(text) for text in notes]


def _scores(results: Results) -> Markup | None:
  scored = results["models"]
  if all(entry["suite"] == "scan" for entry in scored.values()):
    return None
  names = list(dict.fromkeys(k for e in scored.values() for k in e["transfer"] or ()))
  on_cases = any("cases" in entry for entry in scored.values())
  rows = []
  for name, entry in scored.items():
    intervals, transfer = entry["intervals"], entry["transfer"] or {}
    row = [
      [_text.row_name(results, name), tag("small", entry["path"] or _ROLES.get(name))],
      _text.images_broken(entry),
      _cell(entry["clean"], intervals["clean"]),
      tag(
        "b",
        _cell(entry["white_box"]["worst_case"], intervals["white_box"]["worst_case"]),
      ),
      *(
        _cell(transfer.get(k), (intervals["transfer"] or {}).get(k))
        for k in names or [""]
      ),
    ]
    if on_cases:
      cases = entry.get("cases")
      accuracy, size = (cases["accuracy"], cases["size"]) if cases else (None, 0)
      row.append([percent(accuracy), tag("small", f"of {size:,}")])
    rows.append(row)
  if gain := results["gain_over_control"]:
    gains: list[store.Difference | None] = [
      None,
      gain["clean"],
      gain["white_box"]["worst_case"],
    ]
    gains += [(gain["transfer"] or {}).get(k) for k in names]
    cells = [
      g
      and [
        f"{100 * g['difference']:+.1f}",
        tag("small", " to ".join(f"{100 * e:+.1f}" for e in g["interval"])),
      ]
      for g in gains
    ]
    rows.append(
      [["what the cases added", tag("small", "points, image by image")], *cells]
    )
  head: list[Any] = ["Model", "Images broken", "Clean", "White-box"]
  head += [["Transfer", tag("small", k)] for k in names or [""]]
  title = f"Scores: {_text.measure(results)}"
  return section(
    title,
    table(head + ["Cases"] * on_cases, rows),
    _method(results),
    _by_class(results),
  )


def _by_class(results: Results) -> Markup:
  scored, names = results["models"], results["data"]["class_names"]
  columns = [entry["per_class"] for entry in scored.values()]
  rows = [
    [name, *(percent(column[i] if i < len(column) else None) for column in columns)]
    for i, name in enumerate(names)
    if i < len(columns[-1]) and columns[-1][i] is not None
  ]
  summary = tag("summary", f"Clean {_text.measure(results)} by class")
  return tag("details", summary, table(["Class", *scored], rows))


def _over_time(fuzz: store.Fuzzing) -> Markup | None:
  if not fuzz["timeline"]:
    return None
  seconds, *_, broken = zip((0,) * 5, *fuzz["timeline"], strict=True)
  series = {fuzz["fuzzer"]: (seconds, broken)}
  return section(
    "Images broken over time",
    _plots.lines(series, "seconds of fuzzing", "distinct images broken"),
    note(
      f"{fuzz['cases']:,} cases and {fuzz['faults']:,} faults, from "
      f"{fuzz['mutations']:,} mutations in {fuzz['steps']:,} step(s) and "
      f"{fuzz['seconds']:.1f} s, after {fuzz['seed_seconds']:.1f} s to make seeds and "
      f"{fuzz['compile_seconds']:.1f} s to compile. It stopped because "
      f"{_fuzzing_text.STOPPED[fuzz['stopped_by']]}."
    ),
  )


def _confusions(fuzz: store.Fuzzing, names: Sequence[str]) -> Markup | None:
  if not (pairs := fuzz["confusions"]):
    return None
  rows = [
    [
      f"{names[label]} \N{RIGHTWARDS ARROW} {names[taken]}",
      f"{n:,}",
      bar(n / pairs[0][2]),
    ]
    for label, taken, n in pairs[:_MAX_ROWS]
  ]
  return section(
    "Classes that get confused",
    table(["Label \N{RIGHTWARDS ARROW} prediction", "Faults", ""], rows),
    note(
      f"The {len(rows)} most frequent of {len(pairs):,} pairs, leaving out origins "
      "that were misclassified already."
    ),
  )


def _filters(fuzz: store.Fuzzing) -> Markup:
  def funnel(start: str, removed: Mapping[str, int], end: str, left: int) -> Markup:
    total = sum(removed.values()) + left
    rows: list[Any] = [[start, f"{total:,}", bar(1.0 if total else 0.0)]]
    for name, count in removed.items():
      why = _fuzzing_text.REMOVED.get(name, "")
      if (threshold := fuzz["thresholds"].get(name, 1)) not in (0, 1):
        why = f"{why} (below {threshold:.3g})".strip()
      if count or name in fuzz["remedies"]:
        minus = f"\N{MINUS SIGN}{count:,}" if count else "0"
        rows.append([[name, tag("small", why)], minus, bar(count / max(total, 1))])
    rows.append([tag("b", end), tag("b", f"{left:,}"), bar(left / max(total, 1))])
    return table(["", "Inputs", ""], rows)

  return section(
    "What each filter removed",
    tag(
      "div",
      funnel("Candidates", fuzz["candidates_removed"], "Seeds", fuzz["seeds"]),
      funnel("Judged in the loop", fuzz["mutants_removed"], "Cases", fuzz["cases"]),
      class_="pair",
    ),
  )


def _coverage(fuzz: store.Fuzzing) -> Markup | None:
  if "coverage" not in fuzz:
    return None
  rows = [
    [name.upper(), percent(shares["origins"]), percent(shares["cases"])]
    for name, shares in fuzz["coverage"].items()
  ]
  return section("Coverage", table(["Criterion", "Their origins", "The cases"], rows))


def _fuzzing(results: Results, finds: Mapping[str, np.ndarray] | None) -> list[Any]:
  if not (fuzz := results["fuzz"]):
    return []
  names, gallery = results["data"]["class_names"], None
  if finds and len(finds["labels"]):
    gallery = section(
      "Finds",
      _gallery.render(finds, names, certain=fuzz["bounded"]),
      note(
        f"Predictions are those of `{fuzz['subject']}`. In a difference, mid-grey is "
        "no change. faults.csv lists every fault, and cases.npz holds the exact images."
      ),
    )
  pair = tag(
    "div", _over_time(fuzz), _confusions(fuzz, names), _coverage(fuzz), class_="pair"
  )
  return [gallery, pair, _filters(fuzz)]


def _mend(results: Results) -> Markup | None:
  name = _text.leading_model(results) if results["models"] else None
  if not name or results["models"][name]["suite"] != "scan":
    return None
  if not (command := _remedy.command(results, name)):
    return None
  return section(
    "How to mend it",
    tag("pre", command),
    note(
      "That trains on these changes, and saves the model in its own format. Then "
      "`twinfuzz evaluate`, with this scan's folder as --baseline, checks that "
      "nothing fell."
    ),
  )


def _settings_used(results: Results) -> dict[str, Any]:
  config = results["config"]
  unset: tuple[Any, ...] = ({}, [])
  names = results.get("settings_used", config)
  return {name: config[name] for name in names if config[name] not in unset}


def _repeat(results: Results) -> Markup:
  def listing(title: str, values: Mapping[str, Any]) -> Markup:
    rows = [[k, str(v)] for k, v in values.items() if v is not None]
    return tag("details", tag("summary", title), table(["Name", "Value"], rows))

  shown = ("twinfuzz_jax", "source", "jax", "backend")
  makers = {
    name: ", ".join(f"{k} {v}" for k, v in stage["versions"].items() if k in shown)
    for name, stage in results["stages"].items()
  }
  return section(
    "Repeat this run",
    tag("pre", "\n".join(_text.commands(results))),
    note("flags.cfg holds the same settings, for --flagfile."),
    listing("Settings that its stages used", _settings_used(results)),
    listing("Versions", results["versions"]),
    listing("Versions that made each stage", makers),
  )


def document(title: str, *children: Any) -> str:
  head = tag(
    "head",
    tag("meta", charset="utf-8"),
    tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
    tag("title", f"twinfuzz: {title}"),
    tag("style", (Markup(sheet.read_text()) for sheet in _STYLES)),
  )
  body = tag("body", tag("main", children))
  return "<!doctype html>\n" + tag("html", head, body, lang="en") + "\n"


def render(
  results: Results,
  finds: Mapping[str, np.ndarray] | None,
  top: Mapping[str, np.ndarray] | None,
  shown: Mapping[str, np.ndarray] | None = None,
) -> str:
  """`finds` are fuzzing's pictures, `top` a ranking's, and `shown` a score's."""
  results, config = _naming.for_readers(results), results["config"]
  given = results["models"].get("model")
  names = (
    (given and given["path"]) or config["black_box"] or config["model"],
    config["dataset"],
  )
  model, dataset = (pathlib.PurePath(name).name for name in names)
  dataset = "the Fashion-MNIST sample" if config["dataset"] == "sample" else dataset
  title = f"{model} on {dataset}"
  budget = _text.threats(results)
  opening, *others = _gate.verdict(results) + _text.verdict(results)
  first, *rest = re.split(r"(?<=\.) (?=[A-Z])", opening, maxsplit=1) + others
  return document(
    title,
    tag("h1", title),
    note(f"twinfuzz report, {budget}, seed {config['seed']}"),
    tag(
      "div",
      tag("p", prose(first), class_="lead"),
      (tag("p", prose(t)) for t in rest),
      class_="verdict",
    ),
    (tag("p", prose(text), class_="warning") for text in results["warnings"]),
    _gate.section(results),
    _scores(results),
    _threats.sections(results, shown or {}),
    _robustness.sections(results),
    _classes.sections(results, shown or {}),
    _mend(results),
    _ranking.sections(results, top),
    _fuzzing(results, finds),
    _repeat(results),
  )
