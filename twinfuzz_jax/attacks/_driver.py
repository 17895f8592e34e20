"""Runs any attack over a batch, and trusts it with neither budget nor verdict."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors, data, kernels, models
from twinfuzz_jax._runtime import _chunks, _progress, _resume

# A chunk costs as much as its slowest image, padding and all, so long attacks get
# small ones.
_LONG, _LONG_CHUNK = 150, 32

T = TypeVar("T")
Perturb = Callable[
  [models.Classifier, jax.Array, jax.Array, kernels.Budget, jax.Array], jax.Array
]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Attack:
  """A way to perturb one image. The driver adds batching and compilation.

  Attributes:
    perturb: (classifier, image [H, W, C], label [], budget, key) -> image. Pure.
    minimal: It seeks the nearest error and knows no budget.
    passes: Roughly its passes through the model, for time estimates.
  """

  name: str
  perturb: Perturb
  _: dataclasses.KW_ONLY
  minimal: bool = False
  passes: int = 40
  settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)


class Result(NamedTuple):
  """What an attack achieved, a row per image.

  Attributes:
    success: Misclassified, whether or not the clean image was.
    distances: From the clean image, in the budget's norm.
    bad_gradients: Zero or not finite, so the attack had no guidance.
  """

  images: np.ndarray
  predictions: np.ndarray
  success: np.ndarray
  distances: np.ndarray
  bad_gradients: np.ndarray


# `Result`, and whether projection pulled the image back. Checkpoints name its fields.
class _Judged(NamedTuple):
  images: np.ndarray
  predictions: np.ndarray
  success: np.ndarray
  distances: np.ndarray
  bad_gradients: np.ndarray
  clipped: np.ndarray


def is_error(logits: jax.Array, label: jax.Array) -> jax.Array:
  """Misclassified, by so much that the driver's own pass will agree."""
  return kernels.margin(logits, label) > kernels.slack(logits)


def repeat(
  step: Callable[[T], T], start: T, more: Callable[[T], Any], done: Callable[[T], Any]
) -> T:
  """Steps while `more`, which is alike for all images, until a whole chunk is `done`.

  An image that is done is stepped on with the rest, so `step` must keep its result.
  The shared counter spares `vmap` from masking the whole state at every step.
  """
  return jax.lax.while_loop(lambda c: more(c) & ~_chunks.all_rows(done(c)), step, start)


# An attack stops at a margin far below the rounding of a GPU's or TPU's default
# products, so it must search at the precision that its result is judged at.
@jax.default_matmul_precision("highest")
def _attack_one(shared: Any, row: Any) -> _Judged:
  attack, classifier, budget, radius, seed = shared
  image, label, identity = row
  key = jax.random.fold_in(jax.random.key(seed), identity)
  moved = attack.perturb(classifier, image, label, budget, key)
  if jnp.shape(moved) != image.shape:
    raise _errors.InputError(
      f"The attack {attack.name} returned shape {jnp.shape(moved)}; it must return "
      f"one image of shape {image.shape}."
    )
  moved = jnp.where(jnp.isfinite(moved), moved, image).astype(image.dtype)
  wanted = kernels.distance(jnp.clip(moved, 0, 1), image, budget.norm)
  # A minimal attack knows no budget: past it, the attack has simply failed.
  clipped = (wanted > 1.001 * radius + 1e-5) & (not attack.minimal)
  moved = kernels.project(moved, image, kernels.Budget(radius, budget.norm))
  prediction = kernels.top_class(classifier(moved))
  gradient = jax.grad(lambda x: kernels.log_odds(classifier(x), label))(image)
  usable = jnp.isfinite(gradient).all() & gradient.any()
  distance = kernels.distance(moved, image, budget.norm)
  return _Judged(moved, prediction, prediction != label, distance, ~usable, clipped)  # type: ignore[arg-type]


def check_like(
  shape: tuple[int, ...], classes: int, image_shape: tuple[int, ...], labels: np.ndarray
) -> None:
  _errors.check_shape(shape, image_shape)
  if (bad := (labels < 0) | (labels >= classes)).any():
    raise _errors.InputError(
      f"The label {labels[bad][0]} is out of range for a model with {classes} "
      "classes. Use data with the model's classes."
    )


def check_inputs(
  classifier: models.Classifier, image_shape: tuple[int, ...], labels: np.ndarray
) -> None:
  check_like(classifier.input_shape, classifier.num_classes, image_shape, labels)


def run(
  attack: Attack,
  classifier: models.Classifier,
  images: np.ndarray,
  labels: np.ndarray,
  budget: kernels.Budget,
  *,
  seed: int = 0,
  ids: np.ndarray | None = None,
  project: bool = True,
  chunk_size: int | None = None,
) -> Result:
  """Attacks each image, projects the outcome onto the budget and classifies it.

  It logs a warning if the attack left the budget, since projection weakens it.

  Args:
    attack: The attack.
    classifier: Its target.
    images: `[N, H, W, C]` in [0, 1].
    labels: `[N]`, the classes to move away from.
    budget: The ball around each image.
    seed: With an image's id, decides its randomness.
    ids: `[N]`; by default the row numbers.
    project: False leaves a minimal attack's outcome wherever it fell.
    chunk_size: Images per device at once; by default the model's.
  """
  inputs = (attack, classifier, images, labels, budget)
  result, warnings = run_with_warnings(
    *inputs, seed=seed, ids=ids, project=project, chunk_size=chunk_size
  )
  for warning in warnings:
    _progress.log.warning(warning)
  return result


def _about_clipping(attack: Attack, clipped: np.ndarray) -> list[str]:
  if not clipped.any():
    return []
  return [
    f"The attack {attack.name} left the budget on {clipped.sum():,} of "
    f"{len(clipped):,} images ({clipped.mean():.1%}), which were clipped back into it. "
    "That weakens the attack, so the model may look more robust than it is. To keep "
    "its changes whole, raise eps."
  ]


def run_with_warnings(
  attack: Attack,
  classifier: models.Classifier,
  images: np.ndarray,
  labels: np.ndarray,
  budget: kernels.Budget,
  *,
  seed: int,
  ids: np.ndarray | None = None,
  project: bool = True,
  chunk_size: int | None,
) -> tuple[Result, list[str]]:
  """As `run`, but returns its warnings, for a caller that keeps them."""
  split = data.from_arrays(images, labels)
  labels = split.require_labels()
  check_inputs(classifier, split.image_shape, labels)
  ids = np.asarray(np.arange(len(split)) if ids is None else ids, np.int32)
  # With no budget at all, even a minimal attack may not move.
  radius = budget.eps if project or not attack.minimal or not budget.eps else np.inf
  if chunk_size is None:
    chunk_size = classifier.chunk_size
    if attack.passes > _LONG and jax.default_backend() == "cpu":
      chunk_size = min(chunk_size, _LONG_CHUNK)
  shared = (attack, classifier, budget, float(radius), np.uint32(seed))
  identity = (
    attack.name,
    repr(attack.settings),
    shared,
    split.stored.pixels,
    labels,
    ids,
  )
  with _resume.loop(identity) as slot:
    *result, clipped = _chunks.map_blocks(
      _attack_one,
      shared,
      lambda part: (split.take(part), labels[part], ids[part]),
      len(split),
      chunk_size,
      attack.name,
      slot,
    )
  return Result(*result), _about_clipping(attack, clipped)
