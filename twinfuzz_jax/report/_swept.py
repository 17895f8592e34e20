"""Follows each method along a setting that a comparison's runs vary, such as eps."""

import collections
import json
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from twinfuzz_jax.report import _pooling
from twinfuzz_jax.report._estimate import Estimate
from twinfuzz_jax.report._runs import Run


class Curves(NamedTuple):
  flag: str
  title: str  # The values of the other flags in --by.
  # By column, then by the flag's value, then by measure.
  points: dict[str, dict[float, dict[str, Estimate]]]


def _swept_flags(runs: Sequence[Run], order: Sequence[str]) -> Iterator[str]:
  """The numeric flags that vary, less any that only follows an earlier one."""
  rank = {name: i for i, name in enumerate(order)}
  flags = sorted({flag for run in runs for flag in run.config} - {"seed"})
  seen = set()
  for flag in sorted(flags, key=lambda flag: rank.get(flag.partition(".")[0], -1)):
    values = [run.config.get(flag) for run in runs]
    numbers = {value for value in values if type(value) in (int, float)}
    pattern = tuple(map(values.index, values))
    if len(numbers) > 1 and pattern not in seen:
      seen.add(pattern)
      yield flag


def _methods(runs: Sequence[Run], flag: str, followers: Collection[str]) -> list[str]:
  """For each run, as JSON, the settings that stay the same along its curve."""
  for ignored in ({"label", *followers}, {"label"}, set()):
    methods = [
      json.dumps(
        {k: v for k, v in run.config.items() if k not in {flag, "seed", *ignored}},
        sort_keys=True,
      )
      for run in runs
    ]
    places = zip(methods, (run.config for run in runs), strict=True)
    if len({(method, c[flag], c["seed"]) for method, c in places}) == len(runs):
      return methods
  return []  # Runs with equal flags differ in their files, so no curve is clear.


def _along(
  runs: Sequence[Run], flag: str, order: Sequence[str], followers: Collection[str]
) -> dict[str, dict[float, dict[str, Estimate]]]:
  runs = [run for run in runs if type(run.config.get(flag)) in (int, float)]
  methods = _methods(runs, flag, followers)
  values = collections.defaultdict(set)
  for run, method in zip(runs, methods, strict=False):
    values[method].add(run.config[flag])
  distinct = [method for method in values if len(values[method]) > 1]
  configs = [json.loads(method) for method in distinct]
  names = dict(zip(distinct, _pooling.names_of(configs, order), strict=True))
  by_value: dict[float, dict[str, dict[int, Run]]] = collections.defaultdict(dict)
  for run, method in zip(runs, methods, strict=False):
    if method in names:
      by_value[run.config[flag]].setdefault(names[method], {})[run.config["seed"]] = run
  points: dict[str, dict[float, dict[str, Estimate]]] = collections.defaultdict(dict)
  for value in sorted(by_value):
    for name, seeds_values in _pooling.columns_of(by_value[value]).items():
      points[name][value] = _pooling.estimates(seeds_values.values())
  return {name: curve for name, curve in points.items() if len(curve) > 1}


def swept_curves(
  runs: Sequence[Run],
  by: Sequence[str],
  order: Sequence[str],
  followers: Collection[str],
) -> list[Curves]:
  """Curves along each swept flag.

  Args:
    runs: Those of a comparison.
    by: The flags whose values each get tables of their own, and so plots too.
    order: Flags name methods in this order.
    followers: Flags whose defaults follow other flags, and may vary along a curve.
  """
  found = []
  for flag in _swept_flags(runs, order):
    others = [name for name in by if name not in (flag, flag.partition(".")[0])]
    for title, members in _pooling.split(runs, others).items():
      if points := _along(members, flag, order, followers):
        found.append(Curves(flag, title, points))
  return found
