"""The page's sections on how robustness falls, on rounds, and on hardening."""

from twinfuzz_jax.report import _plots, _text
from twinfuzz_jax.report._html import Markup, note, section, table, tag
from twinfuzz_jax.report._text import Results, percent

_WORST = 5


def _by_eps(results: Results) -> Markup:
  curves = {name: entry["by_eps"] for name, entry in results["models"].items()}
  series = {k: (c["eps"], [100 * v for v in c["accuracy"]]) for k, c in curves.items()}
  measure = _text.measure(results)
  return section(
    f"{measure.capitalize()} against eps",
    _plots.lines(series, "eps", f"white-box {measure}, %"),
    note(
      f"PGD-20 on the first {min(c['size'] for c in curves.values()):,} attacked "
      "images. From the run's eps on, those that the suite broke count as broken."
    ),
  )


def _broken(results: Results) -> Markup:
  scored = results["models"]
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


def _worst_classes(results: Results) -> Markup:
  name, names = _text.leading_model(results), results["data"]["class_names"]
  entry = results["models"][name]
  robust, clean = entry["per_class_white_box"], entry["per_class"]
  known = [i for i, value in enumerate(robust[: len(names)]) if value is not None]
  worst = sorted(known, key=lambda i: (robust[i], clean[i]))[:_WORST]
  rows = [[names[i], percent(clean[i]), percent(robust[i])] for i in worst]
  return section(
    "The worst classes",
    table(["Class", "Clean", "White-box"], rows, "wrap"),
    note(f"Of `{name}`. A class has few attacked images, so these figures are rough."),
  )


def _hardening(results: Results) -> Markup | None:
  made = results["saved_models"].get("hardened")
  if not made or not (checks := made["checks"]):
    return None
  epochs = [check["epochs"] for check in checks]
  series = {
    label: (epochs, [100 * check[key] for check in checks])
    for key, label in (("clean", "clean"), ("white_box", "white-box"))
  }
  return section(
    "Hardening",
    _plots.lines(series, "epochs", f"validation {_text.measure(results)}, %"),
    note(_text.hardening(results)),
  )


def _rounds(results: Results) -> list[Markup]:
  if not (rounds := results["saved_models"].get("retrained", {}).get("rounds")):
    return []
  scores = {
    key.replace("_", "-"): (range(len(rounds)), [100 * each[key] for each in rounds])
    for key in ("clean", "transfer", "white_box")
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
  parts = (_by_eps, _broken, _worst_classes) if results["models"] else ()
  return tag(
    "div", (part(results) for part in (*parts, _rounds, _hardening)), class_="pair"
  )
