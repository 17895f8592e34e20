"""Turns a baseline's scores into the evaluations that repeat them on a new model."""

import os
from typing import NamedTuple

import numpy as np

from twinfuzz_jax import _errors, threats
from twinfuzz_jax.pipeline.engine import Paired
from twinfuzz_jax.pipeline.gate import _floors
from twinfuzz_jax.pipeline.gate._baseline import BALLS, CASES, Baseline, Score, Scoring
from twinfuzz_jax.pipeline.inputs import Inputs, Methods
from twinfuzz_jax.pipeline.settings import Given, Settings, name_and_limit

_TERMS = ("threats", "level", "suite", "attacks", "attack_args", "eps", "norm")
_CLEAN_ONLY = {"attacks": ["none"], "threats": None}


class Step(NamedTuple):
  """One evaluation of a command.

  Attributes:
    given: Its flags.
    earlier: The baseline's evaluation that it repeats,
    scores: and the scores of that, which it is compared with.
  """

  given: Given
  paired: Paired | None = None
  earlier: Scoring | None = None
  scores: tuple[Score, ...] = ()


class Steps(NamedTuple):
  """A comparison's evaluations, and the baseline's scores that they do not repeat.

  Attributes:
    left_out: Those that the user's flags leave out.
    unmatched: The others, each with the reason.
  """

  steps: list[Step]
  left_out: list[str]
  unmatched: dict[str, str]


def _by_name(typed: list[str] | None, inputs: Inputs) -> dict[str, str]:
  """Each threat of a --threats as it was typed, with `camera` spelt out."""
  found = {name_and_limit(text)[0]: text for text in typed or ()}
  if found.pop("camera", None):
    return {n: n for n in threats.camera(inputs.dataset.train.image_shape)} | found
  return found


def _latest_scores(baseline: Baseline, inputs: Inputs) -> dict[Scoring, list[Score]]:
  """Under each threat, limit and attack, the latest. A scan may lack some threats."""
  latest: dict[object, tuple[Scoring, Score]] = {}
  for each in baseline.scorings:
    for score in each.under_threats(inputs):
      latest[score.name, score.limit, frozenset(score.right)] = each, score
  found: dict[Scoring, list[Score]] = {each: [] for each in baseline.scorings}
  for each, score in latest.values():
    limits = [other.limit for _, other in latest.values() if other.name == score.name]
    terms = f"={score.limit:g}" * (len(set(limits)) > 1)
    terms += f", {each.about['suite']}" * (limits.count(score.limit) > 1)
    found[each].append(score._replace(terms=terms))
  if (last := baseline.scorings[-1]).is_scan:
    known = {*BALLS, *(score.name for _, score in latest.values())}
    missed = [n for n in _by_name(last.flags["threats"], inputs) if n not in known]
    found[last] += [Score(name, None, np.zeros(0, int), {}) for name in missed]
  return found


def _is_left_out(score: Score, earlier: Scoring, given: Given, inputs: Inputs) -> bool:
  """Whether the user's own --threats or --attacks leaves a score out."""
  if "threats" in given and score.name not in _by_name(given["threats"], inputs):
    return True
  return "attacks" in given and not {*given["attacks"]} & {*(earlier.attacks or ())}


def _flags(earlier: Scoring, names: list[str], given: Given, inputs: Inputs) -> Given:
  """The user's flags over the baseline's, for the threats of these names."""
  flags = {name: value for name, value in earlier.flags.items() if name in _TERMS}
  if "suite" in given or "attacks" in given or flags["attacks"] == ["none"]:
    is_same = "attacks" in given and earlier.attacks
    flags |= {"attacks": None} | ({} if is_same else {"attack_args": {}})
  typed = _by_name(flags["threats"], inputs)
  for name, text in _by_name(given.get("threats"), inputs).items():
    typed[name] = text if "=" in text else typed.get(name, text)
  flags |= given
  is_plain_ball = not typed and set(names) <= set(BALLS)
  flags["threats"] = None if is_plain_ball else [typed.get(n, n) for n in names]
  if not (is_plain_ball or set(names) & set(BALLS)):
    # The directory keeps its own ball.
    flags = {n: v for n, v in flags.items() if n not in ("eps", "norm") or n in given}
  return flags


def _mismatch(score: Score, earlier: Scoring, methods: Methods, inputs: Inputs) -> str:
  """Why these methods cannot repeat a score; empty if they can."""
  s, threat = methods.settings, methods.threats_by_name.get(score.name)
  if score.limit is None:
    return ""
  shape = inputs.dataset.train.image_shape
  limit = None if threat is None else threats.limit_of(threat, shape)
  if limit is None or not np.isclose(limit, score.limit, 1e-6, 0):
    return f"the baseline has it at a limit of {score.limit:g}"
  if earlier.attacks and s.attack_args != earlier.flags["attack_args"]:
    return "the baseline has it with other --attack_args"
  if bool(earlier.attacks) != bool(s.attacks) or (
    score.name in BALLS and not s.attacks and s.suite != earlier.about["suite"]
  ):
    return f"the baseline has it under `{earlier.about['suite']}`"
  return ""


def _asked_for(given: Given, known: set[str], inputs: Inputs) -> list[str]:
  """The threats that the user names, in --threats or in a floor, beyond the `known`."""
  floors = given.get("min_threats")
  named = given.get("threats") or (list(floors) if isinstance(floors, dict) else None)
  return [name for name in _by_name(named, inputs) if name not in known]


def _step(
  earlier: Scoring, scores: list[Score], flags: Given, given: Given, inputs: Inputs
) -> Step:
  """It attacks the baseline's images, and others only if --attack_size asks."""
  rows = max((score.rows for score in scores), key=len, default=np.zeros(0, int))
  size = {"attack_size": len(rows)} if len(rows) else {}
  paired = Paired(earlier.about["split"], rows, "attack_size" in given)
  return Step(size | flags, paired, earlier, tuple(scores))


def _take_stand_ins(baseline: Baseline, inputs: Inputs) -> None:
  if (stand_ins := baseline.scorings[-1].stand_ins(inputs)) is None:
    raise _errors.InputError(
      f"The images have no labels, and --baseline={baseline.workdir.path} did not keep "
      "the predictions that would stand in. Score its model again, in a new --workdir."
    )
  inputs.stand_ins = stand_ins


def _with_cases(step: Step, baseline: Baseline, unmatched: dict[str, str]) -> Step:
  for each in reversed(baseline.scorings):
    if score := each.on_cases():
      file = each.workdir.stages[each.about["stages"][CASES]].result["file"]
      if CASES in step.given or os.path.exists(file):
        return step._replace(
          given={CASES: file} | step.given, scores=(*step.scores, score)
        )
      unmatched[CASES] = f"{file} is gone; name it in --cases"
      break
  return step


def steps_against(baseline: Baseline, given: Given, inputs: Inputs) -> Steps:
  """What is not comparable is not scored, unless a floor needs it."""
  baseline.check_images(inputs)
  if not inputs.labelled:
    _take_stand_ins(baseline, inputs)
  found, by_scoring = Steps([], [], {}), _latest_scores(baseline, inputs)
  known = {score.name for scores in by_scoring.values() for score in scores}
  has_floors = _floors.under_attack(given)
  for earlier, every in by_scoring.items():
    wanted = [s for s in every if not _is_left_out(s, earlier, given, inputs)]
    found.left_out.extend({s.title for s in every} - {s.title for s in wanted})
    is_last = earlier is baseline.scorings[-1]
    more = _asked_for(given, known, inputs) if is_last else []
    scores = []
    if wanted:
      flags = _flags(earlier, [s.name for s in wanted], given, inputs)
      methods = Methods(Settings(flags), inputs, {})
    for score in wanted:
      if reason := _mismatch(score, earlier, methods, inputs):
        found.unmatched[score.title] = reason
      else:
        scores.append(score)
    names = [score.name for score in scores if len(score.rows)] + more
    if is_last and has_floors:
      named = [*_by_name(given.get("threats"), inputs)]
      names = named or [s.name for s in every] + more
      if not (named or {*names} & {*BALLS} or has_floors == ["min_threats"]):
        names.append((earlier.flags | given)["norm"])  # As it is without a baseline.
    if names or (is_last and has_floors):
      flags = _flags(earlier, names, given, inputs)
    elif scores or (is_last and not found.steps):
      flags = given | _CLEAN_ONLY
    else:
      continue
    found.steps.append(_step(earlier, scores, flags, given, inputs))
  is_asked = "threats" in given or given.get("attacks", ["none"]) != ["none"]
  if is_asked and not (found.unmatched or any(step.scores for step in found.steps)):
    asked = ",".join(given.get("threats") or given["attacks"])
    found.unmatched[asked] = "the baseline has no such score"
  found.steps[-1] = _with_cases(found.steps[-1], baseline, found.unmatched)
  return found
