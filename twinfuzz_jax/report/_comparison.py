"""A comparison as a page, as Markdown and LaTeX tables, and as records for CSV."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from twinfuzz_jax.report import _html, _page, _runs
from twinfuzz_jax.report._comparison_plots import Plots
from twinfuzz_jax.report._estimate import Estimate
from twinfuzz_jax.report._html import tag
from twinfuzz_jax.report._pooling import Group

_METHOD = (
  "Means over seeds, with Student's 95% interval. It is written out where it is cut "
  "off at the end of the scale. A single seed has none, and nor have seeds that all "
  "agree. Differences are taken seed by seed. Scores and shares are percentages."
)
_SCORES = (
  "Transfer accuracy is on attacks frozen on an earlier model. White-box accuracy is "
  "under a fresh attack, and is the robustness figure."
)
_LATEX_COLUMNS = 4
_LATEX = {
  **{c: f"\\{c}" for c in "#$%&_{}"},
  **{c: f"{{{c}}}" for c in "[*"},  # After a row's end, they would be its options.
  **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
  **{
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
  },
  **{"\N{PLUS-MINUS SIGN}": r"$\pm$", "\n": " ", "\t": " "},
}
_LATIN = "ÀÁÂÃÄÅÆÇÈÉÊËÌÍÎÏÑÒÓÔÕÖØÙÚÛÜÝßàáâãäåæçèéêëìíîïñòóôõöøùúûüýÿ"  # In every font.


class _Table(NamedTuple):
  title: str
  head: list[str]
  rows: list[list[str]]


def _cell(measure: str, found: Estimate | None, sign: str) -> str:
  if found is None:
    return ""
  digits = 0 if _runs.is_count(measure) and "Seconds" not in measure else 1
  return found.text(_runs.scale(measure), digits, sign)


def _tables(group: Group) -> Iterator[_Table]:
  kinds = {"Means": group.means, f"Difference from {group.control}": group.differences}
  for (kind, table), sign in zip(kinds.items(), "-+", strict=True):
    if table:
      rows = [
        [_runs.title(name), *(_cell(name, c.get(name), sign) for c in table.values())]
        for name in _runs.in_order(name for c in table.values() for name in c)
      ]
      counts = (sorted({e.seeds for e in column.values()}) for column in table.values())
      rows.append(["Runs pooled", *(" or ".join(map(str, each)) for each in counts)])
      yield _Table(": ".join(filter(None, (group.title, kind))), ["", *table], rows)


def comparison_markdown(groups: Sequence[Group]) -> str:
  def text(words: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(words.split()))

  def line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(text, cells))} |"

  parts = []
  for table in (table for group in groups for table in _tables(group)):
    rule = "|---|" + "--:|" * (len(table.head) - 1)
    parts.append(f"**{text(table.title)}**")
    parts.append("\n".join([line(table.head), rule, *map(line, table.rows)]))
  return "\n\n".join([*parts, _METHOD]) + "\n"


def _page_wide(table: _Table) -> Iterator[_Table]:
  """A table in parts, since LaTeX lets a wide one run off the page."""
  for start in range(1, len(table.head), _LATEX_COLUMNS):
    head, *rows = (
      [row[0], *row[start : start + _LATEX_COLUMNS]]
      for row in (table.head, *table.rows)
    )
    title = table.title + ", continued" * (start > 1)
    yield _Table(title, head, [row for row in rows if any(row[1:])])


def comparison_latex(groups: Sequence[Group]) -> str:
  """Tables to `\\input`. They need no package."""

  def text(words: str) -> str:
    known = (
      c if " " <= c <= "~" or c in _LATIN or c in _LATEX else f"U+{ord(c):04X}"
      for c in words
    )
    return "".join(_LATEX.get(c, c) for c in known).replace("--", "-{}-")

  def line(cells: Sequence[str]) -> str:
    signed = (re.sub(r"^-(?=\d)", "$-$", text(cell)) for cell in cells)
    return f"{' & '.join(signed)} \\\\"

  lines = []
  for table in (part for g in groups for t in _tables(g) for part in _page_wide(t)):
    lines += [r"\begin{table}[htbp]", r"\centering\small"]
    lines.append(rf"\caption{{{text(f'{table.title}. {_METHOD}')}}}")
    lines.append(rf"\begin{{tabular}}{{l{'r' * (len(table.head) - 1)}}}")
    lines += [r"\hline", line(table.head), r"\hline", *map(line, table.rows), r"\hline"]
    lines += [r"\end{tabular}", r"\end{table}", ""]
  return "\n".join(lines)


def comparison_records(groups: Sequence[Group]) -> Iterator[list[Any]]:
  """A header, then a row for each estimate. Scores are fractions."""
  yield ["group", "column", "control", "measure", "mean", "low", "high", "seeds"]
  for group in groups:
    for control, table in (("", group.means), (group.control, group.differences)):
      for name, column in table.items():
        for measure, found in column.items():
          ends = found.interval or ("", "")
          yield [group.title, name, control, measure, found.mean, *ends, found.seeds]


def comparison_page(
  groups: Sequence[Group], drawn: Plots, runs: Sequence[_runs.Run]
) -> str:
  def cell(text: str) -> Any:
    mean, space, spread = text.partition(" ")
    return [mean, tag("small", space + spread)] if space else mean

  parts: list[Any] = [_html.note(f"{_METHOD} {_SCORES}")]
  for group, figures in zip(groups, drawn.by_group, strict=True):
    for title, head, rows in _tables(group):
      body = [*([name, *map(cell, cells)] for name, *cells in rows[:-1]), rows[-1]]
      parts.append(_html.section(title, _html.table(head, body)))
    parts.append(tag("div", figures.values(), class_="gallery"))
  if drawn.curves:
    curves = tag("div", drawn.curves.values(), class_="gallery")
    parts.append(_html.section("Over the swept settings", curves))
  sources = tag("ul", (tag("li", run.source) for run in runs))
  parts.append(tag("details", tag("summary", f"The {len(runs)} runs"), sources))
  return _page.document("Comparison", tag("h1", "Comparison"), parts)
