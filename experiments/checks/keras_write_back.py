"""Scores a hardened Keras model here and, from its written-back file, in Keras.

KERAS_BACKEND=jax python -m experiments.checks.keras_write_back runs/harden_keras
"""

import json
import pathlib
import sys

import keras
import numpy as np

from experiments import RESULTS
from twinfuzz_jax import attacks, data, evaluation, kernels, store

ATTACKED = 500

folder = pathlib.Path(sys.argv[1])
run = store.read(folder)
config, ours = run.results["config"], run.model("hardened")
test, budget = data.load(config["dataset"]).test, kernels.Budget(config["eps"])
theirs = keras.saving.load_model(folder / "models/hardened/model.h5", compile=False)
inputs = (ours, test.images[:ATTACKED], test.labels[:ATTACKED], budget)
found = {}
for name, images in {
  "clean": test.images,
  "pgd": attacks.run(attacks.pgd(), *inputs).images,
}.items():
  # The written-back file expects the same preprocessing as the one that came in.
  given = (images - np.float32(config["mean"] or 0)) / np.float32(config["std"] or 1)
  classes = evaluation.predict(ours, images), theirs.predict(given, 500, 0).argmax(1)
  here, in_keras = (
    float((each == test.labels[: len(each)]).mean()) for each in classes
  )
  differing = int((classes[0] != classes[1]).sum())
  found[name] = {"here": here, "in_keras": in_keras, "differing": differing}
print(text := json.dumps(found, indent=1))
(RESULTS / f"{folder.name}_written_back.json").write_text(text + "\n")
