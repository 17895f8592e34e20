"""Plots as SVG, inside a page or as a file."""

import math
import pathlib
from collections.abc import Mapping, Sequence

from twinfuzz_jax.report._html import Markup, tag

Series = Mapping[str, tuple[Sequence[float], Sequence[float]]]  # name -> (x, y)

STYLE = pathlib.Path(__file__).with_name("plot.css")
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 440, 270, 56, 26, 28, 44
_COLOURS, _ROW, _LETTER = 12, 18, 7


def _ticks(low: float, high: float) -> list[float]:
  """Round numbers that span the range."""
  rough = max(((high - low) or 1) / 5, 1e-9)
  power = 10 ** math.floor(math.log10(rough))
  step = next(m * power for m in (1, 2, 5, 10) if m * power >= rough * 0.999)
  first = math.floor(low / step + 1e-9)
  return [
    i * step for i in range(first, max(math.ceil(high / step - 1e-9), first + 1) + 1)
  ]


def _legend(names: Sequence[str]) -> tuple[list[Markup], int]:
  """Entries under the plot, and the height with them."""
  x, y, parts = _LEFT, _HEIGHT + 10, []
  for i, name in enumerate(names):
    width = 34 + _LETTER * len(name)
    if x > _LEFT and x + width > _WIDTH:
      x, y = _LEFT, y + _ROW
    dash = tag("polyline", points=f"{x},{y} {x + 16},{y}")
    parts.append(tag("g", dash, class_=f"series s{i % _COLOURS}"))
    parts.append(tag("text", name, x=x + 21, y=y + 4))
    x += width
  return parts, y + 12


def lines(series: Series, x_label: str, y_label: str, *, zoom: bool = False) -> Markup:
  """Lines on axes that start at zero; with `zoom`, where the values do."""
  xs, ys = ([v for pair in series.values() for v in pair[axis]] for axis in (0, 1))
  across = _ticks(min(0, *xs), max(xs))
  if all(isinstance(x, int) and x >= 0 for x in xs) and across[1] < 1:
    across = list(range(max(int(max(xs)), 1) + 1))
  up = _ticks(min(ys) if zoom else min(0, *ys), max(ys))

  def px(value: float) -> str:
    share = (value - across[0]) / (across[-1] - across[0])
    return f"{_LEFT + share * (_WIDTH - _LEFT - _RIGHT):.1f}"

  def py(value: float) -> str:
    share = (value - up[0]) / (up[-1] - up[0])
    return f"{_HEIGHT - _BOTTOM - share * (_HEIGHT - _TOP - _BOTTOM):.1f}"

  middle = {"text_anchor": "middle"}
  parts = [tag("text", y_label, x=4, y=14)]
  for tick in up:
    parts.append(tag("line", x1=_LEFT, x2=px(across[-1]), y1=py(tick), y2=py(tick)))
    label = f"{tick:,.9g}"
    parts.append(tag("text", label, x=_LEFT - 6, y=py(tick), dy=4, text_anchor="end"))
  for tick in across:
    parts.append(tag("text", f"{tick:,.9g}", x=px(tick), y=py(up[0]), dy=18, **middle))
  centre = px((across[0] + across[-1]) / 2)
  parts.append(tag("text", x_label, x=centre, y=_HEIGHT - 8, **middle))
  for i, (x, y) in enumerate(series.values()):
    spots = [(px(a), py(b)) for a, b in zip(x, y, strict=True)]
    path = tag("polyline", points=" ".join(map(",".join, spots)))
    dots = [tag("circle", cx=a, cy=b, r=3) for a, b in spots if len(spots) < 30]
    parts.append(tag("g", path, dots, class_=f"series s{i % _COLOURS}"))
  legend, height = _legend(list(series))
  return tag(
    "svg",
    parts,
    legend,
    viewBox=f"0 0 {_WIDTH} {height}",
    role="img",
    aria_label=f"{y_label} against {x_label}: {', '.join(series)}",
    class_="plot",
  )


def intervals(points: Mapping[str, Sequence[float]], label: str) -> Markup:
  """A row for each name's (value, low, high): a dot, on a line between those ends."""
  ends = [end for point in points.values() for end in point]
  ticks, left, bottom = _ticks(min(ends), max(ends)), 150, _TOP + _ROW * len(points)

  def px(value: float) -> str:
    share = (value - ticks[0]) / (ticks[-1] - ticks[0])
    return f"{left + share * (_WIDTH - left - _RIGHT):.1f}"

  parts = [tag("text", label, x=left, y=14)]
  for tick in ticks:
    parts.append(tag("line", x1=px(tick), x2=px(tick), y1=_TOP - 4, y2=bottom))
    parts.append(
      tag("text", f"{tick:,.9g}", x=px(tick), y=bottom + 16, text_anchor="middle")
    )
  for i, (name, (value, low, high)) in enumerate(points.items()):
    y, room = _TOP + _ROW * (i + 0.5), left // _LETTER - 1
    short = name if len(name) <= room else f"\N{HORIZONTAL ELLIPSIS}{name[1 - room :]}"
    line = tag("polyline", points=f"{px(low)},{y} {px(high)},{y}")
    parts.append(tag("text", short, x=left - 8, y=y + 4, text_anchor="end"))
    parts.append(
      tag("g", line, tag("circle", cx=px(value), cy=y, r=4), class_="series s0")
    )
  box = f"0 0 {_WIDTH} {bottom + 24}"
  return tag("svg", parts, viewBox=box, role="img", aria_label=label, class_="plot")


def standalone(plot: Markup) -> str:
  """The text of an `.svg` file."""
  style = tag("style", Markup(STYLE.read_text()))
  head, rest = plot.split(">", 1)
  return f'{head} xmlns="http://www.w3.org/2000/svg" width="560">{style}{rest}\n'
