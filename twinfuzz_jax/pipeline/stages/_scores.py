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
  kernels,
  models,
  store,
  threats,
)
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.pipeline.engine import Job
from twinfuzz_jax.pipeline.settings import as_flags

_WORTH_ESTIMATING = 1e12  # Multiply-adds: some tens of seconds on a CPU.
_CURVE_POINTS, _CURVE_END = 21, 0.97  # It ends at this quantile of the breaking eps.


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


def _pack(right: np.ndarray) -> store.Bits:
  return {"size": len(right), "bits": np.packbits(right).tobytes().hex()}


def unpack(packed: store.Bits) -> np.ndarray:
  bits = np.frombuffer(bytes.fromhex(packed["bits"]), np.uint8)
  return np.unpackbits(bits, count=packed["size"]).astype(bool)


def _announce(
  job: Job, model: models.Classifier, chosen: Sequence[attacks.Attack], test: data.Split
) -> None:
  """Says how long attacks will take, from the time of a few plain passes."""
  size = min(job.methods.attack_size, len(test))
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
  model, test, threat = (
    job.model(source),
    job.inputs.split(split),
    job.methods.leading_threat,
  )
  suite, size = job.methods.suite(threat), job.methods.attack_size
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
  return {name: _pack(flags) for name, flags in right.items()}


def _by_eps(
  job: Job,
  model: models.Classifier,
  attacked: data.Split,
  ball: kernels.Budget,
  unbroken: np.ndarray,
) -> store.Curve:
  """The curve, on a scale that ends where nearly all images have been broken."""
  size, limit = job.settings.chunk_size, float(ball.eps)
  needed = evaluation.breaking_eps(model, attacked, ball.norm, chunk_size=size)
  needed = np.where(
    unbroken, needed.astype(float), np.minimum(needed, limit, dtype=float)
  )
  right = needed[needed > 0]
  found = right[np.isfinite(right)]
  end = float(f"{np.quantile(found, _CURVE_END):.2g}") if len(found) else limit
  eps = sorted(
    {limit, *(float(f"{e:.6g}") for e in np.linspace(0, end, _CURVE_POINTS))}
  )
  median = float(np.median(right)) if len(right) else np.inf
  return {
    "eps": eps,
    "accuracy": [float(np.mean(needed > each)) for each in eps],
    "size": len(attacked),
    "norm": ball.norm,
    "median": median if np.isfinite(median) else None,
    "by_image": [float(f"{e:.4g}") if np.isfinite(e) else None for e in needed],
  }


def _of_threat(
  job: Job,
  model: models.Classifier,
  attacked: data.Split,
  threat: threats.Threat,
  scores: evaluation.Scores,
) -> store.ThreatScores:
  shape = attacked.image_shape
  right = evaluation.accuracy_by_level(model, attacked, threat, **_keywords(job))
  return {
    "unit": threats.unit_of(threat),
    "limit": threats.limit_of(threat, shape),
    "images": len(attacked),
    "worst_case": scores.white_box.value,
    "levels": [threats.limit_of(level, shape) for level in threats.at_levels(threat)],
    "by_level": right.mean(1).tolist(),
  }


def _by_class(labels: np.ndarray, right: np.ndarray, count: int) -> list[float | None]:
  correct, sizes = (
    np.bincount(a, minlength=count).tolist() for a in (labels[right], labels)
  )
  return [n / size if size else None for n, size in zip(correct, sizes, strict=True)]


def _clean_only(
  job: Job, model: models.Classifier, test: data.Split
) -> store.ScoreStage:
  labels = test.require_labels()
  right = evaluation.predict(model, test, chunk_size=job.settings.chunk_size) == labels
  return {
    "clean": _pack(right),
    "white_box": {},
    "per_class": _by_class(labels, right, model.num_classes),
    "per_class_white_box": [None] * model.num_classes,
    "broken": {},
    "by_eps": None,
    "threats": {},
    "bad_gradients": 0,
    "warnings": [],
    "attacks": [],
  }


def score(job: Job, scored: Scored, split: str) -> store.ScoreStage:
  """Attacks a model under each threat. White-box accuracy is the worst of them."""
  methods, model, test = job.methods, scored.classifier(job), job.inputs.split(split)
  if methods.is_clean_only:
    return _clean_only(job, model, test)
  attacked, by_eps = test.first(methods.attack_size), None
  withstood: dict[str, np.ndarray] = {}  # By the ball's attacks, and by other threats.
  by_threat: dict[str, store.ThreatScores] = {}
  every: list[evaluation.Scores] = []
  for name, threat in methods.threats_by_name.items():
    suite = methods.suite(threat)
    _announce(job, model, suite.white_box, test)
    scores = evaluation.evaluate(
      model,
      test,
      threat,
      suite=suite,
      attack_size=methods.attack_size,
      **_keywords(job),
    )
    every.append(scores)
    if threats.is_ball(threat) and threat is methods.leading_threat:
      withstood |= scores.withstood
      by_eps = _by_eps(job, model, attacked, threat, scores.standing)
    else:
      withstood[name] = scores.standing
    if job.settings.threats:
      by_threat[name] = _of_threat(job, model, attacked, threat, scores)

  right, left = scores.predictions == scores.labels, scores.attacked_right
  broken = {"clean": int((~left).sum())}
  for name, flags in withstood.items():
    left, broken[name] = left & flags, int((left & ~flags).sum())
  suites = map(methods.suite, methods.threats_by_name.values())
  return {
    "clean": _pack(right),
    "white_box": {name: _pack(flags) for name, flags in withstood.items()},
    "per_class": _by_class(scores.labels, right, model.num_classes),
    "per_class_white_box": _by_class(
      attacked.require_labels(), left, model.num_classes
    ),
    "broken": broken,
    "by_eps": by_eps,
    "threats": by_threat,
    "bad_gradients": max(found.bad_gradients for found in every),
    "warnings": list(
      dict.fromkeys(as_flags(w) for found in every for w in found.warnings)
    ),
    "attacks": job.fingerprints.attacks(
      {attack.name: attack for suite in suites for attack in suite.white_box}.values()
    ),
  }


def on_cases(job: Job, scored: Scored) -> store.CasesScore:
  cases, size = job.methods.cases.split, job.settings.chunk_size
  right = (
    evaluation.predict(scored.classifier(job), cases, chunk_size=size) == cases.labels
  )
  return {
    "correct": int(right.sum()),
    "size": len(right),
    "file": str(job.settings.cases),
  }
