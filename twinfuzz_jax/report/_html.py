"""HTML in which every plain string is escaped."""

import html
import re
from collections.abc import Iterable
from typing import Any

_ALWAYS_FIT = 4  # Columns.


class Markup(str):
  """Text that is HTML already."""


def _render(child: Any) -> str:
  if isinstance(child, Markup):
    return child
  if child is None:
    return ""
  if isinstance(child, str) or not isinstance(child, Iterable):
    return html.escape(str(child))
  return "".join(map(_render, child))


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
  """An element. `class_` becomes `class`, and `aria_label` becomes `aria-label`."""
  pairs = "".join(
    f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
    for key, value in attributes.items()
  )
  if name in ("img", "meta", "link"):
    return Markup(f"<{name}{pairs}>")
  return Markup(f"<{name}{pairs}>{_render(children)}</{name}>")


def prose(text: str) -> list[Any]:
  """Sets `quoted` words and --flags as code."""
  parts = re.split(r"(`[^`]+`|--\w+(?:='[^']*'|=\w+(?:[./,]\w+)*)?)", text)
  return [tag("code", p.strip("`")) if i % 2 else p for i, p in enumerate(parts)]


def _plain(cell: Any) -> str:
  return " ".join(html.unescape(re.sub("<[^>]*>", " ", _render(cell))).split())


def table(head: Iterable[Any], rows: Iterable[Iterable[Any]]) -> Markup:
  """Its first column names rows. Where it would not fit, each row becomes a card."""
  head, body = list(head), []
  for first, *rest in rows:
    cells = (
      tag("td", cell, data_label=_plain(title))
      for title, cell in zip(head[1:], rest, strict=False)
    )
    body.append(tag("tr", tag("th", first, scope="row"), cells))
  header = tag("thead", tag("tr", (tag("th", cell, scope="col") for cell in head)))
  kind = "wide" if len(head) > _ALWAYS_FIT else "narrow"
  whole = tag("table", header, tag("tbody", body), class_=kind)
  return tag("div", whole, class_="fit", style=f"--columns:{len(head)}")


def section(title: str, *children: Any) -> Markup:
  return tag("section", tag("h2", title), children)


def note(text: str) -> Markup:
  return tag("p", prose(text), class_="note")


def bar(share: float) -> Markup:
  return tag("span", tag("span", style=f"width:{100 * share:.1f}%"), class_="bar")
