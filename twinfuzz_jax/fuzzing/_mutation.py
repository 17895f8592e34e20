"""One visit to a parent: its children, held to the threat whatever the mutator did."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors, kernels, models, threats
from twinfuzz_jax._runtime import _chunks
from twinfuzz_jax.fuzzing import _observation, _parts
from twinfuzz_jax.fuzzing._observation import Context, Observation, PyTree

T = TypeVar("T")

# Unrolled, the passes that judge a child also serve the next mutation.
_MAX_UNROLLED = 5


def _enforced(child: Observation, parent: Observation) -> Observation:
  """The child with its parameters projected, and its image made from them."""
  wanted, found = (threats.shapes_of(x.parameters) for x in (parent, child))
  if found != wanted:
    raise _errors.InputError(
      f"A mutator's step must return parameters of shape {wanted}, not {found}."
    )
  inside, _ = threats.enforce(
    parent.budget, parent.origin, child.parameters, parent.parameters
  )
  return child.replace(parameters=inside)


def _make_child(
  mutator: _parts.Mutator | None, bounded: bool, parent: Observation, key: jax.Array
) -> Observation:
  if mutator is None:
    return parent
  child = mutator.step(parent, key)
  if not isinstance(child, Observation) or child.image.shape != parent.image.shape:
    raise _errors.InputError(
      "A mutator's step must return parent.replace(image=...), with an image of shape "
      f"{parent.image.shape}, or parent.replace(parameters=...)."
    )
  if not threats.is_ball(budget := parent.budget):
    return _enforced(child, parent)
  image = jnp.where(jnp.isfinite(child.image), child.image, parent.image)
  if bounded:
    return child.replace(image=kernels.project(image, parent.origin, budget))
  return child.replace(image=jnp.clip(image, 0, 1))


def visit(
  mutator: _parts.Mutator | None,
  parent: Observation,
  key: jax.Array,
  report: Callable[[Observation, Observation], T],
  *,
  bounded: bool = True,
  energy: jax.Array | None = None,
) -> T:
  """`report(child, its parent)` for each of the visit's children, stacked.

  With `energy`, a child that no row under the same `vmap` has the energy for is not
  computed, and reports zeros.
  """
  begin_key, key = jax.random.split(key)
  if mutator and mutator.begin:
    parent = parent.replace(visit_state=mutator.begin(parent, begin_key))
  keys = jax.random.split(key, mutator.children if mutator else 1)
  chained = mutator is None or mutator.chained

  if chained and len(keys) <= _MAX_UNROLLED and energy is None:
    reports = []
    for child_key in keys:
      child = _make_child(mutator, bounded, parent, child_key)
      reports.append(report(child, parent))
      parent = child
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *reports)

  def inherited(entry: Observation) -> dict[str, PyTree]:
    fields = {"parameters": entry.parameters, "entry_state": entry.entry_state}
    return fields if chained else {}

  def mutate(last: PyTree, key: jax.Array) -> tuple[PyTree, T]:
    # Always a copy, so that what is cached inside the loop stays inside it.
    before = parent.replace(**last)
    child = _make_child(mutator, bounded, before, key)
    return inherited(child), report(child, before)

  if energy is None:
    return jax.lax.scan(mutate, inherited(parent), keys)[1]

  def skip(last: PyTree, key: jax.Array) -> tuple[PyTree, T]:
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(mutate, last, key))

  def mutate_if_paid(last: PyTree, turn: tuple[jax.Array, jax.Array]) -> PyTree:
    number, key = turn
    return jax.lax.cond(_chunks.all_rows(number >= energy), skip, mutate, last, key)

  turns = (jnp.arange(len(keys)), keys)
  return jax.lax.scan(mutate_if_paid, inherited(parent), turns)[1]


def mutate_once(
  mutator: _parts.Mutator,
  model: models.Classifier,
  threat: threats.Threat,
  origin: jax.Array,
  label: jax.Array,
  parameters: threats.Parameters,
  key: jax.Array,
) -> tuple[threats.Parameters, jax.Array]:
  """The parameters and the image that one whole visit to one image ends on.

  The mutator sees `label` as the `target`. Nothing is judged.
  """
  logits = model(origin)  # The compiler drops this pass unless the mutator reads it.
  start = _observation.observe(Context(model, threat), parameters, origin, label, label)
  # Hardeners written before `origin_logits` read them as the `seed_state`.
  start = start.replace(seed_state=logits, _origin_logits=logits)
  start = start.replace(entry_state=mutator.init(start))
  children = visit(mutator, start, key, lambda c, _: (c.parameters, c.image))
  return jax.tree.map(lambda a: a[-1], children)
