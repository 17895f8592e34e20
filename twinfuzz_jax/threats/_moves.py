"""Moves through any threat's parameters, built from its five methods alone."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from twinfuzz_jax import kernels
from twinfuzz_jax.threats._threat import BuiltIn, Parameters, Threat, is_ball

T = TypeVar("T")

_FAR = 1e6  # Past any limit, so that projection lands on the edge.


def _is_float(leaf: jax.Array) -> bool:
  return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


def _on_floats(
  function: Callable[..., jax.Array], parameters: Parameters, *others: Parameters
) -> Parameters:
  """Maps `function` over the floats, and keeps the other leaves of `parameters`."""
  return jax.tree.map(
    lambda leaf, *rest: function(leaf, *rest) if _is_float(leaf) else leaf,
    parameters,
    *others,
  )


def shapes_of(parameters: Parameters) -> object:
  """The parameters' structure, with each array's shape in its place."""
  return jax.tree.map(jnp.shape, parameters)


def image_of(threat: Threat, origin: jax.Array, parameters: Parameters) -> jax.Array:
  """The changed image, finite and in [0, 1], for parameters within the limit."""
  if is_ball(threat):
    return parameters
  image = threat.apply(origin, parameters).astype(origin.dtype)
  return jnp.clip(jnp.where(jnp.isfinite(image), image, origin), 0, 1)


def identity(threat: Threat, key: jax.Array, origin: jax.Array) -> Parameters:
  """Parameters that leave the origin as it is. The key draws any noise pattern."""
  return origin if is_ball(threat) else threat.scaled(0.0).sample(key, origin)


def moved(
  parameters: Parameters, move: Parameters, size: float | jax.Array
) -> Parameters:
  """`parameters + size * move`, unprojected. A move that is not finite is none."""
  return _on_floats(lambda p, m: p + size * kernels.finite(m), parameters, move)


def at_edge(threat: Threat, key: jax.Array, origin: jax.Array) -> Parameters:
  """A change in a random direction that is as strong as the limit allows."""
  drawn, start = threat.sample(key, origin), identity(threat, key, origin)
  far = _on_floats(lambda p, zero: zero + _FAR * (p - zero), drawn, start)
  return threat.project(origin, far)


def is_bounded(threat: Threat, origin: jax.Array, parameters: Parameters) -> jax.Array:
  """Whether projection brings every float back from far above and far below."""
  ones = jax.tree.map(jnp.ones_like, parameters)
  ends = [threat.project(origin, moved(parameters, ones, s)) for s in (_FAR, -_FAR)]
  floats = filter(_is_float, jax.tree.leaves(ends))
  return jnp.array([(abs(leaf) < _FAR / 2).all() for leaf in floats], bool).all()


@jax.jit
def _greatest_severity(threat: Threat, origin: jax.Array) -> jax.Array:
  def reached(key: jax.Array) -> jax.Array:
    return threat.severity(origin, at_edge(threat, key, origin))

  # Integers stay as they were drawn, so their limit takes many draws to reach.
  return jax.lax.map(reached, jax.random.split(jax.random.key(0), 256)).max()


def limit_of(threat: Threat, image_shape: Sequence[int]) -> float:
  """The severity at the threat's limit."""
  if is_ball(threat):
    return float(threat.eps)
  if isinstance(threat, BuiltIn):
    return float(f"{threat.greatest:.6g}")
  # Noise, since a blur or a loss of contrast would leave a flat image as it is.
  origin = jax.random.uniform(jax.random.key(0), tuple(image_shape))
  limit = float(_greatest_severity(threat, origin))
  return float(f"{limit:.6g}")  # Without float32's last digits.


def gradient_and_aux(
  function: Callable[[Parameters], tuple[jax.Array, T]], parameters: Parameters
) -> tuple[Parameters, T]:
  """As `gradient`, of the function's first result; and its second result."""
  found, aux = jax.grad(function, has_aux=True, allow_int=True)(parameters)
  slope = jax.tree.map(
    lambda p, g: g if _is_float(p) else jnp.zeros(jnp.shape(p)), parameters, found
  )
  return slope, aux


def gradient(
  function: Callable[[Parameters], jax.Array], parameters: Parameters
) -> Parameters:
  """Of a scalar function, for the floats among the parameters; zero for the rest."""
  return gradient_and_aux(lambda p: (function(p), None), parameters)[0]


def steepest(
  threat: Threat, origin: jax.Array, parameters: Parameters, slope: Parameters
) -> Parameters:
  """The move up `slope` that is as long as the limit: for the ball, eps in its norm.

  For another threat, each parameter follows its slope's sign for the distance from no
  change to its farther edge. Parameters in different units thus move by equal shares.
  """
  if is_ball(threat):
    return threat.eps * kernels.steepest(slope, threat.norm)

  def move(high: jax.Array, low: jax.Array, zero: jax.Array) -> jax.Array:
    return jnp.sign(high - low) * jnp.maximum(abs(high - zero), abs(low - zero))

  signs = jax.tree.map(lambda g: jnp.sign(kernels.finite(g)), slope)
  ends = (threat.project(origin, moved(parameters, signs, s)) for s in (_FAR, -_FAR))
  return _on_floats(move, *ends, threat.scaled(0.0).project(origin, parameters))


def step_up(
  threat: Threat,
  origin: jax.Array,
  parameters: Parameters,
  slope: Parameters,
  share: float | jax.Array,
) -> Parameters:
  """The parameters after a projected step up `slope`, of this share of the limit."""
  if is_ball(threat):
    direction = kernels.steepest(slope, threat.norm)
    return kernels.mutate(parameters, direction, share * threat.eps, origin, threat)
  move = steepest(threat, origin, parameters, slope)
  return threat.project(origin, moved(parameters, move, share))


def enforce(
  threat: Threat, origin: jax.Array, parameters: Parameters, before: Parameters
) -> tuple[Parameters, jax.Array]:
  """The parameters held to the limit, and their image, whatever a plug-in proposed.

  They take the types of `before`, and its values where theirs are not finite.
  """

  def like_before(new: jax.Array, old: jax.Array) -> jax.Array:
    if _is_float(new):
      new = jnp.where(jnp.isfinite(new), new, old)
    return jnp.asarray(new, jnp.result_type(old))

  inside = threat.project(origin, jax.tree.map(like_before, parameters, before))
  return inside, image_of(threat, origin, inside)
