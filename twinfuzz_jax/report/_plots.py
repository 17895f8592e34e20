"""Plots as inline SVG."""

import math
from collections.abc import Mapping, Sequence

from twinfuzz_jax.report._html import Markup, tag

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 440, 260, 64, 18, 12, 44


def _ticks(largest: float, whole: bool) -> list[float]:
  """Round numbers from zero to just past `largest`."""
  rough = max((largest or 1) / 5, 1 if whole else 1e-9)
  power = 10 ** math.floor(math.log10(rough))
  step = next(m * power for m in (1, 2, 5, 10) if m * power >= rough)
  return [i * step for i in range(max(math.ceil(largest / step), 1) + 1)]


def lines(
  x: Sequence[float], series: Mapping[str, Sequence[float]], x_label: str
) -> Markup:
  """Counts against `x`, from zero."""
  across = _ticks(max(x), whole=False)
  up = _ticks(max(max(values) for values in series.values()), whole=True)

  def px(value: float) -> str:
    return f"{_LEFT + value / across[-1] * (_WIDTH - _LEFT - _RIGHT):.1f}"

  def py(value: float) -> str:
    return f"{_HEIGHT - _BOTTOM - value / up[-1] * (_HEIGHT - _TOP - _BOTTOM):.1f}"

  parts = []
  for tick in up:
    parts.append(tag("line", x1=px(0), x2=px(across[-1]), y1=py(tick), y2=py(tick)))
    parts.append(
      tag("text", f"{tick:,.0f}", x=_LEFT - 8, y=py(tick), dy=4, text_anchor="end")
    )
  for tick in across:
    parts.append(
      tag("text", f"{tick:g}", x=px(tick), y=py(0), dy=18, text_anchor="middle")
    )
  parts.append(
    tag("text", x_label, x=px(across[-1] / 2), y=_HEIGHT - 6, text_anchor="middle")
  )
  legend = []
  for i, (name, values) in enumerate(series.items()):
    spots = [(px(a), py(b)) for a, b in zip(x, values, strict=True)]
    path = " ".join(map(",".join, spots))
    dots = [tag("circle", cx=a, cy=b, r=3) for a, b in spots[1:] if len(spots) < 30]
    parts.append(tag("g", tag("polyline", points=path), dots, class_=f"series s{i}"))
    legend.append(tag("span", tag("i", class_=f"s{i}"), name))
  label = f"{', '.join(series)} against {x_label}"
  svg = tag(
    "svg", parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=label
  )
  return tag("figure", svg, tag("figcaption", legend), class_="plot")
