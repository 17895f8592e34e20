"""A comparison's plots: intervals, finds over time, and curves over a swept setting."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from twinfuzz_jax.report import _plots, _runs
from twinfuzz_jax.report._html import Markup
from twinfuzz_jax.report._pooling import Group
from twinfuzz_jax.report._swept import Curves

_PLOTTED = (_runs.CLEAN, _runs.TRANSFER, _runs.WHITE_BOX, "Under", _runs.BROKEN, "RAUC")
_TIMELINE_AXES = {"time": "seconds of fuzzing", "mutations": "mutations"}
_TIMELINE_POINTS = 60


class Plots(NamedTuple):
  by_group: list[dict[str, Markup]]  # By what each shows, as are the curves.
  curves: dict[str, Markup]


def _label(measure: str) -> str:
  return _runs.title(measure) + ", %" * (_runs.scale(measure) > 1)


def _plotted(measured: Iterable[Mapping[str, object]]) -> list[str]:
  """Of the measures in these tables, those that get plots."""
  names = _runs.in_order(name for each in measured for name in each)
  return [name for name in names if name.startswith(_PLOTTED)]


def _intervals(group: Group) -> Iterator[tuple[str, Markup]]:
  for measure in _plotted(group.means.values()):
    found = {name: c[measure] for name, c in group.means.items() if measure in c}
    points = {
      name: [_runs.scale(measure) * x for x in (e.mean, *(e.interval or [e.mean] * 2))]
      for name, e in found.items()
    }
    yield measure, _plots.intervals(points, _label(measure))


def mean_timeline(
  timelines: Sequence[Sequence[Sequence[float]]], axis: int
) -> tuple[list[float], list[float]]:
  """Images broken along this axis, as the mean over seeds until the first one ends."""
  lines = [np.array([(0, 0, 0), *timeline]) for timeline in timelines]
  xs = np.linspace(0, min(line[-1, axis] for line in lines), _TIMELINE_POINTS)
  broken = [np.interp(xs, line[:, axis], line[:, 2]) for line in lines]
  return xs.tolist(), np.mean(broken, 0).tolist()


def _finds(group: Group) -> Iterator[tuple[str, Markup]]:
  timelines = {
    name: found
    for name, seeds in group.methods.items()
    if (found := [run.timeline for run in seeds.values() if run.timeline])
  }
  for axis, (name, label) in enumerate(_TIMELINE_AXES.items() if timelines else ()):
    series = {method: mean_timeline(each, axis) for method, each in timelines.items()}
    yield f"broken against {name}", _plots.lines(series, label, "images broken")


def _curves(curves: Curves) -> Iterator[tuple[str, Markup]]:
  every = [point for curve in curves.points.values() for point in curve.values()]
  for measure in _plotted(every):
    scale, series = _runs.scale(measure), {}
    for name, curve in curves.points.items():
      means = {x: scale * p[measure].mean for x, p in curve.items() if measure in p}
      if len(means) > 1:
        series[name] = list(means), list(means.values())
    if series:
      label = ": ".join(filter(None, (curves.title, _label(measure))))
      plot = _plots.lines(series, curves.flag, label, zoom=scale > 1)
      yield f"{measure} against {curves.flag}", plot


def comparison_plots(groups: Sequence[Group], swept: Sequence[Curves]) -> Plots:
  return Plots(
    [dict([*_intervals(group), *_finds(group)]) for group in groups],
    {
      f"curve{number}-{name}": plot
      for number, curves in enumerate(swept, start=1)
      for name, plot in _curves(curves)
    },
  )


def comparison_files(drawn: Plots) -> Mapping[str, str]:
  """Each plot's file by name: its group's or curve's number, and what it shows."""
  named = {
    f"{number}-{name}": plot
    for number, group in enumerate(drawn.by_group, start=1)
    for name, plot in group.items()
  }

  def file(name: str) -> str:
    number, _, rest = name.partition("-")
    return f"{number}-{re.sub('[^a-z0-9]+', '_', rest.lower())}.svg"

  return {file(k): _plots.standalone(v) for k, v in (named | drawn.curves).items()}
