"""Which settings a command takes from its directory, and which it leaves there."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from twinfuzz_jax import models, store
from twinfuzz_jax.pipeline.engine._job import MODELS
from twinfuzz_jax.pipeline.settings import _settings

Flags = dict[str, Any]

_OF_A_MODEL = ("mean", "std", "channel_order", "definition")
_OF_AN_EVALUATION = (
  *("attacks", "attack_args", "attack_size", "suite", "cases"),
  *_settings.GATES,
)
# `prioritize` shares these flags with `retrain`, but not their values.
_OF_A_RANKING = {name: f"prioritize.{name}" for name in ("cases", "method_args")}
# A new value of the first makes inherited values of the others meaningless.
_GOVERNS = {
  "dataset": ("test_dataset", "test_domain", "labels", "class_names", "layout"),
  "model": (
    *_OF_A_MODEL,
    "resize",
    "vulnerable",
    "fine_tune",
    "black_box",
    "max_queries",
  ),
  "norm": ("eps",),
  "fuzzer": ("fuzzer_args",),
  "hardener": ("hardener_args",),
  "seed_attack": ("seed_cases",),
  "seed_cases": ("seed_attack",),
  "method": ("method_args",),
  "select": ("method_args",),
  "black_box": ("model", "max_queries"),
  "attacks": ("attack_args",),
}


class Sorted(NamedTuple):
  """A command's flags, by how far they reach."""

  effective: Flags  # Inherited and given: what this command runs with.
  visitor: Flags  # A model from outside that `evaluate` brings, if any.
  binding: set[str]  # The given ones that no finished stage may contradict.
  kept: Flags  # What later commands inherit.
  repeating: Flags  # What flags.cfg holds.
  typed: Flags  # What repeats this command, after the directory's earlier ones.
  cases_only: bool  # The cases to rank stand in for data that is never read.


def _merge(old: Mapping[str, Any], new: Mapping[str, Any]) -> Flags:
  before, stale = _settings.Settings(old), set()
  for name, dependants in _GOVERNS.items():
    if name in new and new[name] != getattr(before, name):
      stale |= set(dependants)
  if "suite" in new and before.attacks:
    stale |= {"attacks", "attack_args"}
  return _without(old, stale) | dict(new)


def _without(flags: Mapping[str, Any], names: Any) -> Flags:
  return {name: value for name, value in flags.items() if name not in names}


def _swapped(flags: Mapping[str, Any]) -> Flags:
  """Brings `prioritize`'s own values to the front, or puts them back."""
  names = _OF_A_RANKING | {stored: name for name, stored in _OF_A_RANKING.items()}
  return {names.get(name, name): value for name, value in flags.items()}


def _needs_no_data(s: _settings.Settings) -> bool:
  """Whether the cases can stand in for a data set, which need not fit the model."""
  trained = s.model not in models.ARCHITECTURES and not s.fine_tune
  return (
    trained and s.method in ("deepgini", "random") and os.path.isfile(s.cases or "")
  )


def sort(
  command: str,
  given: Mapping[str, Any],
  workdir: store.Workdir,
  source: store.Workdir,
) -> Sorted:
  given = dict(given)
  for name in given.keys() & {"model", "vulnerable"}:
    path = os.path.expanduser(given[name])
    if given[name] not in models.ARCHITECTURES and os.path.exists(path):
      given[name] = os.path.abspath(path)
  inherited = workdir.flags if workdir.commands else _without(source.flags, ["label"])
  ranking = command == "prioritize"
  inherited = _swapped(inherited) if ranking else inherited

  scoring = command == "evaluate"
  has_subject = (source.stages.keys() | workdir.stages) & {*MODELS, "fuzz"}
  known = (None, *models.ARCHITECTURES, inherited.get("model"))
  visitor = {}
  if scoring and (has_subject or workdir.stages) and given.get("model") not in known:
    visitor = {k: given[k] for k in ("model", *_OF_A_MODEL) if k in given}
  shared = _without(given, visitor)

  local = set(_OF_AN_EVALUATION) if scoring else set()
  if shared.get("cases") == "none":
    local.add("cases")
  kept = _merge(inherited, _without(shared, {*local, *_settings.PASSING}))
  # Cases named for retraining are not thereby to be scored on, nor are the floors of
  # rounds a gate. Only `prioritize` can use a black box.
  foreign = ["cases", *_settings.GATES] if scoring else []
  effective = _merge(_without(inherited, foreign), shared)
  if not ranking:
    effective = _without(effective, ("black_box", "max_queries"))
  effective.setdefault("suite", "standard" if scoring else "quick")
  typed = given if source is workdir else effective | visitor
  alone = {*source.stages, *workdir.stages} <= {"ranking"}
  if ranking and alone and _needs_no_data(_settings.Settings(effective)):
    effective = {"dataset": effective["cases"], **effective}
  return Sorted(
    effective,
    visitor,
    shared.keys() - local - {"cases"},
    _swapped(kept) if ranking else kept,
    effective | visitor if scoring and not has_subject else kept,
    _without(typed, set(_settings.PASSING) - {"chunk_size"}),
    ranking and "cases" in effective and effective.get("dataset") == effective["cases"],
  )
