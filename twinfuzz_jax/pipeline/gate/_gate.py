"""Gathers a gate's evidence over its evaluations, and gives its verdict."""

from collections.abc import Sequence

from twinfuzz_jax import evaluation, store
from twinfuzz_jax.pipeline.engine import Job
from twinfuzz_jax.pipeline.gate import _comparison, _floors, _settling
from twinfuzz_jax.pipeline.gate._baseline import CASES, CLEAN, Baseline, Scoring
from twinfuzz_jax.pipeline.gate._steps import Step, Steps
from twinfuzz_jax.pipeline.settings import Given

_OTHER_TERMS = "the baseline has it on other terms, or on other cases"


class Gate:
  """For one command, with the flags that the user gave."""

  def __init__(self, given: Given, baseline: Baseline | None, plan: Steps) -> None:
    self._given, self._baseline, self._plan = given, baseline, plan
    self._pairs: dict[str, _comparison.Pair] = {}
    self._unmatched = dict(plan.unmatched)
    self._left_out = list(plan.left_out)
    self._floors: dict[tuple[str, float | None], _floors.Floor] = {}
    self._remedies: list[str] = []
    self._model = ""
    self._replaced = ""

  def check(self, job: Job, evaluations: Sequence[store.Evaluation]) -> None:
    """Refuses floors that cannot be judged. The last step has every score for them."""
    _floors.check(job, self._judged(job, evaluations))

  def _judged(self, job: Job, made: Sequence[store.Evaluation]) -> store.Evaluation:
    by_name = {about["model"]: about for about in made}
    return by_name[_floors.model_to_judge(job, by_name, "model" in self._given)]

  def add(
    self, job: Job, step: Step, made: Sequence[store.Evaluation], results: store.Results
  ) -> None:
    """Takes in a step's finished evaluations."""
    about = self._judged(job, made)
    self._model = about["model"]
    eps = float(job.methods.budget.eps) if len(self._plan.steps) > 1 else None
    for floor in _floors.floors(job.settings, results["models"][self._model]):
      is_of_ball = floor.flag in ("min_white_box", "min_transfer")
      self._floors[floor.flag, eps if is_of_ball else None] = floor
    if not step.earlier:
      return
    now = Scoring(job.workdir, about)
    self._replaced = step.earlier.replaced_by(job, about)
    for old in (step.earlier.clean(job.inputs), *step.scores):
      found = _comparison.pair(job, step.earlier, old, now)
      known = self._pairs.get(old.title)
      if not found:
        self._unmatched[old.title] = _OTHER_TERMS
      elif not known or len(found.before) >= len(known.before):
        self._pairs[old.title] = found
    compared = {score.name for score in step.scores}
    self._left_out += [
      score.name
      for score in now.under_threats(job.inputs)
      if score.name not in compared
    ]

  def _compare(self, job: Job, baseline: Baseline) -> store.Comparison:
    max_drop, pairs = job.settings.max_drop, list(self._pairs.values())
    scores, classes = _comparison.judged(pairs, max_drop)
    verdicts = [each["verdict"] for each in (*scores, *classes)]
    needs = [
      (evaluation.images_for_score(pair.change, max_drop, len(pairs)), pair)
      for pair, score in zip(pairs, scores, strict=True)
      if score["verdict"] == "undecided"
    ]
    # The greatest need of each evaluation settles its other scores too.
    greatest = {
      (p.earlier, p.name == CASES): (n, p) for n, p in sorted(needs, key=_need)
    }
    for needed, pair in greatest.values():
      cap = 0 if pair.name == CLEAN else self._given.get("attack_size", 0)
      self._remedies.append(
        f"About {needed - len(pair.before):,} further cases would settle it."
        if pair.name == CASES
        else _settling.for_score(
          job, pair.earlier, self._replaced, len(pair.before), needed, cap
        )
      )
    return {
      "workdir": str(baseline.workdir.path),
      "model": self._model,
      "max_drop": max_drop,
      "verdict": evaluation.overall(verdicts + ["undecided"] * bool(self._unmatched)),
      "compared": list(self._pairs),
      "left_out": sorted({*self._left_out, *self._unmatched}),
      "unmatched": self._unmatched,
      "scores": scores,
      "falls": [each for each in (*scores, *classes) if each["verdict"] == "failed"],
    }

  def conclude(self, job: Job, results: store.Results) -> evaluation.Verdict:
    """Adds the verdict and its reasons to the last step's results."""
    floors: list[store.JudgedFloor] = [
      {
        "flag": f"--{each.flag}={each.floor:g}",
        "eps": eps,
        "verdict": each.verdict,
        "correct": each.score.correct,
        "images": each.score.size,
      }
      for (_, eps), each in self._floors.items()
    ]
    verdicts = [each["verdict"] for each in floors]
    if self._baseline:
      results["baseline"] = self._compare(job, self._baseline)
      verdicts.append(results["baseline"]["verdict"])
    if unsure := [f for f in self._floors.values() if f.verdict == "undecided"]:
      needed = max(evaluation.images_for_floor(f.score, f.floor) for f in unsure)
      self._remedies.append(_settling.for_floor(job, needed))
    verdict = evaluation.overall(verdicts)
    remedies = list(dict.fromkeys(self._remedies)) if verdict == "undecided" else []
    results["gate"] = {
      "model": self._model,
      "verdict": verdict,
      "floors": floors,
      "to_settle": remedies,
    }
    return verdict


def _need(need: tuple[int, _comparison.Pair]) -> tuple[int, int]:
  return need[0], -len(need[1].before)
