"""Tries an imported model on noise, for faults that would give believable scores."""

import jax
import numpy as np

from twinfuzz_jax import _errors
from twinfuzz_jax._runtime import _jax_internals as internals
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.models import _classifier, _finite
from twinfuzz_jax.models._jaxpr import _rewrite

_RANDOM = {"random_bits", "threefry2x32", "rng_bit_generator", "rng_uniform"}


def are_probabilities(outputs: np.ndarray) -> bool:
  return outputs.min() >= 0 and np.allclose(outputs.sum(-1), 1, atol=1e-3)


def draws_numbers(program: internals.ClosedJaxpr) -> bool:
  return bool(_RANDOM.intersection(_rewrite.primitives(program.jaxpr)))


def checked(classifier: _classifier.Classifier) -> _classifier.Classifier:
  """Refuses a model that gives no logits, and warns of one in training mode."""
  _finite.checked(classifier)
  shape = (3, *classifier.input_shape)
  noise = np.random.default_rng(0).random(shape, np.float32)
  noise[2] /= 4
  traced = jax.jit(lambda c, x: c.apply(x).logits).trace(classifier, noise[:2])
  call = traced.lower().compile()
  first, second = (np.asarray(call(classifier, noise[[0, i]])) for i in (1, 2))
  both = np.concatenate([first, second])
  if not np.isfinite(both).all():
    raise _errors.InputError(
      f"The model's outputs are NaN or infinite{_finite.suspect(traced.jaxpr)}. "
      f"{_finite.REMEDY}"
    )
  if are_probabilities(both):
    raise _errors.InputError(
      "The model returns probabilities, and no single final softmax was found to undo. "
      "Attacks on them would overstate its robustness. Make it return logits (for an "
      "average of softmaxes, the logsumexp of their log_softmax)."
    )
  if draws_numbers(traced.jaxpr):
    _progress.log.warning(
      "The model draws random numbers in inference, so its identical calls disagree; "
      "here one draw is kept. Is Dropout fixed in training mode?"
    )
  elif np.abs(first[0] - second[0]).max() > 1e-4 * np.abs(both).max():
    _progress.log.warning(
      "The model's answers for one image disagree from call to call, or depend on the "
      "rest of the batch. Is BatchNorm or Dropout fixed in training mode?"
    )
  return classifier
