"""Writes a scan's faults: as a table, as cases to score on, and as pictures."""

from collections.abc import Mapping

import numpy as np
from PIL import Image

from twinfuzz_jax import _files, data, fuzzing, store, threats
from twinfuzz_jax.pipeline.engine import Job
from twinfuzz_jax.pipeline.stages import _summary
from twinfuzz_jax.pipeline.stages._measure import Measured

FILES = (store.BREAKING_POINTS, store.BREAKING_CASES, store.BREAKING_PICTURES)
_HEADER = ("case", "source", "label", "threat", "severity", "unit", "prediction")
_HEADER += ("change", "parameters")  # type: ignore[assignment]
_HASHED_AT_ONCE = 64


def write(job: Job, clean: data.Split, measured: Mapping[str, Measured]) -> None:
  faults = _summary.mildest_first(measured)

  def column(field: str, dtype: type) -> np.ndarray:
    return np.array(
      [getattr(measured[name], field)[row] for name, row in faults], dtype
    )

  origins = clean[_summary.positions(clean, column("rows", int))]
  images = column("images", np.uint8).reshape(-1, *clean.image_shape)
  kinds = [name for name, _ in faults]
  blocks = np.array_split(np.arange(len(origins)), len(origins) // _HASHED_AT_ONCE + 1)
  arrays = {
    "labels": origins.require_labels(),
    "predictions": column("predictions", np.int32),
    "origins": origins.indices,
    "origin_hashes": np.concatenate(
      [fuzzing.image_hashes(origins.take(b)) for b in blocks]
    ),
    "threat": np.array(kinds, str),
    "severity": column("severities", np.float32),
  }
  with _files.atomic(job.path(store.BREAKING_CASES)) as partial:
    np.savez(partial, allow_pickle=False, images=images, **arrays)

  # -1 stands for logits that are not finite.
  names = np.array([*map(store.as_text, job.inputs.class_names), ""], object)
  known = job.methods.threats_by_name
  columns = (
    range(len(faults)),
    map(store.as_text, _summary.sources(clean, origins.indices).tolist()),
    names[arrays["labels"]],
    map(store.as_text, kinds),
    (f"{value:.6g}" for value in arrays["severity"].tolist()),
    (store.as_text(threats.unit_of(known[name])) for name in kinds),
    names[arrays["predictions"]],
    map(store.as_text, column("words", str).tolist()),
    column("parameters", str).tolist(),
  )
  with store.table_writer(job.path(store.BREAKING_POINTS), _HEADER) as table:
    table.writerows(zip(*columns, strict=True))

  with _files.atomic(job.path(store.BREAKING_PICTURES)) as folder:
    folder.mkdir()
    for case, image in enumerate(images[: job.settings.export_faults]):
      picture = Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
      picture.save(folder / f"{case:06d}.png")
