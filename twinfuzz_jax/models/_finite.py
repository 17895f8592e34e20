"""Refuses a model with a NaN or infinite weight, which would score like a bad model."""

import re

import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors
from twinfuzz_jax._runtime import _jax_internals as internals
from twinfuzz_jax.models import _formats
from twinfuzz_jax.models._classifier import Classifier
from twinfuzz_jax.models._jaxpr import _rewrite

REMEDY = "Its training may have diverged; use an earlier checkpoint."
_OF_A_LAYER = r"(.*[/.])?(kernel|weight|bias|gamma|beta|scale|\w*(mean|var|variance))"


def _may_be_a_mask(name: str, array: np.ndarray, is_trained: bool) -> bool:
  """Attention hides some places by adding -inf to their scores."""
  if np.isnan(array).any():
    return False
  if "mask" in name.lower():
    return True
  only_hides = array.ndim > 1 and not array[np.isfinite(array)].any()
  return not is_trained and (only_hides or not re.fullmatch(_OF_A_LAYER, name))


def _refusal(classifier: Classifier, name: str) -> _errors.InputError:
  array = np.asarray((classifier.params | classifier.state)[name])
  layers = [layer.name for layer in classifier.layers if name in layer.weights]
  numbered = _formats.named(classifier.source_format).numbers_weights
  where = f" of the layer {layers[0]}" if numbered and layers else ""
  return _errors.InputError(
    f"The model's weight {name}{where} is NaN or infinite in "
    f"{np.count_nonzero(~np.isfinite(array))} of its {array.size} values. {REMEDY}"
  )


def checked(classifier: Classifier) -> Classifier:
  """Raises `InputError`, naming the first weight that is not finite and is no mask."""
  masks = []
  for name, weight in (classifier.params | classifier.state).items():
    if not jnp.issubdtype(jnp.result_type(weight), jnp.floating):
      continue
    array = np.asarray(weight)
    if not np.isfinite(array).all():
      if not _may_be_a_mask(name, array, name in classifier.params):
        raise _refusal(classifier, name)
      masks.append(name)
  if masks:  # A true mask leaves the logits finite.
    noise = np.random.default_rng(0).random(classifier.input_shape, np.float32)
    if not np.isfinite(classifier(noise)).all():
      raise _refusal(classifier, masks[0])
  return classifier


def suspect(program: internals.ClosedJaxpr) -> str:
  """A clause that points to a plain function's bad weight, which has no name."""
  for constant in _rewrite.constants(program):
    floats = jnp.size(constant) > 1 and jnp.issubdtype(constant.dtype, jnp.floating)
    if floats and not np.isfinite(constant).all():
      return f", as is part of an array of shape {constant.shape} that it uses"
  return ""
