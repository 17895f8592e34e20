"""What an attack is, and the pieces that the built-in ones share."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from twinfuzz_jax import kernels, models, threats
from twinfuzz_jax._runtime import _chunks

T = TypeVar("T")
# The fourth argument is a `Budget`, or with `any_threat` any `Threat`.
Perturb = Callable[
  [models.Classifier, jax.Array, jax.Array, Any, jax.Array], threats.Parameters
]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Attack:
  """A way to perturb one image. The driver adds batching and compilation.

  Attributes:
    perturb: (classifier, image [H, W, C], label [], budget, key) -> image. Pure.
    minimal: It seeks the nearest error and knows no budget.
    passes: Roughly its passes through the model, for time estimates.
    settings: Its keywords, for the record.
    any_threat: `perturb` takes any `Threat` as its budget, and returns that threat's
      parameters. Otherwise every threat but a norm's ball is refused.
    needs_gradients: With `any_threat`, threats that are not differentiable are refused.

  Example:
    >>> def guess(classifier, image, label, threat, key):
    ...   return threat.sample(key, image)
    >>> attack = attacks.Attack("guess", guess, passes=1, any_threat=True)
  """

  name: str
  perturb: Perturb
  _: dataclasses.KW_ONLY
  minimal: bool = False
  passes: int = 40
  settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
  any_threat: bool = False
  needs_gradients: bool = False


def check_threat(attack: Attack, threat: threats.Threat) -> None:
  """Raises `InputError` if the attack cannot work under the threat."""
  if not attack.any_threat:
    threats.require_ball(threat, f"The attack {attack.name}")
  if attack.needs_gradients:
    threats.require_gradients(threat, f"The attack {attack.name}")


def is_error(logits: jax.Array, label: jax.Array) -> jax.Array:
  """Misclassified, by so much that the driver's own pass will agree."""
  return kernels.margin(logits, label) > kernels.slack(logits)


def where(condition: jax.Array, chosen: T, otherwise: T) -> T:
  """`jnp.where` over two pytrees."""
  return jax.tree.map(functools.partial(jnp.where, condition), chosen, otherwise)


def repeat(
  step: Callable[[T], T],
  start: T,
  more: Callable[[T], jax.Array],
  done: Callable[[T], jax.Array],
) -> T:
  """Steps while `more`, which is alike for all images, until a whole chunk is `done`.

  An image that is done is stepped on with the rest, so `step` must keep its result.
  The shared counter spares `vmap` from masking the whole state at every step.
  """
  return jax.lax.while_loop(lambda c: more(c) & ~_chunks.all_rows(done(c)), step, start)
