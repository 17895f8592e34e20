"""The work of the scoring stages: freezing a transfer set, and attacking a model."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from twinfuzz_jax import (
  _files,
  attacks,
  data,
  evaluation,
  models,
  store,
  threats,
)
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.pipeline.engine import Job
from twinfuzz_jax.pipeline.settings import as_flags
from twinfuzz_jax.pipeline.stages import _measure, _summary

_WORTH_ESTIMATING = 1e12  # Multiply-adds: some tens of seconds on a CPU.


@dataclasses.dataclass(frozen=True)
class Scored:
  """A model to score: one of the directory's, or an extra one from outside it."""

  name: str
  extra: models.Classifier | None = None
  path: str = ""  # Where an extra one came from.

  def classifier(self, job: Job) -> models.Classifier:
    return self.extra or job.model(self.name)

  def identity(self, job: Job) -> str:
    if self.extra is None:
      return self.name
    return f"{self.name}-{job.fingerprints.model(self.extra)['sha256']}"


def _announce(
  job: Job, model: models.Classifier, chosen: Sequence[attacks.Attack], test: data.Split
) -> None:
  """Says how long attacks will take, from the time of a few plain passes."""
  size = len(test)
  passes = size * sum(attack.passes for attack in chosen)
  line = f"  {', '.join(a.name for a in chosen)} on {size} images"
  if passes * model.multiply_adds > _WORTH_ESTIMATING:
    few, times = test[: 4 * model.chunk_size * jax.device_count()], []
    for _ in range(2):  # The first call compiles.
      began = time.perf_counter()
      evaluation.predict(model, few, chunk_size=job.settings.chunk_size)
      times.append(time.perf_counter() - began)
    line += f": up to about {max(times[-1] / len(few) * passes / 60, 0.1):.1f} minutes"
  else:
    line += ": under a minute or so"
  _progress.log.info(line)


def _keywords(job: Job) -> dict[str, Any]:
  return {"seed": job.settings.seed, "chunk_size": job.settings.chunk_size}


def freeze(job: Job, source: str, split: str, output: str) -> store.TransferSet:
  model, threat = job.model(source), job.methods.leading_threat
  suite, size = job.methods.suite(threat), job.methods.attack_size
  test = job.inputs.dataset.first(job.inputs.split(split), size)
  _announce(job, model, suite.transfer, test)
  warnings: list[str] = []
  with _progress.noting_warnings(warnings):
    frozen = evaluation.freeze(
      model, test, threat, suite=suite, attack_size=size, **_keywords(job)
    )
  images = {f"images/{name}": array for name, array in frozen.images.items()}
  with _files.atomic(job.path(output)) as partial:
    np.savez(partial, allow_pickle=False, labels=frozen.labels, **images)
  return {
    "source": source,
    "sha256": frozen.digest,
    "size": len(frozen.labels),
    "attacks": job.fingerprints.attacks(suite.transfer),
    "unprojected": [attack.name for attack in suite.transfer if attack.minimal],
    "median_distance": {k: float(np.median(d)) for k, d in frozen.distances.items()},
    "warnings": list(map(as_flags, warnings)),
  }


def transfer(job: Job, scored: Scored, frozen_file: str) -> dict[str, store.Bits]:
  arrays = _files.read_arrays(job.path(frozen_file))
  labels = arrays.pop("labels")
  images = {name.removeprefix("images/"): array for name, array in arrays.items()}
  frozen = evaluation.TransferSet(images, labels, {})
  right = evaluation.transferred(
    scored.classifier(job), frozen, job.settings.chunk_size
  )
  return _summary.pack_each(right)


def _attack(
  job: Job,
  model: models.Classifier,
  attacked: data.Split,
  threat: threats.Threat,
) -> evaluation.Scores | None:
  """The suite's scores; None for a built-in threat, whose probe is its search."""
  if isinstance(threat, threats.BuiltIn) and not job.settings.attacks:
    _progress.log.info("  %s on %d images", threats.name_of(threat), len(attacked))
    return None
  suite, keywords = job.methods.suite(threat), _keywords(job)
  _announce(job, model, suite.white_box, attacked)
  return evaluation.evaluate(
    model, attacked, threat, suite=suite, attack_size=len(attacked), **keywords
  )


def score(
  job: Job, stage: str, scored: Scored, split: str, rows: np.ndarray | None
) -> store.ScoreStage:
  """Scores a model under each threat, on the first images or on stored `rows`."""
  methods, model, test = job.methods, scored.classifier(job), job.inputs.split(split)
  target = _measure.Target(evaluation.judge_by(model, job.settings.chunk_size), model)
  classes = target.judge(test)[0]
  if methods.is_clean_only:
    return _summary.summarise(job, stage, test, classes, test[:0], {}, {})
  if rows is None:
    rows = job.inputs.dataset.first(test, methods.attack_size).indices
  places = _summary.positions(test, rows)
  attacked, right = test[places], (classes == test.labels)[places]
  measured: dict[str, _measure.Measured] = {}
  withstood: dict[str, np.ndarray] = {}  # By the ball's attacks, and by other threats.
  probed: dict[str, np.ndarray] = {}
  every: list[evaluation.Scores] = []
  used: dict[str, attacks.Attack] = {}
  for name, threat in methods.threats_by_name.items():
    scores = _attack(job, model, attacked, threat)
    levels, draws = bool(job.settings.threats), 0 if job.settings.attacks else None
    found = _measure.measure(
      job, target, attacked, right, threat, levels=levels, draws=draws
    )
    probed[name] = found.withstood
    if scores:
      every.append(scores)
      used |= {attack.name: attack for attack in methods.suite(threat).white_box}
      # Within a ball the score is the suite's alone, so that it can be compared.
      before = True if threats.is_ball(threat) else found.withstood
      found = found._replace(withstood=before & scores.standing)
    measured[name] = found
    leads = threats.is_ball(threat) and threat is methods.leading_threat
    withstood |= scores.withstood if scores and leads else {name: found.withstood}
  result = _summary.summarise(job, stage, test, classes, attacked, measured, withstood)
  of_few = evaluation.about_one_class(attacked.require_labels(), classes[places])
  warnings = [as_flags(w) for found in every for w in found.warnings if w not in of_few]
  result["warnings"] = list(dict.fromkeys(warnings + result["warnings"]))
  result["bad_gradients"] = max((found.bad_gradients for found in every), default=0)
  result["probed"] = _summary.pack_each(probed)
  result["attacks"] = job.fingerprints.attacks(used.values())
  return result


def on_cases(job: Job, scored: Scored) -> store.CasesScore:
  cases, size = job.methods.cases.split, job.settings.chunk_size
  right = (
    evaluation.predict(scored.classifier(job), cases, chunk_size=size) == cases.labels
  )
  return {
    "correct": int(right.sum()),
    "size": len(right),
    "file": str(job.settings.cases),
    "right": _summary.pack(right),
  }
