"""Feedback that queues the best of each lineage."""

from typing import Any

import jax
import jax.numpy as jnp

from twinfuzz_jax.fuzzing import _parts


def _running_max(left: Any, right: Any) -> Any:
  """Combines (seed, maximum) pairs; the maximum restarts with each seed."""
  same = left[0] == right[0]
  return right[0], jnp.where(same, jnp.maximum(left[1], right[1]), right[1])


def _merge(children: _parts.Children) -> _parts.Merged:
  usable = children.eligible & ~jnp.isnan(children.measures)
  scores = jnp.where(usable, children.measures, -jnp.inf)  # [B, C]
  record = jnp.fmax(children.seed_state, -jnp.inf)  # [B]

  # Sorted by seed, the earlier rows of a lineage lie just before each row.
  order = jnp.argsort(children.seeds, stable=True)
  seeds, row_best = children.seeds[order], scores.max(1)[order]
  _, so_far = jax.lax.associative_scan(_running_max, (seeds, row_best))
  follows = (seeds == jnp.roll(seeds, 1)).at[0].set(False)
  earlier = jnp.where(follows, jnp.roll(so_far, 1), -jnp.inf)
  record = jnp.maximum(record, jnp.zeros_like(earlier).at[order].set(earlier))

  bars = jax.lax.cummax(jnp.concatenate([record[:, None], scores], 1), axis=1)
  return _parts.Merged(scores > bars[:, :-1], bars[:, -1], children.run_state)


def best_of_lineage(score: _parts.Objective) -> _parts.Feedback:
  """Queues a child whose score beats its root seed's and every earlier descendant's."""
  return _parts.Feedback(score, _merge, init_seed=score)
