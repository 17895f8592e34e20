"""The table of what `repair.py` measured."""

from experiments.papers import measures

METHODS = {
  "resistant": "None: the model that all start from",
  "control": "Retraining on no cases",
  "none": "Unmutated attacks",
  "twinfuzz": "`twinfuzz`'s cases",
  "twinfuzz, clean": "`twinfuzz`'s cases, from clean images",
  "hunt": "`hunt`'s cases",
  "twinfuzz, threats": "`twinfuzz`'s cases, under threats",
  "noise, threats": "`noise`'s cases, under threats",
  "harden": "`harden`",
  "harden, camera": "`harden --threats=camera`",
}
_COLUMNS = {
  "Clean": ("fashion_mnist", "Clean"),
  "Transfer, BIM": ("fashion_mnist", "Transfer, bim"),
  "Fresh attack": ("fashion_mnist", "White-box"),
  "`camera`": ("fashion_mnist", "Under camera"),
  "PACS's sketches": ("pacs", "Clean"),
}


def _cell(label: str, dataset: str, measure: str) -> str:
  found = measures.estimate(
    "repair", dataset, lambda scores: scores(measure, "", label=label), limits=(0, 1)
  )
  return found.text(100, 1) if found else "not run"


def table() -> list[str]:
  lines = [f"| Repair | {' | '.join(_COLUMNS)} |", "|---|" + "--:|" * len(_COLUMNS)]
  for label, name in METHODS.items():
    cells = (_cell(label, *column) for column in _COLUMNS.values())
    lines.append(f"| {name} | {' | '.join(cells)} |")
  return lines
