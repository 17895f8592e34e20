"""Attacks in rounds, where each round takes only the images nearest to an error.

Between rounds the host gathers those images into full chunks, so no pass is spent on
one that is broken or hopeless.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import data, kernels, models
from twinfuzz_jax._runtime import _chunks, _devices, _resume
from twinfuzz_jax.attacks import _attack

_FEWEST = 8  # Images in a round, however small its share.
_PER_ERROR = (
  4  # A round takes at least so many images for each that the last one broke.
)


class Round(NamedTuple):
  """One search on some of the images that are still unbroken.

  Attributes:
    share: How many of them, those nearest to an error first.
    steps: Gradient steps, or queries.
    start: Afresh, from the image's best point so far, or from where its last round
      ended. In that case, too, images are ranked by that point.
    setting: The search's own number, such as a target's rank.
  """

  share: float
  steps: int
  start: Literal["fresh", "best", "last"]
  setting: int


class Point(NamedTuple):
  image: jax.Array
  margin: jax.Array
  broken: jax.Array


class Task(NamedTuple):
  """What a search knows of one image in one round."""

  classifier: models.Classifier
  budget: kernels.Budget
  image: jax.Array
  label: jax.Array
  key: jax.Array
  steps: jax.Array
  setting: jax.Array

  def point(self, changed: jax.Array, logits: jax.Array) -> Point:
    margin = jnp.fmax(kernels.margin(logits, self.label), -jnp.inf)
    return Point(changed, margin, _attack.is_error(logits, self.label))


# (task, start, whether to ignore the start) -> the best point that it reached.
Search = Callable[[Task, jax.Array, jax.Array], Point]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class InRounds(_attack.Attack):
  """An attack that ranks the images. Its `perturb` is one round on one image.

  Attributes:
    if_broken: Further rounds, which are taken only if `rounds` broke some image.
  """

  search: Search
  rounds: Sequence[Round]
  if_broken: Sequence[Round] = ()


def in_rounds(
  name: str,
  search: Search,
  passes_per_step: int,
  rounds: tuple[Round, ...],
  if_broken: tuple[Round, ...] = (),
) -> InRounds:
  def perturb(
    classifier: models.Classifier,
    image: jax.Array,
    label: jax.Array,
    budget: kernels.Budget,
    key: jax.Array,
  ) -> jax.Array:
    steps, setting = jnp.int32(rounds[0].steps), jnp.int32(rounds[0].setting)
    task = Task(classifier, budget, image, label, key, steps, setting)
    return search(task, image, jnp.bool(True)).image

  return InRounds(
    name,
    perturb,
    passes=round(passes_per_step * sum(r.share * r.steps for r in rounds)),
    settings={"rounds": [list(each) for each in rounds + if_broken]},
    search=search,
    rounds=rounds,
    if_broken=if_broken,
  )


class _Shared(NamedTuple):
  attack: InRounds
  classifier: models.Classifier
  budget: kernels.Budget
  seed: np.uint32
  number: np.int32  # Of the round.
  steps: np.int32
  setting: np.int32
  is_fresh: np.bool


def _search_one(shared: _Shared, row: tuple[jax.Array, ...]) -> Point:
  image, label, image_id, start = row
  key = jax.random.fold_in(jax.random.key(shared.seed), image_id)
  key = jax.random.fold_in(key, shared.number)
  numbers = (jnp.asarray(shared.steps), jnp.asarray(shared.setting))
  task = Task(shared.classifier, shared.budget, image, label, key, *numbers)
  with jax.default_matmul_precision(_devices.policy().judging_precision):
    return shared.attack.search(task, start, jnp.asarray(shared.is_fresh))


@dataclasses.dataclass
class _Points:
  """A point for each image, on the host."""

  images: np.ndarray
  margins: np.ndarray

  def put(self, rows: np.ndarray, images: np.ndarray, margins: np.ndarray) -> None:
    self.images[rows], self.margins[rows] = images, margins


def propose(
  attack: InRounds,
  classifier: models.Classifier,
  split: data.Split,
  budget: kernels.Budget,
  *,
  seed: int,
  ids: np.ndarray,
  starts: np.ndarray | None,
  chunk_size: int,
) -> np.ndarray:
  """Each image's best point after all rounds. `starts` are the best ones so far."""
  labels, broken = split.require_labels(), np.zeros(len(split), bool)
  first = split.take(slice(None)) if starts is None else starts
  best, last = (_Points(first.copy(), np.full(len(split), -np.inf)) for _ in range(2))

  def search(number: int, each: Round, rows: np.ndarray, points: _Points) -> Point:
    numbers = np.int32(number), np.int32(each.steps), np.int32(each.setting)
    fresh = np.bool(each.start == "fresh")
    shared = _Shared(attack, classifier, budget, np.uint32(seed), *numbers, fresh)

    def inputs(part: slice) -> tuple[np.ndarray, ...]:
      some = rows[part]
      return split.take(some), labels[some], ids[some], points.images[some]

    with _resume.loop(attack.name, shared, inputs=lambda: inputs(slice(None))) as slot:
      title = f"{attack.name}, round {number + 1}"
      return _chunks.map_blocks(
        _search_one, shared, inputs, len(rows), chunk_size, title, slot
      )

  errors = 0
  for number, each in enumerate((*attack.rounds, *attack.if_broken)):
    if broken.all() or (number >= len(attack.rounds) and not broken.any()):
      break
    points, left = last if each.start == "last" else best, np.flatnonzero(~broken)
    count = max(math.ceil(each.share * len(left)), _PER_ERROR * errors, _FEWEST)
    rows = left[np.argsort(-points.margins[left], kind="stable")[:count]]
    images, margins, is_error = jax.device_get(search(number, each, rows, points))
    last.margins[:] = -np.inf
    last.put(rows, images, margins)
    better = is_error | (margins > best.margins[rows])
    best.put(rows[better], images[better], margins[better])
    broken[rows], errors = is_error, int(is_error.sum())
  return best.images
