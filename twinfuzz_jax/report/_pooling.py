"""Pools runs that differ only in their seed, and pairs them with a control's."""

import collections
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from twinfuzz_jax import _errors
from twinfuzz_jax.report._estimate import Estimate
from twinfuzz_jax.report._runs import Run, Values, is_count

BySeed = dict[int, Values]

_MADE_BY_A_METHOD = ("retrained", "hardened", "model")
_CONTROL = "control"
_TWINS = ("vulnerable", "resistant")
_METHODS = ("fuzzer", "hardener", "method", "select", "model")


Table = dict[str, dict[str, Estimate]]  # By column, then by measure.


class Group(NamedTuple):
  """Runs whose scores are comparable."""

  title: str  # Its values of `by`.
  means: Table
  control: str | None
  differences: Table  # From the control, seed by seed.
  methods: dict[str, dict[int, Run]]  # By name, then by seed.


def _text(value: Any) -> str:
  if isinstance(value, list):
    return ",".join(map(str, value)) or "none"
  if not isinstance(value, str):
    return json.dumps(value)
  return os.path.relpath(value) if value.startswith(os.getcwd() + os.sep) else value


def _setting(flag: str, config: Mapping[str, Any]) -> str:
  value = _text(config[flag]) if flag in config else "default"
  return value if flag in ("label", *_METHODS) else f"{flag}={value}"


def names_of(configs: Sequence[Mapping[str, Any]], order: Sequence[str]) -> list[str]:
  """Names each method by as few of its flags as tell it from the others."""
  flags = sorted({flag for config in configs for flag in config})
  rank = {name: i for i, name in enumerate(order)}
  flags.sort(key=lambda flag: rank.get(flag.partition(".")[0], len(rank)))
  names = [[config["label"]] if "label" in config else [] for config in configs]
  for flag in flags:
    alike = collections.defaultdict(list)
    for name, config in zip(names, configs, strict=True):
      alike[tuple(name)].append((name, _setting(flag, config), flag in config))
    for members in alike.values():
      if len({word for _, word, _ in members}) > 1:
        for name, word, is_set in members:
          name += [word] if is_set else []
  # Beside labelled ones, a run is told apart already, but has no name yet.
  varied = [f for f in _METHODS if len({config.get(f) for config in configs}) > 1]
  return [
    ", ".join(name or [_setting(flag, config) for flag in varied]) or "default"
    for name, config in zip(names, configs, strict=True)
  ]


def _check_comparable(runs: Sequence[Run]) -> None:
  first: dict[str, tuple[Any, str]] = {}
  for run in runs:
    for model, terms in run.terms.items():
      here = f"`{model}` of {run.source}" if model else run.source
      for flag, value in terms.items():
        known, there = first.setdefault(flag, (value, here))
        if known == value:
          continue
        what = {"dataset": "test data", "attack_args": "attacks' settings"}.get(flag)
        what = what or f"{flag} ({known} and {value})"
        axis = "dataset, or the flag that differs," if flag == "dataset" else flag
        raise _errors.InputError(
          f"The scores of {there} and {here} are not comparable: they differ in their "
          f"{what}. Leave one out, or add --by={axis} for a table of each."
        )


def _but_for_seed(run: Run) -> str:
  return json.dumps(run.config | {"seed": 0}, sort_keys=True)


def _told_apart(runs: Sequence[Run]) -> Iterator[Run]:
  """Where equal flags and seeds name other contents, each is a method of its own.

  It is named after its first run. Contents that differ only from seed to seed, such
  as a model that was trained with that seed, remain one method.
  """
  counts = collections.Counter((_but_for_seed(run), run.config["seed"]) for run in runs)
  clashing = {flags for (flags, _), count in counts.items() if count > 1}
  first: dict[tuple[str, str], str] = {}
  for run in runs:
    if (flags := _but_for_seed(run)) in clashing:
      source = first.setdefault((flags, run.contents), run.source)
      run = run._replace(config=run.config | {"run": source})
    yield run


def _methods(runs: Sequence[Run], order: Sequence[str]) -> dict[str, dict[int, Run]]:
  pooled: dict[str, dict[int, Run]] = {}
  for run in _told_apart(runs):
    seeds = pooled.setdefault(_but_for_seed(run), {})
    if (other := seeds.setdefault(run.config["seed"], run)) is not run:
      raise _errors.InputError(
        f"{other.source} and {run.source} have the same settings and seed, and would "
        "count twice. Leave one out, or tell them apart with --label."
      )
  names = names_of([json.loads(key) for key in pooled], order)
  return dict(zip(names, pooled.values(), strict=True))


def _is_shared(scores: Sequence[BySeed]) -> bool:
  """Whether the methods have one and the same model, as far as their seeds show."""
  merged = {seed: values for each in scores for seed, values in each.items()}
  linked = all(each.keys() & scores[0].keys() for each in scores)
  return linked and all(merged[s] == v for each in scores for s, v in each.items())


def columns_of(methods: Mapping[str, Mapping[int, Run]]) -> dict[str, BySeed]:
  """A column for each method, after one for each model that they share."""

  def of(runs: Mapping[int, Run], model: str) -> BySeed:
    return {
      s: dict(run.values[model]) for s, run in runs.items() if model in run.values
    }

  runs = [run for each in methods.values() for run in each.values()]
  shared: dict[str, BySeed] = {}
  own: dict[str, dict[str, BySeed]] = {name: {} for name in methods}
  for model in dict.fromkeys(name for run in runs for name in run.values if name):
    scores = {
      name: found for name, each in methods.items() if (found := of(each, model))
    }
    alone = len(scores) == 1 and len(methods) > 1 and model in _MADE_BY_A_METHOD
    if not alone and model not in methods and _is_shared(list(scores.values())):
      shared[model] = {s: v for each in scores.values() for s, v in each.items()}
    else:
      for name, found in scores.items():
        own[name][model] = found
  for name, models in own.items():
    main = next((models.pop(m) for m in _MADE_BY_A_METHOD if m in models), {})
    shared |= {f"{name}: {model}": found for model, found in models.items()}
    shared[name] = {s: main.get(s, {}) | v for s, v in of(methods[name], "").items()}
  return {name: seeds for name, seeds in shared.items() if any(seeds.values())}


def _range(measure: str, of_differences: bool) -> tuple[float, float]:
  highest = math.inf if is_count(measure) else 1
  return -highest if of_differences else 0, highest


def estimates(
  rows: Iterable[Values], *, of_differences: bool = False
) -> dict[str, Estimate]:
  lists = collections.defaultdict(list)
  for values in rows:
    for measure, value in values.items():
      lists[measure].append(value)
  return {m: Estimate.of(v, _range(m, of_differences)) for m, v in lists.items()}


def _group(
  title: str, methods: dict[str, dict[int, Run]], control: str | None
) -> Group:
  columns = columns_of(methods)
  if control in _TWINS and control not in columns and "model" in columns:
    control = "model"  # The user's model, by the name that its directory stores.
  if control is not None and control not in columns:
    raise _errors.unknown(
      f"--control{f' for {title}' * bool(title)}:", control, columns
    )
  control = control or (_CONTROL if _CONTROL in columns else None)
  base, differences = columns[control] if control else {}, {}
  for name, seeds in columns.items():
    pairs = ((seeds[seed], base[seed]) for seed in seeds if seed in base)
    gaps = ({m: a[m] - b[m] for m in a if m in b} for a, b in pairs)
    found = estimates(gaps, of_differences=True)
    if found and name != control:
      differences[name] = found
  means = {name: estimates(seeds.values()) for name, seeds in columns.items()}
  return Group(title, means, control, differences, methods)


def _on_axes(run: Run, by: Sequence[str]) -> dict[str, Run]:
  """The run by its group's title; in parts, if its models were scored differently."""
  parts: dict[str, list[str]] = {}
  for model in [name for name in run.values if name] or [""]:
    scoring = {
      k: v
      for k, v in run.terms[model].items()
      if k in ("suite", "attack_size", "threats")
    }
    settings = run.config | scoring
    words = (
      _setting(key, settings)
      for flag in by
      for key in sorted(k for k in settings if k.startswith(f"{flag}.")) or [flag]
    )
    parts.setdefault(", ".join(words), [""]).append(model)
  return {
    title: run._replace(
      values={m: run.values[m] for m in models}, terms={m: run.terms[m] for m in models}
    )
    for title, models in parts.items()
  }


def split(runs: Sequence[Run], by: Sequence[str]) -> dict[str, list[Run]]:
  """The runs for each value of the flags `by`, under that group's title."""
  groups = collections.defaultdict(list)
  for run in runs:
    for title, part in _on_axes(run, by).items():
      groups[title].append(part)
  return groups


def pool(
  runs: Sequence[Run], by: Sequence[str], order: Sequence[str], control: str | None
) -> list[Group]:
  """A group for each value of the flags `by`. Flags name methods in this `order`."""
  found = []
  for title, members in split(runs, by).items():
    _check_comparable(members)
    found.append(_group(title, _methods(members, order), control))
  if not any(group.means for group in found):
    raise _errors.InputError("These runs hold no scores yet. Run `twinfuzz evaluate`.")
  return found
