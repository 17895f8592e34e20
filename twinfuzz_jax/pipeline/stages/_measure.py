"""Tries one threat on some images. `evaluate` and `scan` both score by this."""

import json
from typing import Any, NamedTuple

import jax
import numpy as np

from twinfuzz_jax import data, evaluation, kernels, models, threats
from twinfuzz_jax.pipeline.engine import Job

_BLACK_BOX_CHUNK = 16


class Target(NamedTuple):
  """The model under test."""

  judge: evaluation.Judge
  classifier: models.Classifier | None  # None for a black box.


class Measured(NamedTuple):
  """What a threat did to N images, of which it broke F. It holds only arrays."""

  by_level: np.ndarray  # [N, 6], or [N, 0] if levels were not asked for.
  early: np.ndarray  # Likewise, at `evaluation.EARLY_LEVELS`.
  withstood: np.ndarray  # [N]: right when clean, and no fault was found.
  needed: np.ndarray  # [N] within a ball, as `evaluation.breaking_eps` gives it.
  strips: np.ndarray  # [1, 6, H, W, C], or with no levels [0].
  rows: np.ndarray  # [F], as stored. The rest is of each one's mildest fault.
  severities: np.ndarray
  strengths: np.ndarray
  predictions: np.ndarray
  images: np.ndarray  # uint8
  words: np.ndarray
  parameters: np.ndarray  # As JSON.


def join(parts: list[Measured]) -> Measured:
  return Measured(*map(np.concatenate, zip(*parts, strict=True)))


def _in_words(
  threat: threats.Threat, severities: np.ndarray, parameters: threats.Parameters
) -> dict[str, np.ndarray]:
  rows = [jax.tree.map(lambda a, i=i: a[i], parameters) for i in range(len(severities))]
  words = map(threats.describe, [threat] * len(rows), severities.tolist(), rows)
  texts = (json.dumps(row, default=lambda a: a.tolist()) for row in rows)
  return {"words": np.array([*words], str), "parameters": np.array([*texts], str)}


def _within_ball(
  job: Job, target: Target, part: data.Split, right: np.ndarray, ball: kernels.Budget
) -> dict[str, Any]:
  assert target.classifier
  needed, images = evaluation.nearest_faults(
    target.classifier, part, right, ball.norm, job.settings.chunk_size
  )
  rows = np.flatnonzero(right & (needed <= ball.eps))
  # The nearest fault lies on the boundary, so it is rounded away from its origin.
  origins, levels = 255 * part.take(rows), 255 * images[rows]
  rounded = np.where(levels > origins, np.ceil(levels - 1e-3), np.floor(levels + 1e-3))
  pictures, labels = rounded.astype(np.uint8), part.require_labels()[rows]
  classes = target.judge(data.from_arrays(pictures, labels))[0] if len(rows) else labels
  rows, pictures, classes = (a[classes != labels] for a in (rows, pictures, classes))
  return _in_words(ball, needed[rows], None) | {
    "withstood": needed > ball.eps,
    "needed": needed,
    "rows": part.indices[rows],
    "severities": needed[rows],
    "strengths": needed[rows],
    "predictions": classes,
    "images": pictures,
  }


def measure(
  job: Job,
  target: Target,
  part: data.Split,
  right: np.ndarray,
  threat: threats.Threat,
  *,
  levels: bool = True,
  draws: int | None = None,
) -> Measured:
  """`right` marks the images that are right when clean. A ball needs no `draws`."""
  found: dict[str, Any] = dict.fromkeys(("by_level", "early"), np.zeros((len(part), 0)))
  found |= {"strips": np.zeros(0, np.uint8), "needed": np.zeros(0)}
  if levels:
    own = target.classifier.chunk_size if target.classifier else _BLACK_BOX_CHUNK
    draws = threats.draws_of(threat) if draws is None else draws
    probed = evaluation.probe(
      target.judge,
      part,
      right,
      threat,
      draws=0 if threats.is_ball(threat) else draws,
      seed=job.settings.seed,
      chunk_size=job.settings.chunk_size or own,
    )
    found |= _in_words(threat, probed.faults.severities, probed.faults.parameters) | {
      "by_level": probed.by_level,
      "early": probed.early,
      "withstood": right & ~np.isin(np.arange(len(part)), probed.broken),
      "strips": probed.strip[None],
      "rows": part.indices[probed.broken],
      "severities": probed.faults.severities,
      "strengths": probed.faults.strengths,
      "predictions": probed.predictions,
      "images": probed.faults.images,
    }
  if threats.is_ball(threat):
    found |= _within_ball(job, target, part, right, threat)
  return Measured(**found)
