"""What a threat is, and what may be asked of any threat."""

import dataclasses
from typing import Any, Protocol, TypeGuard, runtime_checkable

import jax

from twinfuzz_jax import _errors, kernels

Parameters = Any  # A pytree of arrays that describes one change to one image.

LEVELS = 5
_DRAWS = 48


@runtime_checkable
class Threat(Protocol):
  """A family of changes that keep an image's label, up to some limit.

  A threat is a frozen pytree, such as a `NamedTuple` of numbers. Its methods are pure,
  and see one `[H, W, C]` image, the origin. Searches move the floats among its
  parameters, so `project` must bound them all. They leave integers, such as a noise
  pattern's seed, as they were drawn.

  It may also have these class attributes: `name`; `unit`, that of its severity;
  `differentiable = False`, if gradients say nothing about its parameters; and `draws`,
  the changes that a search tries, by default 48.

  Example:
    >>> from typing import NamedTuple
    >>> class Darken(NamedTuple):
    ...   limit: float = 0.5
    ...
    ...   def sample(self, key, origin):
    ...     return self.limit * jax.random.uniform(key)
    ...
    ...   def apply(self, origin, share):
    ...     return origin * (1 - share)
    ...
    ...   def project(self, origin, share):
    ...     return jnp.clip(share, 0, self.limit)
    ...
    ...   def severity(self, origin, share):
    ...     return share
    ...
    ...   def scaled(self, share):
    ...     return Darken(self.limit * share)
    >>> isinstance(Darken(), Threat)
    True
  """

  def sample(self, key: jax.Array, origin: jax.Array) -> Parameters:
    """A random change within the limit."""

  def apply(self, origin: jax.Array, parameters: Parameters) -> jax.Array:
    """The changed image, of the origin's shape."""

  def project(self, origin: jax.Array, parameters: Parameters) -> Parameters:
    """The nearest change within the limit."""

  def severity(self, origin: jax.Array, parameters: Parameters) -> jax.Array:
    """How strong the change is: one number, in the threat's unit."""

  def scaled(self, share: float | jax.Array) -> "Threat":
    """The threat with this share of its limit. At 0, no sample changes the image."""


class BuiltIn:
  """A threat of the catalogue. It needs no trial, and can say more about itself."""

  @property
  def has_variants(self) -> bool:
    """Whether there are several changes of one severity."""
    return True

  @property
  def greatest(self) -> float:
    """The severity at its limit."""
    raise NotImplementedError

  def level(self, origin: jax.Array, parameters: Parameters) -> jax.Array:
    """A change's fractional level, which rises with harm even where severity falls."""
    raise NotImplementedError

  def describe(self, severity: float, parameters: Parameters) -> str:
    """A change in words, such as "turned 7 degrees clockwise"."""
    raise NotImplementedError


def is_ball(threat: Threat) -> TypeGuard[kernels.Budget]:
  return isinstance(threat, kernels.Budget)


def name_of(threat: Threat) -> str:
  if is_ball(threat):
    return threat.norm
  return getattr(threat, "name", type(threat).__name__.lower())


def unit_of(threat: Threat) -> str:
  return "eps" if is_ball(threat) else getattr(threat, "unit", "")


def is_differentiable(threat: Threat) -> bool:
  return getattr(threat, "differentiable", True)


def draws_of(threat: Threat) -> int:
  """How many changes a search should try."""
  return getattr(threat, "draws", _DRAWS)


def describe(threat: Threat, severity: float, parameters: Parameters) -> str:
  if isinstance(threat, BuiltIn):
    return threat.describe(severity, parameters)
  if is_ball(threat):
    return f"attacked with an eps of {severity:.2g}"
  return f"{name_of(threat)} of {severity:.3g} {unit_of(threat)}".strip()


def require_ball(threat: Threat, method: str) -> kernels.Budget:
  """The threat, for a method that works on pixels within a norm's ball only."""
  if is_ball(threat):
    return threat
  raise _errors.InputError(
    f"{method} works only within a norm's ball, not under the threat "
    f"{name_of(threat)}. Choose another method, or the threat linf or l2."
  )


def require_gradients(threat: Threat, method: str) -> None:
  if not is_differentiable(threat):
    raise _errors.InputError(
      f"{method} follows gradients, and the threat {name_of(threat)} has none. Choose "
      "a method that samples."
    )


def at_levels(threat: Threat) -> list[Threat]:
  """The threat at levels 0 to 5: fifths of its limit, unless it has its own `levels`.

  Those are six values for its field `limit`.
  """
  levels = getattr(threat, "levels", ())
  if not isinstance(levels, tuple) or not levels:
    return [threat.scaled(level / LEVELS) for level in range(LEVELS + 1)]
  if len(levels) != LEVELS + 1 or not hasattr(threat, "limit"):
    raise _errors.InputError(
      f"The levels of the threat {name_of(threat)} must be six values for its field "
      "`limit`. Without them, levels are fifths of the limit."
    )
  replace = getattr(type(threat), "_replace", dataclasses.replace)
  return [replace(threat, limit=float(limit)) for limit in levels]  # type: ignore[type-var]
