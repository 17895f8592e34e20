"""How hardening trains unless it is told: its length, ramp and rate."""

import dataclasses
import math

import numpy as np

from twinfuzz_jax import models, threats, training
from twinfuzz_jax.repair import _hardeners

EPOCHS, BATCH_SIZE = 35, 128
_CATALOGUE_WORK = 5e12  # The multiply-adds of one pass over every epoch's images.
_CATALOGUE_RATE = 1.5e-3
_RAMP_STEPS, _WIDE_RAMP_STEPS = 100, 400
# In fewer, a pretrained model cannot recover from the full rate.
_FULL_RATE_STEPS = 320


def default_epochs(
  threat: threats.Threat, classifier: models.Classifier, images: int
) -> int:
  """35; under built-in threats, fewer where that would take more than some minutes."""
  if not threats.is_built_in(threat):
    return EPOCHS
  affordable = _CATALOGUE_WORK / max(images * classifier.multiply_adds, 1)
  return int(np.clip(round(affordable), 2, EPOCHS))


def default_ramp(steps: float, threat: threats.Threat) -> float:
  """A ball that grows in too few steps leaves the model guessing."""
  needed = _WIDE_RAMP_STEPS if _hardeners.is_wide(threat) else _RAMP_STEPS
  share = needed / max(steps, 1) if threats.is_ball(threat) else 0
  return float(np.clip(share, 0.1, 0.5))


def _default_rate(
  recipe: training.Recipe,
  hardener: _hardeners.Hardener,
  classifier: models.Classifier,
  steps: float,
  threat: threats.Threat,
) -> float:
  is_pretrained = classifier.source_format != "builtin"
  short = min(steps / _FULL_RATE_STEPS, 1) if is_pretrained else 1
  if training.is_sgd(recipe.optimizer):  # The hardeners' own rates are Adam's.
    return training.rate_of(recipe, classifier) * short
  rate = hardener.learning_rate / math.sqrt(max(steps / 1000, 1))
  if not is_pretrained:
    return rate
  # Adam moves every weight by about the rate, so a large model needs a lower one.
  weights = sum(np.size(each) for each in classifier.params.values())
  by_size = min(math.sqrt(1e5 / max(weights, 1)), 1)
  if threats.is_built_in(threat):
    return _CATALOGUE_RATE * by_size * min(steps / 1000, 1) ** 0.5
  return rate / 4 * by_size * short  # Pretrained weights are easy to damage.


def with_defaults(
  recipe: training.Recipe,
  hardener: _hardeners.Hardener,
  classifier: models.Classifier,
  images: int,
  threat: threats.Threat,
) -> training.Recipe:
  """Fills in the batch size and the rate."""
  size, rate = recipe.batch_size or BATCH_SIZE, recipe.learning_rate
  if rate is None and training.has_peak_rate(recipe):
    steps = recipe.epochs * images / size
    rate = float(f"{_default_rate(recipe, hardener, classifier, steps, threat):.2g}")
  return dataclasses.replace(recipe, learning_rate=rate, batch_size=size)
