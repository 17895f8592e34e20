"""Tries a user's threat on one image, so that its mistakes show before any work."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors
from twinfuzz_jax.threats import _any_of, _moves
from twinfuzz_jax.threats._threat import BuiltIn, Threat, is_ball, name_of

_METHODS = ("sample", "apply", "project", "severity", "scaled")
_NUMBERS = (int, float, np.number, np.ndarray, jax.Array)


def _refusal(threat: Threat, reason: str) -> _errors.InputError:
  return _errors.InputError(f"The threat {name_of(threat)} {reason}")


@functools.partial(jax.jit, static_argnums=1)
def _try_out(threat: Threat, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
  """Whether a limit of 0 changes nothing, and whether every float has a bound."""
  image_key, key = jax.random.split(jax.random.key(0))
  origin = jax.random.uniform(image_key, shape)
  drawn = jax.tree.map(jnp.asarray, threat.sample(key, origin))
  leaves = jax.tree.leaves(drawn)
  if any(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in leaves):
    raise _refusal(
      threat,
      "has a random key among its parameters, which cannot be stored. Draw an integer "
      "with jax.random.bits, and make the key from it in apply.",
    )
  projected = threat.project(origin, drawn)
  if _moves.shapes_of(projected) != _moves.shapes_of(drawn):
    raise _refusal(
      threat,
      f"samples parameters of shape {_moves.shapes_of(drawn)}, but projects them to "
      f"{_moves.shapes_of(projected)}. The two must agree.",
    )
  if (found := jnp.shape(threat.apply(origin, projected))) != shape:
    raise _refusal(
      threat, f"makes an image of shape {found}; it must keep the shape {shape}."
    )
  if jnp.shape(threat.severity(origin, projected)):
    raise _refusal(threat, "must give one number as a change's severity.")
  unchanged = threat.apply(origin, _moves.identity(threat, key, origin))
  return jnp.allclose(unchanged, origin, atol=1e-4), _moves.is_bounded(
    threat, origin, drawn
  )


def check(threat: Threat, image_shape: Sequence[int]) -> None:
  """Raises `InputError` for a threat that breaks the protocol on such images."""
  if isinstance(threat, _any_of.AnyOf):
    for member in threat.members:
      check(member, image_shape)
  if is_ball(threat) or isinstance(threat, BuiltIn | _any_of.AnyOf):
    return
  if missing := [name for name in _METHODS if not hasattr(threat, name)]:
    raise _refusal(
      threat, f"lacks {', '.join(missing)}. A threat has: {', '.join(_METHODS)}."
    )
  if not all(isinstance(leaf, _NUMBERS) for leaf in jax.tree.leaves(threat)):
    raise _refusal(
      threat,
      "must be a pytree of numbers. Make its class a typing.NamedTuple, or a frozen "
      "dataclass under jax.tree_util.register_dataclass.",
    )
  try:
    unchanged, bounded = _try_out(threat, tuple(image_shape))
  except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
    raise _refusal(
      threat,
      "cannot be compiled. Write its methods with jax.numpy, and let no Python `if` or "
      f"shape depend on its fields or parameters. {str(error).splitlines()[0]}",
    ) from error
  if not unchanged:
    raise _refusal(threat, "must leave an image as it is when scaled by 0.")
  if not bounded:
    raise _refusal(
      threat,
      "must bound every float among its parameters in project, from both sides, since "
      "searches move them all. Keep a noise pattern as an integer seed.",
    )
