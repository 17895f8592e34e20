"""Moves through any threat's parameters, built from its five methods alone."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from twinfuzz_jax import kernels
from twinfuzz_jax.threats._threat import Parameters, Threat, is_ball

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


def limit_of(threat: Threat, image_shape: Sequence[int]) -> float:
  """The greatest severity that the threat allows."""
  if is_ball(threat):
    return float(threat.eps)
  origin = jnp.full(tuple(image_shape), 0.5)

  def reached(key: jax.Array) -> jax.Array:
    return threat.severity(origin, at_edge(threat, key, origin))

  keys = jax.random.split(jax.random.key(0), 8)
  return float(f"{jax.vmap(reached)(keys).max():.6g}")  # Without float32's last digits.


def gradient(
  function: Callable[[Parameters], jax.Array], parameters: Parameters
) -> Parameters:
  """Of a scalar function, for the floats among the parameters; zero for the rest."""
  found = jax.grad(function, allow_int=True)(parameters)
  return jax.tree.map(
    lambda p, g: g if _is_float(p) else jnp.zeros(jnp.shape(p)), parameters, found
  )


def steepest(
  threat: Threat, origin: jax.Array, parameters: Parameters, slope: Parameters
) -> Parameters:
  """The move up `slope` that is as long as the limit: for the ball, eps in its norm.

  For another threat it is half the way from edge to edge along the slope's signs, so
  parameters in different units each move by the same share of their range.
  """
  if is_ball(threat):
    return threat.eps * kernels.steepest(slope, threat.norm)
  signs = jax.tree.map(lambda g: jnp.sign(kernels.finite(g)), slope)
  up, down = (
    threat.project(origin, moved(parameters, signs, s)) for s in (_FAR, -_FAR)
  )
  return _on_floats(lambda high, low: (high - low) / 2, up, down)


def enforce(
  threat: Threat, origin: jax.Array, parameters: Parameters, before: Parameters
) -> tuple[Parameters, jax.Array]:
  """The parameters held to the limit, and their image, whatever a plug-in proposed.

  Values that are not finite go back to those of `before`.
  """
  usable = _on_floats(
    lambda p, old: jnp.where(jnp.isfinite(p), p, old), parameters, before
  )
  inside = threat.project(origin, usable)
  if is_ball(threat):
    return inside, inside
  image = threat.apply(origin, inside).astype(origin.dtype)
  return inside, jnp.clip(jnp.where(jnp.isfinite(image), image, origin), 0, 1)
