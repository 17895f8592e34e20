"""Turns what was measured into a scoring stage's result, and the report's pictures."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from twinfuzz_jax import _files, data, evaluation, kernels, store, threats
from twinfuzz_jax.pipeline.engine import Job, hashed
from twinfuzz_jax.pipeline.stages._measure import Measured

_CURVE_POINTS, _CURVE_END = 21, 0.97  # It ends at this quantile of the breaking eps.
_NOTABLE_FALL = 0.05
_WRONG_SHOWN, _FAULTS_SHOWN = 16, 18


def pack(right: np.ndarray) -> store.Bits:
  return {"size": len(right), "bits": np.packbits(right).tobytes().hex()}


def pack_each(flags: Mapping[str, np.ndarray]) -> dict[str, store.Bits]:
  return {name: pack(right) for name, right in flags.items()}


def unpack(packed: store.Bits) -> np.ndarray:
  bits = np.frombuffer(bytes.fromhex(packed["bits"]), np.uint8)
  return np.unpackbits(bits, count=packed["size"]).astype(bool)


def pictures_file(stage: str) -> str:
  return f"stages/pictures-{hashed(stage)['sha256']}.npz"


def sources(split: data.Split, stored_rows: np.ndarray) -> np.ndarray:
  """Each image's file, or else its row as stored."""
  names = split.stored.names
  return np.array([str(i) if names is None else names[i] for i in stored_rows], str)


def positions(split: data.Split, stored_rows: np.ndarray) -> np.ndarray:
  """Where these stored rows, which it must hold, lie in a split."""
  order = np.argsort(split.indices)
  return order[np.searchsorted(split.indices, stored_rows, sorter=order)]


def _finite(value: float) -> Any:
  return value if math.isfinite(value) else None


def _by_class(labels: np.ndarray, right: np.ndarray, count: int) -> list[float | None]:
  """`right` is a flag or a share for each image."""
  correct, sizes = (np.bincount(labels, w, count).tolist() for w in (right, None))
  return [n / size if size else None for n, size in zip(correct, sizes, strict=True)]


def _by_eps(ball: kernels.Budget, found: Measured) -> store.Curve:
  """The curve, on a scale that ends where nearly all images have been broken."""
  limit, needed = float(ball.eps), found.needed.astype(float)
  needed = np.where(found.withstood, needed, np.minimum(needed, limit))
  right = needed[found.needed > 0]
  reached = right[np.isfinite(right)]
  end = float(f"{np.quantile(reached, _CURVE_END):.2g}") if len(reached) else limit
  grid = (float(f"{eps:.6g}") for eps in np.linspace(0, end, _CURVE_POINTS))
  eps = sorted({limit, *grid})
  return {
    "eps": eps,
    "accuracy": [float(np.mean(needed > each)) for each in eps],
    "size": len(needed),
    "norm": ball.norm,
    "median": _finite(float(np.median(right))) if len(right) else None,
    "by_image": [_finite(float(f"{each:.4g}")) for each in needed],
  }


def _level_of_notable_fall(found: Measured) -> float | None:
  """Where accuracy first falls by five points, interpolated between levels."""
  clean, *later = found.by_level.mean(0)
  accuracy = np.array([clean, *found.early.mean(0), *later])
  levels = np.array([0, *evaluation.EARLY_LEVELS, *range(1, len(later) + 1)])
  if not len(fallen := np.flatnonzero(accuracy <= clean - _NOTABLE_FALL)):
    return None
  pair = [fallen[0], fallen[0] - 1]
  return float(np.interp(clean - _NOTABLE_FALL, accuracy[pair], levels[pair]))


def _of_threat(
  threat: threats.Threat, found: Measured, shape: tuple[int, ...]
) -> store.ThreatScores:
  by_level, each = found.by_level.mean(0), threats.at_levels(threat)
  limit, *levels = (threats.limit_of(one, shape) for one in (threat, *each))
  level, notable = _level_of_notable_fall(found), None
  if level is not None and isinstance(threat, threats.BuiltIn):
    # Its unit need not be linear in its level.
    notable = threats.limit_of(each[-1].scaled(level / threats.LEVELS), shape)
  elif level is not None:
    notable = float(np.interp(level, range(len(levels)), levels))
  # A built-in threat's `limit` rises with its level, even where its severity falls.
  scale: Any = [limit, *levels]
  if isinstance(threat, threats.BuiltIn):
    scale = [one.limit for one in (threat, *each)]  # type: ignore[attr-defined]
  return {
    "unit": threats.unit_of(threat),
    "limit": _finite(limit),
    "images": len(found.withstood),
    "worst_case": float(found.withstood.mean()),
    "levels": list(map(_finite, levels)),
    "by_level": by_level.tolist(),
    "at_limit": float(np.interp(scale[0], scale[1:], by_level)),
    "five_points_at": notable,
    "draws": None if threats.is_ball(threat) else threats.draws_of(threat),
  }


def mildest_first(measured: Mapping[str, Measured]) -> list[tuple[str, int]]:
  """Every fault as its threat and row: each threat's mildest, then its next, in turn.

  Images that lie on a boundary fall to anything, so each is first shown only once.
  """
  ranked = [
    (rank, found.strengths[row], name, int(row))
    for name, found in measured.items()
    for rank, row in enumerate(np.argsort(found.strengths, kind="stable"))
  ]
  seen, turns = set(), dict.fromkeys(measured, 0)
  keyed: list[tuple[bool, int, int, str, int]] = []
  for _, _, name, row in sorted(ranked):
    is_repeat = (origin := measured[name].rows[row]) in seen
    keyed.append((is_repeat, turns[name], len(keyed), name, row))
    turns[name] += not is_repeat
    seen.add(origin)
  return [(name, row) for *_, name, row in sorted(keyed)]


def _pictures(
  clean: data.Split, classes: np.ndarray, measured: Mapping[str, Measured]
) -> dict[str, Any]:
  wrong = np.flatnonzero(classes != clean.labels)[:_WRONG_SHOWN]
  arrays: dict[str, Any] = {
    "wrong/images": evaluation.to_bytes(clean.take(wrong)),
    "wrong/sources": sources(clean, clean.indices[wrong]),
    "wrong/labels": clean.require_labels()[wrong],
    "wrong/predictions": classes[wrong],
  }
  with_levels = {name: found for name, found in measured.items() if len(found.strips)}
  arrays |= {
    f"strip/{i}": found.strips[0] for i, found in enumerate(with_levels.values())
  }
  if shown := mildest_first(measured)[:_FAULTS_SHOWN]:
    for field in ("rows", "images", "words", "predictions"):
      arrays[f"mild/{field}"] = np.array(
        [getattr(measured[n], field)[i] for n, i in shown]
      )
    origins = clean[positions(clean, arrays["mild/rows"])]
    arrays["mild/origins"] = evaluation.to_bytes(origins.images)
    arrays["mild/sources"] = sources(clean, origins.indices)
    arrays["mild/labels"] = origins.labels
  return arrays


def summarise(
  job: Job,
  stage: str,
  clean: data.Split,
  classes: np.ndarray,
  attacked: data.Split,
  measured: Mapping[str, Measured],
  withstood: Mapping[str, np.ndarray],
) -> store.ScoreStage:
  """A scoring stage's result. White-box accuracy is the worst case over all threats.

  Args:
    job: The command.
    stage: The stage's name.
    clean: The images that were classified,
    classes: and their classes.
    attacked: Those of them that threats were tried on.
    measured: By threat, for the first of those images. Their numbers may differ.
    withstood: By attack or threat, likewise.
  """
  labels, count = clean.require_labels(), len(job.inputs.class_names)
  right, known = classes == labels, job.methods.threats_by_name
  size = min(map(len, withstood.values()), default=0)
  left = right[positions(clean, attacked.indices[:size])]
  broken = {"clean": int((~left).sum())} if size else {}
  for name, flags in withstood.items():
    left, broken[name] = left & flags[:size], int((left & ~flags[:size]).sum())
  with_levels = {name: m for name, m in measured.items() if m.by_level.shape[1]}
  balls = {name: ball for name in measured if threats.is_ball(ball := known[name])}
  changed = [m.by_level[:size, 1:] for n, m in with_levels.items() if n not in balls]
  attacked_labels = attacked.require_labels()[:size]
  pairs, counts = np.unique(
    [labels[~right], classes[~right]], axis=1, return_counts=True
  )
  with _files.atomic(job.path(pictures_file(stage))) as partial:
    np.savez(partial, allow_pickle=False, **_pictures(clean, classes, measured))
  result: store.ScoreStage = {
    "clean": pack(right),
    "white_box": {name: pack(flags[:size]) for name, flags in withstood.items()},
    "rows": attacked.indices[:size].tolist(),
    "per_class": _by_class(labels, right, count),
    "per_class_white_box": _by_class(attacked_labels, left, count),
    "per_class_changed": (
      _by_class(attacked_labels, np.hstack(changed).mean(1), count) if changed else None
    ),
    "class_sizes": np.bincount(labels, minlength=count).tolist(),
    "confusions": np.vstack([pairs, counts]).T.tolist(),
    "broken": broken,
    "by_eps": next((_by_eps(ball, measured[n]) for n, ball in balls.items()), None),
    "threats": {
      name: _of_threat(known[name], found, clean.image_shape)
      for name, found in with_levels.items()
    },
    "bad_gradients": 0,
    "warnings": evaluation.about_one_class(labels, classes),
    "attacks": [],
  }
  if not job.inputs.labelled:
    result["stand_ins"] = labels.tolist()
  return result
