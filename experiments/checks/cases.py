"""Checks a work directory's cases against its data and its reloaded twins.

python -m experiments.checks.cases runs/NAME
"""

import json
import pathlib
import sys

import numpy as np

from twinfuzz_jax import data, evaluation, kernels, models

kernels.use_all_cores()
workdir = pathlib.Path(sys.argv[1])
results = json.loads((workdir / "results.json").read_text())
config, cases = results["config"], dict(np.load(workdir / "cases.npz"))
twins = {
  name: models.load(workdir / "models" / name) for name in ("vulnerable", "resistant")
}
subject = twins.pop(results["subject"])
dataset = data.load(
  config["dataset"],
  image_size=subject.input_shape[:2],
  resize=subject.resize,
  model_classes=subject.class_names,
  test_domain=config["test_domain"],
)
split = dataset.train[np.searchsorted(dataset.train.indices, cases["origins"])]
images = cases["images"]
checks = {
  "distinct": len({image.tobytes() for image in images}) == len(images),
  "within eps": abs(images - split.images).max() <= config["eps"] + 1e-6,
  "origins' labels": (cases["labels"] == split.labels).all(),
  "subject replays": (
    evaluation.predict(subject, images) == cases["predictions"]
  ).all(),
  "twin replays": (
    evaluation.predict(*twins.values(), images) == cases["twin_predictions"]
  ).all(),
}
print(f"{len(images)} cases:", {name: bool(passed) for name, passed in checks.items()})
sys.exit(not all(checks.values()))
