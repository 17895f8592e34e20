"""The examples of adversarial pre-training, which derives the resistant twin."""

import numpy as np

from twinfuzz_jax import _errors, _files, attacks, data, kernels, models

_BLOCK_BYTES = 2**27


def adversarial_examples(
  vulnerable: models.Classifier,
  train: data.Split,
  budget: kernels.Budget,
  *,
  fraction: float = 0.2,
  seed: int = 0,
  chunk_size: int | None = None,
) -> data.Split:
  """Examples crafted on a model, half by FGSM and half by PGD, with true labels.

  `train(vulnerable, [split, examples])` then gives the resistant twin.

  Args:
    vulnerable: The trained model to attack.
    train: Its labelled training data.
    budget: The attacks' ball.
    fraction: How many examples, as a share of `train`.
    seed: Chooses the images, and PGD's starts.
    chunk_size: Images per device at once; by default the model's.
  """
  _errors.check_number("The adversarial fraction", fraction, 0, 1)
  order = np.random.default_rng(seed).permutation(len(train))
  chosen = order[: round(fraction * len(train))]
  images = _files.scratch((len(chosen), *train.image_shape))
  labels = train.require_labels()[chosen]
  for half, attack in enumerate((attacks.fgsm(), attacks.pgd())):
    every = np.arange(half, len(chosen), 2)
    for rows in np.array_split(every, images.nbytes // _BLOCK_BYTES + 1):
      inputs = (vulnerable, train.take(chosen[rows]), labels[rows], budget)
      result = attacks.run(
        attack, *inputs, seed=seed, ids=rows // 2, chunk_size=chunk_size
      )
      images[rows] = result.images
  return data.from_arrays(images, labels)
