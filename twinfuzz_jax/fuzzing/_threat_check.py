"""Refuses a method that cannot work under a threat, before it does any work."""

import jax
import jax.numpy as jnp

from twinfuzz_jax import models, threats
from twinfuzz_jax.fuzzing import _ascent, _mutation, _observation, _parts


def _trace(
  mutator: _parts.Mutator, threat: threats.Threat, model: models.Classifier | None
) -> None:
  """Traces one visit. With no model, ten of an image's values stand in for logits."""
  model = model or models.wrap(lambda x: x.reshape(len(x), -1)[:, :10], (32, 32, 3))

  def visit() -> object:
    key, origin = jax.random.key(0), jnp.zeros(model.input_shape)
    start, label = threats.identity(threat, key, origin), jnp.int32(0)
    return _mutation.mutate_once(mutator, model, threat, origin, label, start, key)

  jax.eval_shape(visit)


def check_threat(
  method: _parts.Fuzzer | _parts.Mutator,
  threat: threats.Threat,
  model: models.Classifier | None = None,
) -> None:
  """Raises `InputError` if a fuzzer or a mutator cannot work under the threat."""
  if threats.is_ball(threat):
    return
  mutator: _parts.Mutator | None
  if isinstance(method, _parts.Mutator):
    mutator, name = method, "This method"
  else:
    mutator = method.mutator
    name = f"The fuzzer {method.name}" if method.name else "This fuzzer"
    if method.needs_ball:
      threats.require_ball(threat, name)
    if not method.bounded:
      threats.require_ball(threat, f"{name}, which is not `bounded`,")
  if mutator is None:
    return
  if hasattr(mutator.step, _ascent.FOLLOWS_GRADIENTS):
    threats.require_gradients(threat, name)
  try:
    _trace(mutator, threat, model)
  except _observation.NoParameters:
    threats.require_ball(threat, f"{name}, whose mutator returns only an image,")
  except _observation.NoGradients:
    threats.require_gradients(threat, name)
  except AttributeError as error:
    if error.name in ("eps", "norm"):
      threats.require_ball(threat, f"{name}, whose mutator reads budget.{error.name},")
  except Exception:
    # It may need what only a run has, such as `prepared`. The run's own trace reports
    # any real mistake.
    return
