"""The stages that score models. Each is kept per model, suite, split and size."""

import dataclasses
import functools
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from twinfuzz_jax import _files, attacks, data, evaluation, kernels, models
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.pipeline.engine import _fingerprints
from twinfuzz_jax.pipeline.engine._job import (
  GIVEN,
  MODELS,
  VULNERABLE,
  WITHOUT,
  Job,
  Stage,
)

_WORTH_ESTIMATING = 1e12  # Multiply-adds: some tens of seconds on a CPU.
_SCALES = (0, 0.25, 0.5, 0.75, 1, 1.5, 2)  # Of eps, for the curve.


@dataclasses.dataclass(frozen=True)
class Scored:
  """A model to score. A visitor comes from outside an existing directory."""

  name: str
  visitor: models.Classifier | None = None
  path: str = ""  # Where a visitor came from.

  def identity(self, job: Job) -> str:
    if self.visitor is None:
      return self.name
    return f"{self.name}-{job.fingerprints.model(self.visitor)['sha256']}"


def pack(right: np.ndarray) -> dict[str, Any]:
  """Per-image outcomes, small enough for the manifest."""
  return {"size": len(right), "bits": np.packbits(right).tobytes().hex()}


def unpack(packed: dict[str, Any]) -> np.ndarray:
  bits = np.frombuffer(bytes.fromhex(packed["bits"]), np.uint8)
  return np.unpackbits(bits, count=packed["size"]).astype(bool)


def _announce(
  job: Job, model: models.Classifier, chosen: Sequence[attacks.Attack], test: data.Split
) -> None:
  """Says how long attacks will take, from the time of a few plain passes."""
  size = min(job.inputs.attack_size, len(test))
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


def attack_keywords(job: Job) -> dict[str, Any]:
  s, inputs = job.settings, job.inputs
  sizes = {"attack_size": inputs.attack_size, "chunk_size": s.chunk_size}
  return {"suite": inputs.suite, "seed": s.seed, **sizes}


def _freeze(job: Job, source: str, split: str, output: str) -> dict[str, Any]:
  inputs, model, test = job.inputs, job.model(source), job.inputs.split(split)
  _announce(job, model, inputs.suite.transfer, test)
  warnings: list[str] = []
  with _progress.noting_warnings(warnings):
    frozen = evaluation.freeze(model, test, inputs.budget, **attack_keywords(job))
  images = {f"images/{name}": each for name, each in frozen.images.items()}
  with _files.atomic(job.path(output)) as partial:
    np.savez(partial, allow_pickle=False, labels=frozen.labels, **images)
  return {
    "source": source,
    "sha256": frozen.digest,
    "size": len(frozen.labels),
    "attacks": job.fingerprints.attacks(inputs.suite.transfer),
    "unprojected": [a.name for a in inputs.suite.transfer if a.minimal],
    "median_distance": {k: float(np.median(d)) for k, d in frozen.distances.items()},
    "warnings": warnings,
  }


def _model_of(job: Job, scored: Scored) -> models.Classifier:
  return scored.visitor or job.model(scored.name)


def _transfer(job: Job, scored: Scored, frozen_file: str) -> dict[str, Any]:
  arrays = _files.read_arrays(job.path(frozen_file))
  labels = arrays.pop("labels")
  images = {name.removeprefix("images/"): each for name, each in arrays.items()}
  frozen = evaluation.TransferSet(images, labels, {})
  right = evaluation.transferred(
    _model_of(job, scored), frozen, job.settings.chunk_size
  )
  return {name: pack(each) for name, each in right.items()}


def _by_eps(
  job: Job, model: models.Classifier, attacked: data.Split, standing: np.ndarray
) -> dict[str, Any]:
  s, budget = job.settings, job.inputs.budget
  part = attacked[: max(len(attacked) // 4, 8)]
  budgets = [kernels.Budget(scale * budget.eps, budget.norm) for scale in _SCALES]
  curve = evaluation.accuracy_by_eps(
    model, part, budgets, seed=s.seed, chunk_size=s.chunk_size
  )
  curve[_SCALES.index(1) :] &= standing[: len(part)]
  eps = [each.eps for each in budgets]
  return {"eps": eps, "accuracy": curve.mean(1).tolist(), "size": len(part)}


def _score(job: Job, scored: Scored, split: str) -> dict[str, Any]:
  inputs, model, test = job.inputs, _model_of(job, scored), job.inputs.split(split)
  _announce(job, model, inputs.suite.white_box, test)
  scores = evaluation.evaluate(model, test, inputs.budget, **attack_keywords(job))
  right = scores.predictions == scores.labels
  count = functools.partial(np.bincount, minlength=model.num_classes)
  attacked = test.first(len(scores.standing))

  def by_class(labels: np.ndarray, right: np.ndarray) -> list[float | None]:
    pairs = zip(count(labels[right]).tolist(), count(labels).tolist(), strict=True)
    return [correct / size if size else None for correct, size in pairs]

  left, broken = scores.attacked_right, {"clean": int((~scores.attacked_right).sum())}
  for name, withstood in scores.withstood.items():
    left, broken[name] = left & withstood, int((left & ~withstood).sum())
  return {
    "clean": pack(right),
    "white_box": {name: pack(each) for name, each in scores.withstood.items()},
    "per_class": by_class(scores.labels, right),
    "per_class_white_box": by_class(attacked.require_labels(), scores.standing),
    "broken": broken,
    "by_eps": _by_eps(job, model, attacked, scores.standing),
    "bad_gradients": scores.bad_gradients,
    "warnings": list(scores.warnings),
    "attacks": job.fingerprints.attacks(inputs.suite.white_box),
  }


def _on_cases(job: Job, scored: Scored) -> dict[str, Any]:
  cases, size = job.inputs.cases.split, job.settings.chunk_size
  right = (
    evaluation.predict(_model_of(job, scored), cases, chunk_size=size) == cases.labels
  )
  return {"correct": int(right.sum()), "size": len(right), "file": job.settings.cases}


def split_name(job: Job, scored: Sequence[Scored], command: str) -> str:
  """A lone split is scored whole only by models that never learnt from it here."""
  s, dataset = job.settings, job.inputs.dataset
  paths = [s.model, s.vulnerable, *(each.path for each in scored)]
  learnt = {source for p in paths if p for source in models.trained_on(p)}
  source, seen = dataset.test.source, dataset.test.source in learnt
  if dataset.whole is not None:  # Changed labels hold out another fifth.
    parts = {each for each in learnt if each.startswith(f"{source}:")}
    seen = bool(parts - {source + WITHOUT + dataset.fifth})
  if seen:
    job.inputs.warnings.append(
      "The model was trained on images of this test split, so its scores flatter it."
    )
  trained = any(job.has(name) and not job.given(name) for name in MODELS)
  if dataset.whole is None or dataset.whole.source in learnt:
    return "test"
  if trained or command not in ("evaluate", "prioritize"):
    return "test"
  if learnt:
    job.inputs.warnings.append(
      "The model was trained here on other data, so all of this set is scored. If it "
      "is that data with images added, removed or resized, the scores flatter it."
    )
  return "whole"


def limit_of(job: Job, split: str | None) -> str:
  """Any --test_size on a whole set, which the held-out fifth's fingerprint misses."""
  whole = job.inputs.dataset.whole
  cut = split == "whole" and whole is not None and len(whole) < len(whole.stored.pixels)
  return str(job.settings.test_size) if cut else ""


def add_scoring(
  job: Job, scored: Sequence[Scored], command: str
) -> list[dict[str, Any]]:
  """Plans the scores; returns for each model the names of the stages that hold them."""
  inputs, s = job.inputs, job.settings
  job.split = split = split_name(job, scored, command)
  suite = ",".join(s.attacks) if s.attacks else s.suite
  every = job.fingerprints.attacks([*inputs.suite.transfer, *inputs.suite.white_box])
  kind = f"attacks-{_fingerprints.hashed(every)['sha256']}" if s.attacks else suite
  tag = f"{kind}-{split}{limit_of(job, split)}-{inputs.attack_size}"
  key = job.facts.key("test_dataset", "eps", "norm", "attack_size")

  source = None
  if job.has(VULNERABLE) or s.vulnerable:
    source = VULNERABLE
  elif any(map(job.has, MODELS)) or (scored[0].visitor and job.has("fuzz")):
    source = GIVEN
  frozen, frozen_file = f"freeze/{source}/{tag}", f"stages/frozen-{source}-{tag}.npz"
  with_twin = key | job.facts.key("vulnerable")
  if source:
    run = functools.partial(_freeze, job, source, split, frozen_file)
    title = f"Freezing the transfer set on the model `{source}`"
    job.add(Stage(frozen, title, with_twin, run, [source], [frozen_file]))

  evaluations = []
  for each in scored:
    name, at = each.name, f"{each.identity(job)}/{tag}"
    after = [] if each.visitor else [name]
    stages = {"score": f"score/{at}"}
    run = functools.partial(_score, job, each, split)
    own = with_twin if name == VULNERABLE else key
    job.add(Stage(stages["score"], f"Attacking the model `{name}`", own, run, after))
    if source:
      stages |= {"frozen": frozen, "transfer": f"transfer/{source}/{at}"}
      run = functools.partial(_transfer, job, each, frozen_file)
      job.add(Stage(stages["transfer"], "", with_twin, run, [*after, frozen]))
    if job.cases_given and command == "evaluate":
      stages["cases"] = f"cases/{each.identity(job)}/{inputs.cases.fingerprint()}"
      run = functools.partial(_on_cases, job, each)
      job.add(Stage(stages["cases"], "", job.facts.key(), run, after))
    about = {"model": name, "suite": suite, "split": split, "path": each.path or None}
    evaluations.append(about | {"stages": stages})
  return evaluations
