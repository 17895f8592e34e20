"""The examples of adversarial pre-training, which derives the resistant twin."""

import numpy as np

from twinfuzz_jax import _errors, _files, attacks, data, models, threats

_BLOCK_BYTES = 2**27


def adversarial_examples(
  vulnerable: models.Classifier,
  train: data.Split,
  budget: threats.Threat,
  *,
  fraction: float = 0.2,
  seed: int = 0,
  chunk_size: int | None = None,
) -> data.Split:
  """Examples crafted on a model, half by FGSM and half by PGD, with true labels.

  `train(vulnerable, [split, examples])` then gives the resistant twin. After
  Goodfellow et al., "Explaining and Harnessing Adversarial Examples", 2015.

  Args:
    vulnerable: The trained model to attack.
    train: Its labelled training data.
    budget: The attacks' ball. Under another threat, `attacks.search` makes them all.
    fraction: How many examples, as a share of `train`.
    seed: Chooses the images, and PGD's starts.
    chunk_size: Images per device at once; by default the model's.

  Example:
    >>> len(training.adversarial_examples(model, split, budget, fraction=0.125))
    4
  """
  _errors.check_number("The adversarial fraction", fraction, 0, 1)
  threats.check(budget, train.image_shape)
  pair = (
    (attacks.fgsm(), attacks.pgd())
    if threats.is_ball(budget)
    else [attacks.search()] * 2
  )
  order = np.random.default_rng(seed).permutation(len(train))
  chosen = order[: round(fraction * len(train))]
  images = _files.scratch((len(chosen), *train.image_shape))
  labels = train.require_labels()[chosen]
  for half, attack in enumerate(pair):
    own_rows = np.arange(half, len(chosen), 2)
    for rows in np.array_split(own_rows, images.nbytes // _BLOCK_BYTES + 1):
      inputs = (vulnerable, train.take(chosen[rows]), labels[rows], budget)
      result = attacks.run(
        attack, *inputs, seed=seed, ids=rows // 2, chunk_size=chunk_size
      )
      images[rows] = result.images
  return data.from_arrays(images, labels)
