"""The stages that read found cases: their coverage, and faults as pictures."""

import functools
from typing import Any

import numpy as np
from PIL import Image

from twinfuzz_jax import (
  _files,
  evaluation,
  kernels,
  models,
  store,
  threats,
)
from twinfuzz_jax.pipeline.engine import Job, Stage

_EXPORT_BLOCK = 256


def _coverage(job: Job, subject: str) -> dict[str, store.Coverage]:
  """Of the cases, beside that of their clean origins."""
  inputs, model, size = job.inputs, job.model(subject), job.settings.chunk_size
  cases, ranges = store.read_cases(job.path(store.CASES), "origins"), None
  if any(criterion.needs_ranges for criterion in job.methods.criteria):
    ranges = evaluation.neuron_ranges(model, inputs.split("train"), chunk_size=size)
  seeds = inputs.stored_split(job.settings.seed_split)
  origins = seeds.at_stored(np.unique(np.asarray(cases.origins)))
  shares = [
    evaluation.coverage(model, split, job.methods.criteria, ranges, chunk_size=size)
    for split in (cases.split, origins)
  ]
  return {
    name: {"parameter": criterion.parameter, "cases": ours, "origins": theirs}
    for name, criterion, ours, theirs in zip(
      job.settings.coverage, job.methods.criteria, *shares, strict=True
    )
  }


def _export(job: Job, subject: str) -> store.Exported:
  """Saves, as `faults/CASE.png`, the faults that are still faults in 8 bits."""
  s, threat = job.settings, job.methods.threat
  cases = _files.read_arrays(job.path(store.CASES))
  seeds = job.inputs.stored_split(s.seed_split)
  # Rounding must not leave the ball. Other threats set no limit in pixels.
  ball = threat if threats.is_ball(threat) and job.result("fuzz")["bounded"] else None
  labels = cases["labels"]
  faults = np.flatnonzero(cases["predictions"] != labels)
  old = cases["origin_predictions"][faults] != labels[faults]
  chosen, survived = faults[np.argsort(old, kind="stable")][: s.export_faults], 0
  with _files.atomic(job.path(store.PICTURES)) as folder:
    folder.mkdir()
    for start in range(0, len(chosen), _EXPORT_BLOCK):
      rows = chosen[start : start + _EXPORT_BLOCK]
      origins: Any = seeds.at_stored(cases["origins"][rows]).images
      images: Any = cases["images"][rows]
      rounded = np.asarray(kernels.to_bytes(images, origins, ball))
      floats: Any = rounded / np.float32(255)
      wrong = evaluation.predict(job.model(subject), floats, chunk_size=s.chunk_size)
      keep = wrong != labels[rows]
      if ball:
        keep &= (
          np.asarray(kernels.distance(floats, origins, ball.norm)) <= ball.eps + 1e-5
        )
      for row, image in zip(rows[keep], rounded[keep], strict=True):
        picture = Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
        picture.save(folder / f"{row:06d}.png")
      survived += int(keep.sum())
  return {"tried": len(chosen), "survived": survived}


def add(job: Job, subject: str) -> None:
  after = [subject, "fuzz"]
  if job.methods.criteria:
    models.neuron_layers(job.inputs.model)  # It refuses a model without neurons.
    measure = functools.partial(_coverage, subject=subject)
    key = job.keys.of("coverage")
    job.add(Stage("coverage", "Measuring coverage", key, measure, after))
  if job.settings.export_faults:
    export = functools.partial(_export, subject=subject)
    key = job.keys.of("export_faults")
    job.add(
      Stage("export", "Saving faults as PNG", key, export, after, [store.PICTURES])
    )
