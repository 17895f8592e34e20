"""One step of an attempt: up the gradient in a ball, else the best of a few changes."""

import jax
import jax.numpy as jnp

from twinfuzz_jax import fuzzing, kernels, threats
from twinfuzz_jax._runtime import _chunks
from twinfuzz_jax.fuzzers._hunt import _attempts, _patterns
from twinfuzz_jax.fuzzers._hunt._attempts import Attempt
from twinfuzz_jax.fuzzing import Observation

# Each attempt's target, by its rank among the image's rivals; -1 for any open class.
_RANKS = (-1, -1, 1, 0, 2, 3, 4, -1)
_SHARPNESS = 2.0  # Without a target, how much the likelier classes outweigh the others.
_FIRST_STEP = 2.0  # Times eps. Step n is this over n.
_LOCAL_STEP = 0.25  # The same under another threat, as a share of its limit.


def _in_attempt(parent: Observation) -> Observation:
  """The parent, with the attempt that this step begins or continues."""
  record, before, shut = parent.seed_state, parent.entry_state, _attempts.closed(parent)
  rank = jnp.array(_RANKS)[record.attempts % len(_RANKS)]
  place = jnp.maximum(rank, 0) % len(record.rivals)
  rival = record.rivals[place]
  begun = Attempt(
    target=jnp.where((rank < 0) | shut[rival], -1, rival),
    steps=jnp.int32(1),
    least_gap=record.clean_gaps[place],
    pace=jnp.float32(0),
  )
  now = _attempts.gap(parent.subject_logits, shut, before.target)
  continued = Attempt(
    target=before.target,
    steps=before.steps + 1,
    least_gap=jnp.fmin(now, before.least_gap),
    pace=_attempts.pace_after(before, now),
  )
  chosen = jax.tree.map(lambda a, b: jnp.where(parent.is_seed, a, b), begun, continued)
  return parent.replace(entry_state=chosen)


def _height(seen: Observation) -> jax.Array:
  """Minus the gap; without a target, smoothed over the open classes."""
  logits, shut = seen.subject_logits, _attempts.closed(seen)
  sought = _attempts.sought(shut, seen.entry_state.target)
  best = jax.nn.logsumexp(jnp.where(sought, _SHARPNESS * logits, -jnp.inf))
  return best / _SHARPNESS - jnp.where(shut, logits, -jnp.inf).max()


def _in_ball(parent: Observation, ball: kernels.Budget, key: jax.Array) -> Observation:
  """A first attempt starts from the classes' pattern, and later ones at random."""
  record = parent.seed_state
  pattern, is_known = _patterns.change_for(parent, record.rivals[0])
  restarts = parent.is_seed & (record.attempts > 0)
  start = jnp.where(parent.is_seed, parent.image + pattern, parent.image)
  # Random numbers cost about as much as a pass, so only chunks that need them draw.
  start = jax.lax.cond(
    _chunks.all_rows(~restarts),
    lambda: start,
    lambda: jnp.where(restarts, ball.sample(key, parent.origin), start),
  )
  here = _in_attempt(parent.replace(image=kernels.project(start, parent.origin, ball)))

  slope = kernels.finite(fuzzing.direction(_height, here, "raw"))
  move = kernels.steepest(slope, ball.norm)
  if ball.norm == "linf":
    # Once most pixels are at the edge, each moves by the size of its gradient. By its
    # sign alone, those with weak gradients would flip to and fro.
    is_inside = parent.is_seed & (restarts | ~is_known)
    move = jnp.where(is_inside, move, kernels.finite(slope / jnp.abs(slope).mean()))
  size = _FIRST_STEP / here.entry_state.steps
  return here.replace(image=here.image + size * ball.eps * move)


def _among_samples(parent: Observation, key: jax.Array) -> Observation:
  """The best of three random changes and one near the parent.

  Over a threat's few parameters, gradients alone stop at a local maximum.
  """
  threat, origin, here = parent.budget, parent.origin, parent.parameters
  keys, size = jax.random.split(key, 4), _LOCAL_STEP / parent.entry_state.steps
  # The gradient of several threats as one would pass through each of them.
  if threats.is_differentiable(threat) and not isinstance(threat, threats.AnyOf):
    move = fuzzing.direction(_height, parent, "steepest")
  else:
    signs = jax.tree.map(lambda a: jax.random.normal(keys[3], jnp.shape(a)), here)
    move = threats.steepest(threat, origin, here, signs)
  options = [
    threats.at_edge(threat, keys[0], origin),
    threats.at_edge(threat, keys[1], origin),
    threat.project(origin, threat.sample(keys[2], origin)),
    threat.project(origin, threats.moved(here, move, size)),
  ]
  stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *options)
  heights = jax.lax.map(lambda p: _height(parent.replace(parameters=p)), stacked)
  best = jnp.where(jnp.isnan(heights), -jnp.inf, heights).argmax()
  return parent.replace(parameters=jax.tree.map(lambda a: a[best], stacked))


def step(parent: Observation, key: jax.Array) -> Observation:
  if threats.is_ball(ball := parent.budget):
    return _in_ball(parent, ball, key)
  return _among_samples(_in_attempt(parent), key)
