"""DeepHunter (Xie et al., 2019): metamorphic mutation, guided by coverage."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import data, evaluation, fuzzing, models
from twinfuzz_jax.fuzzers import _shared, _transformations
from twinfuzz_jax.fuzzing import Observation

_NAMES = (*_transformations.AFFINE, "contrast", "brightness", "blur", "noise")
_ODDS = np.array([4.0, 1, 1, 1, 1])  # Of any affine one, and of each of the others.
_ACCEPTANCE = np.array([0.8, 0.6, 0.4, 0.2])  # By how often an entry was chosen.


class Lineage(NamedTuple):
  reference: jax.Array  # The origin, moved by the lineage's one affine step.
  affine_steps: jax.Array
  changed: jax.Array  # The L0 distance from before that step,
  largest: jax.Array  # and the Linf distance.


class Visit(NamedTuple):
  blurs: jax.Array  # Of the parent. They are costly, so all its children share them.
  made_by: jax.Array  # A child's last transformation, as an index into `_NAMES`.


def _distances(image: jax.Array, reference: jax.Array) -> tuple[jax.Array, jax.Array]:
  difference = abs(image - reference)
  return (difference > 0.5 / 255).sum((-3, -2, -1)), difference.max((-3, -2, -1))


def deephunter(
  *,
  criterion: str = "kmnc",
  parameter: float | None = None,
  children: int = 20,
  alpha: float = 0.02,
  beta: float = 0.2,
) -> fuzzing.Fuzzer:
  """Reports misclassified mutants, and queues the others if they add coverage.

  It ignores eps. A lineage gets one affine step; any other mutant must differ from
  its reference in few pixels, or only a little in each.

  Xie et al., "DeepHunter: A Coverage-Guided Fuzz Testing Framework for Deep Neural
  Networks", 2019.

  Args:
    criterion: "kmnc", "nc", "nbc", "snac" or "tknc".
    parameter: The criterion's; by default 1000 sections, threshold 0.75 or top 10.
    children: Of each visit.
    alpha: "Few pixels" is under this share of them.
    beta: "A little" is under this much.

  Example:
    >>> fuzzers.deephunter(criterion="nc").bounded
    False
  """
  default = {"nc": 0.75, "tknc": 10}.get(criterion)
  measure = evaluation.Criterion(criterion, default if parameter is None else parameter)

  def prepare(
    subject: models.Classifier, split: data.Split, _: int
  ) -> dict[str, object]:
    return {"ranges": evaluation.neuron_ranges(subject, split)}

  def step(parent: Observation, key: jax.Array) -> Observation:
    image, past, keys = parent.image, parent.entry_state, jax.random.split(key, 6)
    both, which = _transformations.affine(
      keys[0], jnp.concatenate([image, past.reference], -1)
    )
    moved, reference = jnp.split(both, 2, -1)
    by_pixel = [
      _transformations.contrast(keys[1], image),
      _transformations.brightness(keys[2], image),
      jax.random.choice(keys[3], parent.visit_state.blurs),
      _transformations.noise(keys[4], image),
    ]
    candidates = jnp.clip(jnp.stack([moved, *by_pixel]), 0, 1)
    changed, largest = _distances(candidates, past.reference)
    valid = (past.changed + changed < alpha * image.size) | (
      jnp.maximum(past.largest, largest) < beta
    )
    valid = valid.at[0].set(past.affine_steps == 0)
    chosen = jax.random.categorical(keys[5], jnp.log(valid * _ODDS))
    after = Lineage(
      reference, past.affine_steps + 1, *_distances(image, past.reference)
    )
    is_affine = valid[0] & (chosen == 0)
    return parent.replace(
      image=jnp.where(valid.any(), candidates[chosen], image),
      entry_state=jax.tree.map(lambda a, b: jnp.where(is_affine, a, b), after, past),
      visit_state=parent.visit_state._replace(
        made_by=jnp.where(chosen == 0, which, chosen + len(_transformations.AFFINE) - 1)
      ),
    )

  return fuzzing.Fuzzer(
    name="deephunter",
    needs_ball=True,
    check=_shared.neuron_count,
    prepare=prepare if measure.needs_ranges else None,
    mutator=fuzzing.Mutator(
      step,
      children=children,
      chained=False,
      init=lambda seed: Lineage(
        seed.origin, jnp.int32(0), jnp.int32(0), jnp.float32(0)
      ),
      begin=lambda parent, _: Visit(_transformations.blurs(parent.image), jnp.int32(0)),
    ),
    case_filters=[
      fuzzing.Filter("misclassified", lambda child: child.prediction != child.label)
    ],
    queue_filters=[
      fuzzing.Filter("correct", lambda child: child.prediction == child.label)
    ],
    feedback=fuzzing.new_coverage(measure),
    scheduler=fuzzing.weighted_pool(
      lambda w: np.log(_ACCEPTANCE[np.minimum(w.visits, 3)])
    ),
    scores={
      "affine_steps": lambda observation: observation.entry_state.affine_steps,
      "threat": lambda observation: observation.visit_state.made_by,
    },
    categories={"threat": _NAMES},
    bounded=False,
  )
