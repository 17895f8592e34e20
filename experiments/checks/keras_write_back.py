"""Scores a hardened Keras model here and, from its written-back file, in Keras.

KERAS_BACKEND=jax python -m experiments.checks.keras_write_back runs/harden_keras
"""

import json
import pathlib
import sys

import keras

from experiments import RESULTS
from twinfuzz_jax import attacks, data, evaluation, kernels, models

folder, test = (
  pathlib.Path(sys.argv[1], "models/hardened"),
  data.load("data/mnist").test,
)
ours = models.load(folder)
theirs = keras.saving.load_model(folder / "model.h5", compile=False)
inputs = (ours, test.images[:500], test.labels[:500], kernels.Budget(0.3))
found = {}
for name, images in {
  "clean": test.images,
  "pgd": attacks.run(attacks.pgd(), *inputs).images,
}.items():
  classes = evaluation.predict(ours, images), theirs.predict(images, 500, 0).argmax(1)
  here, in_keras = (
    float((each == test.labels[: len(each)]).mean()) for each in classes
  )
  differing = int((classes[0] != classes[1]).sum())
  found[name] = {"here": here, "in_keras": in_keras, "differing": differing}
print(text := json.dumps(found, indent=1))
(RESULTS / "harden_keras.json").write_text(text + "\n")
