"""Several threats as one, of which each change takes one."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors
from twinfuzz_jax._runtime import _devices
from twinfuzz_jax.threats import _threat
from twinfuzz_jax.threats._threat import Parameters, Threat

KIND = "kind"
Choice = dict[str, Parameters]  # KIND, an index; and each threat's parameters by name.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AnyOf:
  members: tuple[Threat, ...]
  names: tuple[str, ...] = dataclasses.field(metadata={"static": True})

  @property
  def name(self) -> str:
    return ",".join(self.names)

  @property
  def differentiable(self) -> bool:
    return any(map(_threat.is_differentiable, self.members))

  @property
  def draws(self) -> int:
    return max(len(self.members), 16)

  def _each(self) -> zip:
    return zip(self.names, self.members, strict=True)

  def _of_chosen(
    self, choice: Choice, function: Callable[[Threat, Parameters], jax.Array]
  ) -> jax.Array:
    def branch(name: str, member: Threat) -> jax.Array:
      parameters = choice[name]
      if not _threat.is_differentiable(member):
        parameters = jax.lax.stop_gradient(parameters)
      return jnp.asarray(function(member, parameters), jnp.float32)

    branches = [functools.partial(branch, *pair) for pair in self._each()]
    return jax.lax.switch(choice[KIND], branches)

  def sample(self, key: jax.Array, origin: jax.Array) -> Choice:
    kind = jax.random.randint(jax.random.fold_in(key, 1), (), 0, len(self.members))
    return {KIND: kind} | {name: one.sample(key, origin) for name, one in self._each()}

  def apply(self, origin: jax.Array, choice: Choice) -> jax.Array:
    return _apply(*jax.tree.map(jnp.asarray, (self, origin, choice)))

  def project(self, origin: jax.Array, choice: Choice) -> Choice:
    kind = jnp.clip(choice[KIND], 0, len(self.members) - 1)
    return {KIND: kind} | {n: one.project(origin, choice[n]) for n, one in self._each()}

  def severity(self, origin: jax.Array, choice: Choice) -> jax.Array:
    return self._of_chosen(choice, lambda one, p: one.severity(origin, p))

  def level(self, origin: jax.Array, choice: Choice) -> jax.Array:
    return self._of_chosen(choice, lambda one, p: strength(one, origin, p))

  def scaled(self, share: float | jax.Array) -> "AnyOf":
    return AnyOf(tuple(member.scaled(share) for member in self.members), self.names)


def _switch(threat: AnyOf, origin: jax.Array, choice: Choice) -> jax.Array:
  return threat._of_chosen(choice, lambda one, p: one.apply(origin, p))


@jax.custom_jvp
def _apply(threat: AnyOf, origin: jax.Array, choice: Choice) -> jax.Array:
  # Under `vmap`, a switch computes every threat for every image. A CPU is faster if it
  # takes one image at a time. That form has no derivative, so the switch gives it.
  if _devices.policy().kind != "cpu":
    return _switch(threat, origin, choice)
  return jax.custom_batching.sequential_vmap(_switch)(threat, origin, choice)


_apply.defjvp(functools.partial(jax.jvp, _switch))


def strength(threat: Threat, origin: jax.Array, parameters: Parameters) -> jax.Array:
  """A number that is 0 for no change and rises with harm, as a severity need not."""
  if isinstance(threat, _threat.BuiltIn | AnyOf):
    return threat.level(origin, parameters)
  return threat.severity(origin, parameters)


def any_of(threats: Mapping[str, Threat]) -> Threat:
  """One threat, each of whose changes is that of one of these.

  Its parameters hold each threat's under its name, and under "kind" the index of the
  one that applies.

  Example:
    >>> threats.any_of(threats.camera((28, 28, 1))).names[:2]
    ('noise', 'shot_noise')
  """
  if not threats or KIND in threats:
    raise _errors.InputError(f"any_of needs one threat or more, none named {KIND!r}.")
  first, *others = threats.values()
  return AnyOf((first, *others), tuple(threats)) if others else first


def with_balls_apart(threat: Threat) -> list[Threat]:
  """The threats that are no balls, as one; and then each ball."""
  if not isinstance(threat, AnyOf):
    return [threat]
  others = {name: one for name, one in threat._each() if not _threat.is_ball(one)}
  return [
    *([any_of(others)] if others else []),
    *filter(_threat.is_ball, threat.members),
  ]


def is_built_in(threat: Threat) -> bool:
  """Whether it is of the catalogue, or is several that are."""
  members = threat.members if isinstance(threat, AnyOf) else [threat]
  return all(isinstance(member, _threat.BuiltIn) for member in members)
