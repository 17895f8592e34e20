"""What a command prints at its end: the closing tables and the verdict."""

from collections.abc import Sequence

from twinfuzz_jax.report import _by_eps, _gate, _naming, _remedy, _threat_text
from twinfuzz_jax.report._text import (
  images_broken,
  leading_model,
  measure,
  percent,
  row_name,
  verdict,
)
from twinfuzz_jax.store import Results


def _aligned(rows: Sequence[Sequence[str]]) -> tuple[list[str], list[int]]:
  """A table's lines, and the widths of its columns."""
  widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
  lines = [
    row[0].ljust(widths[0]) + "".join(map(str.rjust, row[1:], widths[1:]))
    for row in rows
  ]
  return lines, widths


def _table(results: Results) -> list[str]:
  scored = results["models"]
  names = list(dict.fromkeys(k for e in scored.values() for k in e["transfer"] or ()))
  on_cases = any("cases" in entry for entry in scored.values())
  head = ["", "images broken", "clean", *(names or ["transfer"]), "white-box"]
  rows = [head + ["cases"] * on_cases] + [
    [
      row_name(results, name),
      images_broken(entry),
      percent(entry["clean"]),
      *(percent((entry["transfer"] or {}).get(k)) for k in names or [""]),
      percent(entry["white_box"]["worst_case"]),
      *[percent(entry["cases"]["accuracy"] if "cases" in entry else None)] * on_cases,
    ]
    for name, entry in scored.items()
  ]
  table, widths = _aligned(rows)
  if names:
    title = " transfer ".center(sum(widths[3 : 3 + len(names)]) - 2, "-")
    table.insert(0, " " * (sum(widths[:3]) + 2) + title)
  entry = list(scored.values())[-1]
  return [
    *table,
    f"{measure(results).capitalize()} on {entry['sizes']['clean']:,} clean and "
    f"{entry['sizes']['white_box']:,} attacked images, suite {entry['suite']}.\n",
  ]


def summary(results: Results) -> str:
  """The closing tables and the verdict."""
  results = _naming.for_readers(results)
  if not results["models"]:
    return "\n".join(["", *verdict(results)])
  name = leading_model(results)
  entry, tables, mend = results["models"][name], [], []
  if entry.get("threats"):
    tables += [*_aligned(_threat_text.table(entry))[0], ""]
  if entry["suite"] != "scan" or len(results["models"]) > 1:
    tables += _table(results)
  if rows := _by_eps.table(results):
    tables += [*_aligned(rows)[0], ""]
  if entry["suite"] == "scan" and (command := _remedy.command(results, name)):
    mend.append(f"To mend it: {command}")
  lines = ["", *tables, *verdict(results), *mend]
  if compared := results.get("baseline"):
    lines += ["", *_aligned(_gate.table(compared))[0], "", *_gate.newly_wrong(compared)]
  return "\n".join([*lines, *_gate.verdict(results)])
