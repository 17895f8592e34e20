"""Runs any attack over a batch, and trusts it with neither budget nor verdict."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors, data, kernels, models, threats
from twinfuzz_jax._runtime import _chunks, _devices, _progress, _resume
from twinfuzz_jax.attacks import _rounds
from twinfuzz_jax.attacks._attack import Attack, check_threat

# An attack with more passes gets small chunks, since a chunk runs until its slowest
# image is done.
_LONG_ATTACK_PASSES = 150


class Result(NamedTuple):
  """What an attack achieved, a row per image.

  Attributes:
    success: Misclassified, whether or not the clean image was.
    distances: From the clean image, in the budget's norm; under another threat, the
      severities.
    bad_gradients: Zero or not finite, so the attack had no guidance. Under another
      threat than the ball, that of its parameters where a failed attack ended.
  """

  images: np.ndarray
  predictions: np.ndarray
  success: np.ndarray
  distances: np.ndarray
  bad_gradients: np.ndarray

  @property
  def parameters(self) -> threats.Parameters:
    """The threat's parameters that make each image; for the ball, the images."""
    return self.images


class _ThreatResult(Result):
  """Parameters are an attribute and no field, since programs unpack a `Result`."""

  parameters: threats.Parameters = None


class _Setup(NamedTuple):
  """What all images share. Its leaves, in this order, name the checkpoint."""

  attack: Attack
  classifier: models.Classifier
  threat: threats.Threat
  radius: float  # Of the ball that results are projected onto; infinite for none.
  seed: np.uint32


# An image, its label, its id, and the change that an attack in rounds has proposed.
_Row = tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]


class _Judged(NamedTuple):
  """`Result` for one image, and more. Checkpoints name its fields."""

  images: jax.Array
  predictions: jax.Array
  success: jax.Array
  distances: jax.Array
  bad_gradients: jax.Array
  clipped: jax.Array  # Projection pulled it back.
  parameters: threats.Parameters  # None for the ball, whose parameters are the image.


def _check_shapes(
  setup: _Setup, proposed: threats.Parameters, unchanged: threats.Parameters
) -> None:
  found, wanted = threats.shapes_of(proposed), threats.shapes_of(unchanged)
  if found != wanted:
    name = threats.name_of(setup.threat)
    what = "one image" if threats.is_ball(setup.threat) else f"parameters of {name},"
    raise _errors.InputError(
      f"The attack {setup.attack.name} returned shape {found}; it must return {what} "
      f"of shape {wanted}."
    )


def _has_bad_gradient(
  setup: _Setup, image: jax.Array, label: jax.Array, parameters: threats.Parameters
) -> jax.Array:
  def loss(parameters: threats.Parameters) -> jax.Array:
    changed = threats.image_of(setup.threat, image, parameters)
    return kernels.log_odds(setup.classifier(changed), label)

  leaves = jax.tree.leaves(threats.gradient(loss, parameters))
  finite = jnp.array([jnp.isfinite(leaf).all() for leaf in leaves]).all()
  return ~(finite & jnp.array([leaf.any() for leaf in leaves]).any())


def _is_sampled(threat: threats.Threat) -> bool:
  """The catalogue's threats have few parameters, so a search needs no gradient."""
  return isinstance(threat, threats.BuiltIn | threats.AnyOf)


def _attack_one(setup: _Setup, row: _Row) -> _Judged:
  # An attack stops at a margin far below the rounding of a GPU's or TPU's default
  # products, so it must search at the precision that its result is judged at.
  with jax.default_matmul_precision(_devices.policy().judging_precision):
    return _attack_and_judge(setup, row)


def _attack_and_judge(setup: _Setup, row: _Row) -> _Judged:
  attack, classifier, threat, radius, seed = setup
  image, label, image_id, proposed = row
  key = jax.random.fold_in(jax.random.key(seed), image_id)
  if proposed is None:
    proposed = attack.perturb(classifier, image, label, threat, key)
  unchanged = threats.identity(threat, key, image)
  _check_shapes(setup, proposed, unchanged)
  bound = kernels.Budget(radius, threat.norm) if threats.is_ball(threat) else threat
  parameters, changed = threats.enforce(bound, image, proposed, unchanged)
  prediction = kernels.top_class(classifier(changed))
  success, severity = prediction != label, threat.severity(image, parameters)

  if threats.is_ball(threat):
    pixels = jnp.clip(jnp.where(jnp.isfinite(proposed), proposed, image), 0, 1)
    clipped = threat.severity(image, pixels) > 1.001 * radius + 1e-5
    bad, parameters = _has_bad_gradient(setup, image, label, image), None
  else:
    wanted, kept = (threats.strength(threat, image, p) for p in (proposed, parameters))
    clipped = wanted > 1.001 * kept + 1e-5
    # Not at the clean image, where a threat such as blur has no slope.
    bad = jnp.bool(False)
    if threats.is_differentiable(threat) and not _is_sampled(threat):
      bad = ~success & _has_bad_gradient(setup, image, label, parameters)
  # A minimal attack knows no budget: past it, the attack has simply failed.
  clipped &= not attack.minimal
  return _Judged(changed, prediction, success, severity, bad, clipped, parameters)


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
  budget: threats.Threat,
  *,
  seed: int = 0,
  ids: np.ndarray | None = None,
  project: bool = True,
  chunk_size: int | None = None,
) -> Result:
  """Attacks each image, projects the change onto the budget and classifies it.

  It logs a warning if the attack left the budget, since projection weakens it.

  Args:
    attack: The attack.
    classifier: Its target.
    images: `[N, H, W, C]` in [0, 1].
    labels: `[N]`, the classes to move away from.
    budget: The ball around each image, or any other `Threat`.
    seed: With an image's id, decides its randomness.
    ids: `[N]`; by default the row numbers.
    project: False lets a minimal attack's images lie outside the ball.
    chunk_size: Images per device at once; by default the model's.

  Example:
    >>> result = attacks.run(attacks.fgsm(), model, split.images, split.labels, budget)
    >>> bool(result.distances.max() <= 0.1001)
    True
  """
  inputs = (attack, classifier, images, labels, budget)
  result, warnings = run_with_warnings(
    *inputs, seed=seed, ids=ids, project=project, chunk_size=chunk_size
  )
  for warning in warnings:
    _progress.log.warning(warning)
  return result


def _clipping_warnings(
  attack: Attack, threat: threats.Threat, clipped: np.ndarray
) -> list[str]:
  if not clipped.any():
    return []
  limit = "`eps=`" if threats.is_ball(threat) else "the threat's limit"
  return [
    f"The attack {attack.name} left the budget on {clipped.sum():,} of "
    f"{len(clipped):,} images ({clipped.mean():.1%}), which were clipped back into it. "
    "That weakens the attack, so the model may look more robust than it is. To keep "
    f"its changes whole, raise {limit}."
  ]


def _chunk_size(attack: Attack, classifier: models.Classifier) -> int:
  small = _devices.policy().long_attack_chunk
  if isinstance(attack, _rounds.InRounds):  # Its last rounds have few images to share.
    return min(classifier.chunk_size, small // 2)
  is_long = attack.passes > _LONG_ATTACK_PASSES
  return min(classifier.chunk_size, small) if is_long else classifier.chunk_size


def run_with_warnings(
  attack: Attack,
  classifier: models.Classifier,
  images: np.ndarray,
  labels: np.ndarray,
  budget: threats.Threat,
  *,
  seed: int,
  ids: np.ndarray | None = None,
  project: bool = True,
  chunk_size: int | None,
  starts: np.ndarray | None = None,
) -> tuple[Result, list[str]]:
  """As `run`, but returns its warnings, for a caller that keeps them.

  An attack in rounds goes on from `starts`: where an earlier attack ended.
  """
  split = data.from_arrays(images, labels)
  labels = split.require_labels()
  check_inputs(classifier, split.image_shape, labels)
  threats.check(budget, split.image_shape)
  check_threat(attack, budget)
  ids = np.asarray(np.arange(len(split)) if ids is None else ids, np.int32)
  radius = np.inf
  # With no budget at all, even a minimal attack may not move.
  if threats.is_ball(budget) and (project or not attack.minimal or not budget.eps):
    radius = float(budget.eps)
  chunk_size = _chunk_size(attack, classifier) if chunk_size is None else chunk_size
  proposed = None
  if isinstance(attack, _rounds.InRounds) and threats.is_ball(budget):
    inputs = (attack, classifier, split, budget)
    proposed = _rounds.propose(
      *inputs, seed=seed, ids=ids, starts=starts, chunk_size=chunk_size
    )

  def rows(part: slice) -> tuple[np.ndarray | None, ...]:
    made = None if proposed is None else proposed[part]
    return split.take(part), labels[part], ids[part], made

  setup = _Setup(attack, classifier, budget, radius, np.uint32(seed))
  identity = [
    attack.name,
    repr(attack.settings),
    setup,
    # Pixels that are decoded on demand may be more complete in the next run.
    split.fingerprint() if split.stored.fill else split.stored.pixels,
    labels,
    ids,
  ]
  if not threats.is_ball(budget):  # Two threats may have the same limit.
    identity.append(str(jax.tree.structure(budget)))
  with _resume.loop(identity) as slot:
    *fields, clipped, parameters = _chunks.map_blocks(
      _attack_one, setup, rows, len(split), chunk_size, attack.name, slot
    )
  warnings = _clipping_warnings(attack, budget, clipped)
  if threats.is_ball(budget):
    return Result(*fields), warnings
  result = _ThreatResult(*fields)
  result.parameters = parameters
  return result, warnings
