"""The page's sections on a ranking."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from twinfuzz_jax.report import _gallery, _plots
from twinfuzz_jax.report._html import Markup, note, section, table, tag
from twinfuzz_jax.report._text import Results

_ORDERS = {"ranking": "Ranking", "ceiling": "Ceiling", "random": "Random"}


def _top(results: Results, top: Mapping[str, np.ndarray]) -> Markup:
  names, cards = [*results["data"]["class_names"], "nothing"], []
  for i, row in enumerate(top["rows"]):
    predicted, label = top["predictions"][i], top.get("labels", top["predictions"])[i]
    title: list[Any] = [tag("b", names[predicted])]
    if predicted != label:
      title = [tag("b", names[predicted], class_="wrong"), f", not {names[label]}"]
    picture = _gallery.picture(top["images"][i], f"{i + 1}: index {row}")
    cards.append(
      tag(
        "figure",
        picture,
        tag("figcaption", title, tag("small", str(top["sources"][i]))),
      )
    )
  return section(
    "Look at these first",
    tag("div", cards, class_="tiles"),
    note("Each is shown with its predicted class. ranking.csv lists them all."),
  )


def _metrics(found: Mapping[str, Any]) -> list[Markup]:
  orders = [found[name] for name in _ORDERS]

  def row(name: Any, values: Any) -> list[Any]:
    return [name, *("n/a" if value is None else f"{value:.3f}" for value in values)]

  rows = [
    row(name.upper(), (each[name] for each in orders)) for name in ("apfd", "rauc")
  ]
  for sense in ("precision", "recall"):
    for i, budget in enumerate(found["budgets"]):
      name = f"{sense.capitalize()} in {budget:,}"
      rows.append(row(name, (each[sense] and each[sense][i] for each in orders)))
  series = {
    label: (found["steps"], found[name]["curve"]) for name, label in _ORDERS.items()
  }
  share = f"{found['faults']:,} of {found['inputs']:,} inputs are faults."
  return [
    section(
      "How early it finds faults",
      table(["", *_ORDERS.values()], rows),
      note(
        "Precision and recall are the two senses of FDR: the share of the first so "
        "many inputs that are faults, and the share of all faults that they hold."
      ),
    ),
    section(
      "Faults found",
      _plots.lines(series, "inputs looked at", "faults"),
      note(f"{share} {found['note'] or 'The labels were read only after ranking.'}"),
    ),
  ]


def sections(results: Results, top: Mapping[str, np.ndarray] | None) -> list[Any]:
  if not (ranking := results["ranking"]) or not ranking["inputs"]:
    return []
  parts = _metrics(ranking["metrics"]) if ranking["metrics"] else []
  if facts := ranking["facts"]:
    rows = [
      [k, f"{v:.4g}" if isinstance(v, float) else str(v)] for k, v in facts.items()
    ]
    parts.append(section("About the method", table(["", "Value"], rows)))
  return [top and _top(results, top), tag("div", parts, class_="pair")]
