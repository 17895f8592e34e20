"""The page's sections on threats: accuracy by level, and the mildest faults."""

from collections.abc import Mapping

import numpy as np

from twinfuzz_jax import store
from twinfuzz_jax.report import _gallery, _text, _threat_text
from twinfuzz_jax.report._html import Markup, note, section, table, tag
from twinfuzz_jax.report._text import Results, percent

Pictures = Mapping[str, np.ndarray]


def _setting(severity: float | None) -> str:
  return "\N{INFINITY}" if severity is None else f"{severity:.3g}"


def _strip(name: str, found: store.ThreatScores, images: np.ndarray | None) -> Markup:
  tiles = [
    tag(
      "div",
      None if images is None else _gallery.image(images[i], f"{name}, level {i}"),
      tag("b", percent(accuracy)),
      tag("small", _setting(severity)),
    )
    for i, (severity, accuracy) in enumerate(
      zip(found["levels"], found["by_level"], strict=True)
    )
  ]
  search = f"up to {found['draws']} draws" if found["draws"] else "an attack"
  return tag(
    "div",
    tag("h3", f"Under {_threat_text.describe(name, found['limit'], found['unit'])}"),
    tag("div", tiles, class_="strip"),
    note(
      f"Worst case {percent(found['worst_case'])}, from {search} on each of "
      f"{found['images']:,} images."
    ),
  )


def _by_level(results: Results, pictures: Pictures) -> Markup | None:
  name = _text.leading_model(results)
  if not (by_threat := results["models"][name].get("threats")):
    return None
  strips = {
    threat: _strip(threat, found, pictures.get(f"strip/{i}"))
    for i, (threat, found) in enumerate(by_threat.items())
  }
  order = sorted(by_threat, key=lambda threat: _threat_text.fall(by_threat[threat]))
  measure = _text.measure(results)
  return section(
    f"{measure.capitalize()} by threat and level",
    note(
      f"Each strip shows one of the images at levels 0 to 5, with the {measure} of "
      f"`{name}` under one random change of that strength, and its severity. Lengths "
      "are in the model's input pixels, not the sensor's. The worst case is a search "
      "within the limit; under noise, it falls further with every draw."
    ),
    tag("div", (strips[threat] for threat in reversed(order)), class_="pair"),
  )


def _by_model(results: Results) -> Markup | None:
  scored = {
    _text.row_name(results, name): found
    for name, entry in results["models"].items()
    if (found := entry.get("threats"))
  }
  if len(scored) < 2:
    return None

  def cell(found: store.ThreatScores | None) -> object:
    return found and [
      percent(found["at_limit"]),
      tag("small", percent(found["worst_case"])),
    ]

  names = dict.fromkeys(name for found in scored.values() for name in found)
  rows = [
    [name, *(cell(found.get(name)) for found in scored.values())] for name in names
  ]
  return section(
    "Each model under each threat",
    table(["Threat", *scored], rows),
    note("Under one random change at the limit; and in small figures, the worst case."),
  )


def _mildest(results: Results, pictures: Pictures) -> Markup | None:
  if "mild/images" not in pictures:
    return None
  names, cards = (*results["data"]["class_names"], "no class"), []
  fields = ("origins", "images", "words", "labels", "predictions", "sources")
  for origin, image, words, label, taken, source in zip(
    *(pictures[f"mild/{field}"] for field in fields), strict=True
  ):
    pair = (_gallery.picture(origin, "original"), _gallery.picture(image, str(words)))
    title = [
      tag("b", names[label]),
      " taken for ",
      tag("b", names[taken], class_="wrong"),
    ]
    caption = tag("figcaption", title, tag("small", _gallery.source_name(str(source))))
    cards.append(tag("figure", tag("div", pair, class_="duo"), caption))
  is_scan = results["models"][_text.leading_model(results)]["suite"] == "scan"
  files = " breaking_points.csv lists them all, and breaking_points/ has PNG files."
  return section(
    "The mildest faults",
    tag("div", cards, class_="cards"),
    note(
      "The mildest change found for each threat; a milder one may exist. Check that "
      f"the label still holds.{files * is_scan}"
    ),
  )


def sections(results: Results, pictures: Pictures) -> list[Markup | None]:
  if not results["models"]:
    return []
  return [_by_level(results, pictures), _by_model(results), _mildest(results, pictures)]
