"""Draws CAGFuzz's faults on MNIST under each reading, and counts their classes.

python -m experiments.papers.cagfuzz.picture

Run it after errors.toml. It uses seed 0.
"""

import json

import numpy as np
from PIL import Image

from experiments import RESULTS
from experiments.papers.cagfuzz.readings import READINGS
from twinfuzz_jax import data, store

SHOWN = 24


def main() -> None:
  test, rows, taken_for = data.load("data/mnist").test, [], {}
  for label in READINGS:
    cases = store.read(f"runs/errors/mnist,seed=0,{label}").cases()
    faults = np.flatnonzero(cases.predictions != cases.labels)
    firsts = faults[np.unique(cases.origins[faults], return_index=True)[1]]
    taken_for[label] = np.bincount(cases.predictions[firsts], minlength=10).tolist()
    shown = np.random.default_rng(0).permutation(firsts)[:SHOWN]
    rows += [np.hstack(test.take(cases.origins[shown])), np.hstack(cases.images[shown])]
  pixels = np.round(255 * np.vstack(rows)[..., 0]).astype(np.uint8)
  Image.fromarray(pixels).save(RESULTS / "cagfuzz.png")
  (RESULTS / "cagfuzz_taken_for.json").write_text(json.dumps(taken_for) + "\n")


if __name__ == "__main__":
  main()
