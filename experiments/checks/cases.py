"""Checks a work directory's cases against its data and its reloaded twins.

python -m experiments.checks.cases runs/NAME
"""

import sys

import numpy as np

from twinfuzz_jax import data, evaluation, kernels, store

kernels.use_all_cores()
run = store.read(sys.argv[1])
results, cases = run.results, run.cases()
config = results["config"]
twins = {name: run.model(name) for name in ("vulnerable", "resistant")}
subject = twins.pop(results["subject"])
dataset = data.load(
  config["dataset"],
  image_size=subject.input_shape[:2],
  resize=subject.resize,
  model_classes=subject.class_names,
  test_domain=config["test_domain"],
)
split = dataset.train[np.searchsorted(dataset.train.indices, cases.origins)]
images = cases.images
checks = {
  "distinct": len({image.tobytes() for image in images}) == len(images),
  "within eps": abs(images - split.images).max() <= config["eps"] + 1e-6,
  "origins' labels": (cases.labels == split.labels).all(),
  "subject replays": (evaluation.predict(subject, images) == cases.predictions).all(),
  "twin replays": (
    evaluation.predict(*twins.values(), images) == cases.scores["twin_predictions"]
  ).all(),
}
print(f"{len(images)} cases:", {name: bool(passed) for name, passed in checks.items()})
sys.exit(not all(checks.values()))
