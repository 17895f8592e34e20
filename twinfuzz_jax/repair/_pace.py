"""Times a few steps of hardening, to fit its epochs into some minutes."""

import dataclasses
import itertools
import time
from collections.abc import Callable

from twinfuzz_jax import data, evaluation, models, threats, training
from twinfuzz_jax.repair import _checks, _harden, _hardeners

_SECONDS = 2.0  # Of timing, after compilation.
_MOST_IMAGES = 8192
_LEARNING = 1.5  # A mutant's pass in training, as a multiple of one in an attack.
_CHECK_SHARE = 0.3  # An attack counts two passes a gradient, and may stop early.


def passes_a_visit(hardener: _hardeners.Hardener, threat: threats.Threat) -> float:
  """About how many gradients of the model it costs to train on one image."""
  parts = _hardeners.parts(hardener, threat)
  return sum(part.hardener.mutator.children + _LEARNING for part in parts)


def passes_of_checks(threat: threats.Threat, epochs: int, check_size: int) -> float:
  """The same for all the checks, with the start's, and the full score at the end."""

  def passes(suite_for: Callable[[threats.Threat], evaluation.Suite]) -> int:
    suites = map(suite_for, threats.with_balls_apart(threat))
    return sum(attack.passes for suite in suites for attack in suite.white_box)

  checks = (min(epochs, _checks.MOST) + 1) * passes(_checks.quick_suite)
  return (checks + 2 * passes(evaluation.default_suite)) * check_size * _CHECK_SHARE


def _seconds_a_visit(
  classifier: models.Classifier,
  train: data.Split,
  threat: threats.Threat,
  hardener: _hardeners.Hardener,
  recipe: training.Recipe,
) -> float:
  """The steps have the shapes of the real ones, which therefore compile no more."""
  size = training.Schedule(classifier, len(train), recipe).batch_size
  train = train.first(max(_MOST_IMAGES, size))
  trial = dataclasses.replace(recipe, epochs=10_000, learning_rate=0.0, schedule=None)
  first = _harden.initial_progress(classifier, train, threat, hardener, trial.optimizer)
  states = _harden.states(first, train, train[:0], threat, hardener, trial)
  done, began = next(states).training.done, time.perf_counter()
  *_, last = itertools.chain(
    itertools.takewhile(lambda _: time.perf_counter() - began < _SECONDS, states),
    itertools.islice(states, 1),
  )
  return (time.perf_counter() - began) / ((last.training.done - done) * size)


def epochs_within(
  seconds: float,
  classifier: models.Classifier,
  train: data.Split,
  threat: threats.Threat,
  hardener: _hardeners.Hardener,
  recipe: training.Recipe,
  check_size: int,
) -> int:
  """The most epochs that fit with their checks, on this machine. It may be none."""
  visit = _seconds_a_visit(classifier, train, threat, hardener, recipe)
  one_pass = visit / passes_a_visit(hardener, threat)
  epochs = int(seconds / (visit * len(train)))
  while epochs and (
    epochs * visit * len(train)
    + one_pass * passes_of_checks(threat, epochs, check_size)
    > seconds
  ):
    epochs -= 1
  return epochs
