"""Hardening's mutators for threats with few parameters, where sampling beats ascent.

Among a few parameters, gradients alone stop at a local maximum: Engstrom et al.,
"Exploring the Landscape of Spatial Robustness", 2019.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors, fuzzing, threats
from twinfuzz_jax.fuzzing import Observation


def _highest(
  objective: fuzzing.Objective,
  parent: Observation,
  options: Sequence[threats.Parameters],
) -> Observation:
  stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *options)
  heights = jax.lax.map(lambda p: objective(parent.replace(parameters=p)), stacked)
  best = jnp.where(jnp.isnan(heights), -jnp.inf, heights).argmax()
  return parent.replace(parameters=jax.tree.map(lambda a: a[best], stacked))


def _draw(parent: Observation, key: jax.Array, at_limit: float) -> threats.Parameters:
  threat, origin, (choice_key, key) = (
    parent.budget,
    parent.origin,
    jax.random.split(key),
  )
  is_at_limit = jax.random.uniform(choice_key) < at_limit
  return jax.tree.map(
    lambda edge, inside: jnp.where(is_at_limit, edge, inside),
    threats.at_edge(threat, key, origin),
    threat.sample(key, origin),
  )


def at_random(at_limit: float) -> fuzzing.Mutator:
  """A fresh change, whatever the model makes of it."""
  _errors.check_number("at_limit", at_limit, 0, 1)
  return fuzzing.Mutator(
    lambda parent, key: parent.replace(parameters=_draw(parent, key, at_limit))
  )


def hardest_draw(
  objective: fuzzing.Objective, draws: int, at_limit: float, names: Sequence[str] = ()
) -> fuzzing.Mutator:
  """Keeps the highest of the parent and some fresh changes.

  With the `names` of several threats, each visit takes one of them at random, and the
  others keep their parameters. Otherwise the hardest threat would crowd out the rest.
  """
  _errors.check_number("steps of corpus", draws, 1, 1000, whole=True)

  def step(parent: Observation, key: jax.Array) -> Observation:
    kept, keys = parent.parameters, jax.random.split(key, draws)
    fresh = [_draw(parent, each, at_limit) for each in keys]
    if names:
      kind = fresh[0][threats.KIND]

      def of_that_kind(new: threats.Parameters) -> threats.Parameters:
        return {threats.KIND: kind} | {
          name: jax.tree.map(
            lambda a, b, i=i: jnp.where(kind == i, a, b), new[name], kept[name]
          )
          for i, name in enumerate(names)
        }

      return _highest(objective, parent, [*map(of_that_kind, [kept, *fresh])])
    return _highest(objective, parent, [kept, *fresh])

  return fuzzing.Mutator(step)


def hardest_step(
  objective: fuzzing.Objective, steps: int, step_size: float
) -> fuzzing.Mutator:
  """Each step keeps the highest of the parent, a fresh change and a gradient step."""
  _errors.check_number("step_size", step_size, 0)

  def step(parent: Observation, key: jax.Array) -> Observation:
    threat, origin, kept = parent.budget, parent.origin, parent.parameters
    options = [kept, threat.sample(key, origin)]
    if threats.is_differentiable(threat):
      move = fuzzing.direction(objective, parent, "steepest")
      options.append(threat.project(origin, threats.moved(kept, move, step_size)))
    return _highest(objective, parent, options)

  return fuzzing.Mutator(step, children=steps)
