r"""The TwinFuzz authors' vulnerable MNIST model as a black box, and inputs for it.

python -m experiments.papers.lbt.black_box 2000
twinfuzz prioritize --flagfile=experiments/papers/lbt/black_box.cfg \
  --workdir=runs/black_box

The first writes so many test images, every second one under FGSM at 0.1.
"""

import functools
import sys

import numpy as np

from twinfuzz_jax import attacks, data, evaluation, kernels, models


@functools.cache
def target() -> models.Classifier:
  return models.load("data/models/lenet5_mnist_vulnerable.h5")


def classify(images: np.ndarray) -> np.ndarray:
  return evaluation.predict(target(), images)


if __name__ == "__main__":
  test = data.load("data/mnist").test[: int(sys.argv[1])]
  images, labels = test.images, test.labels
  inputs = (target(), images[::2], labels[::2], kernels.Budget(0.1))
  images[::2] = attacks.run(attacks.fgsm(), *inputs).images
  np.savez(f"data/mnist_fgsm_{len(test)}.npz", images=images, labels=labels)
