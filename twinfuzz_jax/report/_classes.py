"""The page's sections on classes: which suffer most, and which get confused."""

from collections.abc import Mapping, Sequence

import numpy as np

from twinfuzz_jax import store
from twinfuzz_jax.report import _gallery, _text
from twinfuzz_jax.report._html import Markup, note, section, table, tag
from twinfuzz_jax.report._text import Results, percent

_WORST, _IN_MATRIX = 8, 10


def _worst(name: str, entry: store.ModelScores, names: Sequence[str]) -> Markup | None:
  columns = {
    "Clean": entry["per_class"],
    "Under a random change": entry.get("per_class_changed"),
    "Worst case": entry["per_class_white_box"],
  }
  # A column of zeros, as an attack leaves on a plain model, ranks no class.
  shown = {k: v for k, v in columns.items() if v and (any(v) or k == "Clean")}
  lists: list = [*shown.values()]
  known = [i for i in range(len(names)) if all(each[i] is not None for each in lists)]
  worst = sorted(known, key=lambda i: [each[i] for each in (*lists[1:], lists[0])])
  rows = [[names[i], *(percent(each[i]) for each in lists)] for i in worst[:_WORST]]
  mean = " A random change is the mean over the threats and their five levels."
  return section(
    "The classes that suffer most",
    table(["Class", *shown], rows),
    note(
      f"Of `{name}`. A class may have few images, so these figures are rough."
      + mean * bool(entry.get("per_class_changed"))
    ),
  )


def _matrix(entry: store.ModelScores, names: Sequence[str]) -> Markup | None:
  if not (pairs := [pair for pair in entry.get("confusions", ()) if pair[1] >= 0]):
    return None
  sizes, counts = entry["class_sizes"], {(label, taken): n for label, taken, n in pairs}
  often = (each for pair in sorted(pairs, key=lambda p: -p[2]) for each in pair[:2])
  is_whole = len(names) <= _IN_MATRIX
  shown = (
    range(len(names)) if is_whole else sorted([*dict.fromkeys(often)][:_IN_MATRIX])
  )

  def cell(label: int, taken: int) -> Markup:
    share = counts.get((label, taken), 0) / max(sizes[label], 1)
    if label == taken:
      share = entry["per_class"][label] or 0
    colour = "--blue" if label == taken else "--red"
    tint = f"color-mix(in srgb, var({colour}) {45 * share**0.5:.0f}%, transparent)"
    return tag("td", f"{100 * share:.0f}" if share else "", style=f"background:{tint}")

  head = tag(
    "tr", tag("td"), (tag("th", n + 1, scope="col") for n in range(len(shown)))
  )
  rows = (
    tag("tr", tag("th", f"{n} {names[i]}", scope="row"), (cell(i, j) for j in shown))
    for n, i in enumerate(shown, 1)
  )
  part = (
    ""
    if is_whole
    else f" Only the {len(shown)} most confused of {len(names):,} classes."
  )
  return section(
    "Confusion matrix",
    tag("table", tag("thead", head), tag("tbody", rows), class_="matrix"),
    note(f"On clean images. Each row is a true class, in percent of its images.{part}"),
  )


def _wrong_when_clean(
  entry: store.ModelScores, names: Sequence[str], pictures: Mapping[str, np.ndarray]
) -> Markup | None:
  if not len(pictures.get("wrong/images", ())):
    return None
  fields = ("images", "labels", "predictions", "sources")
  tiles = [
    tag(
      "figure",
      _gallery.image(image, names[label]),
      tag(
        "figcaption",
        [
          names[label],
          " taken for ",
          tag("b", [*names, "no class"][taken], class_="wrong"),
        ],
        tag("small", _gallery.source_name(str(source))),
      ),
    )
    for image, label, taken, source in zip(
      *(pictures[f"wrong/{field}"] for field in fields), strict=True
    )
  ]
  count = sum(n for *_, n in entry["confusions"])
  return section(
    "Wrong when clean",
    tag("div", tiles, class_="tiles"),
    note(f"The first {len(tiles)} of {count:,}. Some may be labelled wrongly."),
  )


def sections(
  results: Results, pictures: Mapping[str, np.ndarray]
) -> list[Markup | None]:
  if not results["models"]:
    return []
  name, names = _text.leading_model(results), results["data"]["class_names"]
  entry = results["models"][name]
  pair = tag("div", _worst(name, entry, names), _matrix(entry, names), class_="pair")
  return [pair, _wrong_when_clean(entry, names, pictures)]
