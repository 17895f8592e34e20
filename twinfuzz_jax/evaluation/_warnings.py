"""Warnings that a white-box score may be too high, after AutoAttack's checks."""

import itertools
from collections.abc import Mapping

import jax
import numpy as np

from twinfuzz_jax import attacks, data, models, threats

_MASKED = 0.002  # If Square alone breaks a greater share, gradients are masked.


def _about_outputs(classifier: models.Classifier, images: np.ndarray) -> list[str]:
  first, second = (np.asarray(classifier(images)) for _ in range(2))
  found = []
  if models.are_probabilities(first):
    found.append(
      "Its outputs look like probabilities, which weakens attacks. Make it return "
      "logits."
    )
  program = jax.make_jaxpr(models.Classifier.__call__)(classifier, images)
  if models.draws_numbers(program) or not np.allclose(first, second, 1e-4, 1e-4, True):
    found.append(
      "It is random, and these attacks assume a fixed model, so the score may be too "
      "high. Score it with its randomness off."
    )
  return found


def about_white_box(
  classifier: models.Classifier,
  attacked: data.Split,
  threat: threats.Threat,
  withstood: Mapping[str, np.ndarray],
  bad_gradients: int,
  cascade: bool,
) -> tuple[str, ...]:
  found = _about_outputs(classifier, attacked.take(slice(2)))
  if bad_gradients and threats.is_ball(threat):
    found.append(
      f"For {bad_gradients} attacked images, its gradient is zero or not finite. "
      "Gradient attacks are blind there, so the score may be too high."
    )
  elif bad_gradients:
    found.append(
      f"For {bad_gradients} images that withstood an attack, its gradient by the "
      f"parameters of {threats.name_of(threat)} is zero or not finite. Only sampling "
      "can find errors there, so the score may be too high. Use the attack search, and "
      "raise the attack's `samples=48`."
    )
  # In a cascade, attacks after Square never saw the images that it broke.
  choose = itertools.takewhile if cascade else filter
  others = [withstood[name] for name in choose(lambda n: n != "square", withstood)]
  if others and "square" in withstood:
    missed = np.count_nonzero(np.all(others, 0) & ~withstood["square"])
    if missed > _MASKED * len(attacked):
      found.append(
        f"Square, which reads no gradient, broke {missed} of {len(attacked)} images "
        "that withstood the other attacks. That is a sign of masked gradients: PGD "
        "overstates its robustness, and an attack made for it may lower the score "
        "further."
      )
  if "apgd_t" in withstood and classifier.num_classes < attacks.DLR_CLASSES:
    found.append(
      f"It has {classifier.num_classes} classes, too few for the DLR loss, so targeted "
      "APGD ascended the margin instead."
    )
  return tuple(found)


def about_one_class(labels: np.ndarray, predictions: np.ndarray) -> list[str]:
  if len(labels) < 2 or len(np.union1d(labels, predictions)) > 1:
    return []
  return [
    "It gives every image the same class, and no image is labelled otherwise. A model "
    "that ignores its input would score as well. Add images of other classes."
  ]
