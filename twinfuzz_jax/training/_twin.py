"""Adversarial pre-training, which derives the resistant twin."""

import numpy as np

from twinfuzz_jax import _errors, attacks, data, kernels, models
from twinfuzz_jax.training import _loop


def resistant_twin(
  vulnerable: models.Classifier,
  train: data.Split,
  budget: kernels.Budget,
  recipe: _loop.Recipe | None = None,
  *,
  adversarial_fraction: float = 0.2,
) -> models.Classifier:
  """Trains a model further on its data plus examples crafted on it.

  Args:
    vulnerable: The trained model to attack and to start from.
    train: Its labelled training data.
    budget: The attacks' ball.
    recipe: How to train.
    adversarial_fraction: How many examples, as a share of `train`. Half come
      from FGSM and half from PGD.
  """
  _errors.check_number("adversarial_fraction", adversarial_fraction, 0, 1)
  _loop.check_trainable(vulnerable)
  recipe = recipe or _loop.Recipe()
  order = np.random.default_rng(recipe.seed).permutation(len(train))
  chosen = order[: round(adversarial_fraction * len(train))]
  splits = [train]
  for attack, rows in ((attacks.fgsm(), chosen[::2]), (attacks.pgd(), chosen[1::2])):
    inputs = (vulnerable, train.take(rows), train.require_labels()[rows], budget)
    result = attacks.run(
      attack, *inputs, seed=recipe.seed, ids=rows, chunk_size=recipe.chunk_size
    )
    splits.append(data.from_arrays(result.images, inputs[2]))
  return _loop.train(vulnerable, splits, recipe)
