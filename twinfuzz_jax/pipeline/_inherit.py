"""Which flags a command takes from its directory, and which it leaves there."""

import os
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from twinfuzz_jax import models, store
from twinfuzz_jax.pipeline.engine import MODELS, RESISTANT, VULNERABLE
from twinfuzz_jax.pipeline.settings import (
  FLAGS,
  GATES,
  SCAN_SECONDS,
  SCORING,
  Given,
  Settings,
  where,
)

_NOT_INHERITED = where(lambda flag: not flag.inherited)
_KEEP_THEIR_OWN = ("scan", "prioritize")  # These alone can also use a black box.
_BALL = ("eps", "norm")
_SCAN_PICTURES = 100


class ResolvedFlags(NamedTuple):
  """The flags that this command runs with, and those that later ones inherit.

  Attributes:
    effective: Inherited and given: what this command runs with.
    extra_model: Those of a model that `evaluate` brings from outside, if any.
    binding: The given ones that no finished stage may contradict.
    passed_on: What later commands inherit.
    flagfile: What flags.cfg holds.
    typed: What repeats this command, after the directory's earlier ones.
    cases_only: The cases to rank stand in for data, which is never read.
    other_ball: `evaluate` scores at another eps or norm than the directory's.
  """

  effective: Given
  extra_model: Given
  binding: set[str]
  passed_on: Given
  flagfile: Given
  typed: Given
  cases_only: bool
  other_ball: bool


def _without(flags: Mapping[str, Any], names: Container[str]) -> Given:
  return {name: value for name, value in flags.items() if name not in names}


def _merge(old: Given, new: Given) -> Given:
  """The new flags over the old, less those that the new ones make meaningless."""
  changed = {name for name in new if new[name] != old.get(name, FLAGS[name].default)}
  stale = where(lambda flag: changed.intersection(flag.follows))
  if "suite" in new and old.get("attacks"):
    stale += ("attacks", "attack_args")
  return _without(old, stale) | new


def _swapped(flags: Given, command: str) -> Given:
  """Brings the values that a command keeps apart to the front, or puts them back."""
  if command not in _KEEP_THEIR_OWN:
    return flags
  names = {n: f"{command}.{n}" for n in where(lambda f: command in f.local_to)}
  names |= {stored: name for name, stored in names.items()}
  return {names.get(name, name): value for name, value in flags.items()}


def _needs_no_data(s: Settings) -> bool:
  """Whether the cases can stand in for a data set, which need not fit the model."""
  trained = s.model not in models.ARCHITECTURES and not s.fine_tune
  return (
    trained and s.method in ("deepgini", "random") and os.path.isfile(s.cases or "")
  )


def _is_other_ball(given: Given, workdir: store.Workdir, source: store.Workdir) -> bool:
  """Whether --eps or --norm differs from that of a stage which must be kept."""
  records = list(workdir.stages.values())
  if "model" not in given and source.stages.keys() & set(MODELS) - {VULNERABLE}:
    records += source.stages.values()  # Otherwise a branch just leaves them behind.
  return any(
    record.key.get(name, given[name]) != given[name]
    for record in records
    for name in given.keys() & set(_BALL)
  )


def _has_no_twin(flags: Given, directories: tuple[store.Workdir, ...]) -> bool:
  """Whether it is a trained model alone, that nothing has fuzzed or paired yet."""
  s, begun = Settings(flags), {n for d in directories for n in (*d.stages, *d.begun)}
  is_alone = s.model not in models.ARCHITECTURES and not (s.fine_tune or s.vulnerable)
  return is_alone and not begun & {VULNERABLE, RESISTANT, "fuzz"}


def resolve(
  command: str, given: Given, workdir: store.Workdir, source: store.Workdir
) -> ResolvedFlags:
  """`source` is the directory of --from, or else `workdir` itself."""
  given = dict(given)
  for name in given.keys() & {"model", "vulnerable"}:
    path = os.path.expanduser(given[name])
    if given[name] not in models.ARCHITECTURES and os.path.exists(path):
      given[name] = os.path.abspath(path)
  inherited = workdir.flags if workdir.commands else _without(source.flags, ["label"])
  ranking, scoring = command == "prioritize", command in SCORING
  inherited = _swapped(inherited, command)
  merged = _merge(inherited, given)
  is_open = command == "fuzz" and not merged.keys() & {"fuzzer", "fuzzer_args"}
  if is_open and _has_no_twin(merged, (workdir, source)):
    given["fuzzer"] = "hunt"  # TwinFuzz would first train a twin, perhaps for hours.
  if (
    scoring and "test_dataset" in given and not ("dataset" in merged or source.commands)
  ):
    given["dataset"] = given["test_dataset"]

  has_subject = (source.stages.keys() | workdir.stages) & {*MODELS, "fuzz"}
  known = (None, *models.ARCHITECTURES, inherited.get("model"))
  extra_model = {}
  if scoring and (has_subject or workdir.stages) and given.get("model") not in known:
    extra_model = {n: v for n, v in given.items() if n == "model" or FLAGS[n].of_model}
  shared = _without(given, extra_model)

  local = set(where(lambda flag: command == "evaluate" and command in flag.local_to))
  if shared.get("cases") == "none":
    local.add("cases")
  if scoring and has_subject and shared.get("test_dataset") == merged.get("dataset"):
    local.add("test_dataset")  # Later commands go back to the held-out fifth.
  other_ball = command == "evaluate" and _is_other_ball(given, workdir, source)
  local.update(_BALL if other_ball else ())
  passed_on = _merge(inherited, _without(shared, {*local, *_NOT_INHERITED}))
  # Cases named for retraining are not thereby to be scored on, and the floors of
  # rounds are no gate.
  effective = _merge(_without(inherited, ["cases", *GATES] if scoring else []), shared)
  if command not in _KEEP_THEIR_OWN:
    effective = _without(effective, ("black_box", "max_queries"))
  if command == "scan":
    ball = [] if effective.get("black_box") else [effective.get("norm", "linf")]
    defaults = {"max_seconds": SCAN_SECONDS, "export_faults": _SCAN_PICTURES}
    effective = {"threats": ["camera", *ball]} | defaults | effective
  if isinstance(floors := effective.get("min_threats"), dict):
    effective.setdefault("threats", list(floors))
  typed = given if source is workdir else effective | extra_model
  only_ranks = {*source.stages, *workdir.stages} <= {"ranking"}
  if ranking and only_ranks and _needs_no_data(Settings(effective)):
    effective = {"dataset": effective["cases"], **effective}
  own = where(lambda flag: command == "scan" and command in flag.local_to)
  return ResolvedFlags(
    effective=effective,
    extra_model=extra_model,
    binding=shared.keys() - local - {"cases", *own},
    passed_on=_swapped(passed_on, command),
    flagfile=effective | extra_model if scoring and not has_subject else passed_on,
    typed=_without(typed, set(_NOT_INHERITED) - {"chunk_size"}),
    cases_only=ranking and effective.get("dataset") == effective.get("cases", False),
    other_ball=other_ball,
  )
