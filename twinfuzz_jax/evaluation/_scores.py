"""Clean, transfer and white-box accuracy."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from twinfuzz_jax import _errors, attacks, data, models, threats
from twinfuzz_jax._runtime import _devices
from twinfuzz_jax.evaluation import _accuracy, _warnings
from twinfuzz_jax.evaluation._accuracy import Accuracy


class Suite(NamedTuple):
  """The attacks behind each of the two robustness scores.

  Attributes:
    cascade: Each white-box attack gets only the images that are still unbroken.
  """

  transfer: Sequence[attacks.Attack]
  white_box: Sequence[attacks.Attack]
  cascade: bool = False


def quick() -> Suite:
  """White-box: the worst of cross-entropy and margin PGD-20.

  It scores a hardened model some points too high.

  Example:
    >>> [attack.name for attack in evaluation.quick().white_box]
    ['pgd', 'pgd_margin']
  """
  return Suite(
    (attacks.deepfool(), attacks.bim(), attacks.mim(), attacks.fgsm(), attacks.pgd()),
    (attacks.pgd(), attacks.pgd(loss="margin")),
  )


def standard() -> Suite:
  """White-box: APGD-CE, targeted APGD and Square, each on the images still unbroken.

  This is AutoAttack without FAB: Croce and Hein, "Reliable Evaluation of Adversarial
  Robustness with an Ensemble of Diverse Parameter-free Attacks", 2020.

  Example:
    >>> [attack.name for attack in evaluation.standard().white_box]
    ['apgd_ce', 'apgd_t', 'square']
  """
  chosen = (attacks.apgd_ce(), attacks.apgd_t(), attacks.square())
  return Suite(quick().transfer, chosen, cascade=True)


def adaptive() -> Suite:
  """The default: `standard`'s score for less, by giving up on hopeless images.

  Gradient ascent takes rounds of targets and restarts, each on a smaller share of the
  unbroken images: those nearest to an error. Square then tries the nearest, and all of
  them if it breaks any. So an image's result depends on those scored with it.

  Example:
    >>> [attack.name for attack in evaluation.adaptive().white_box]
    ['ranked_pgd', 'square']
  """
  chosen = (attacks.ranked_pgd(), attacks.ranked_square())
  return Suite(quick().transfer, chosen, cascade=True)


def default_suite(threat: threats.Threat) -> Suite:
  """`adaptive()` for a norm's ball, and `attacks.search()` under any other threat."""
  if threats.is_ball(threat):
    return adaptive()
  if isinstance(threat, threats.AnyOf):  # A gradient would pass through every member.
    search = attacks.search(samples=threat.draws, steps=0)
  else:
    search = attacks.search(samples=threats.draws_of(threat))
  return Suite((search,), (search,))


@dataclasses.dataclass(frozen=True, eq=False)
class TransferSet:
  """Test images attacked once, on an earlier model, and then frozen.

  Attributes:
    images: By attack, each [N, H, W, C].
    labels: [N]
    distances: By attack, each [N].
  """

  images: Mapping[str, np.ndarray]
  labels: np.ndarray
  distances: Mapping[str, np.ndarray]

  @property
  def digest(self) -> str:
    digest = hashlib.sha256(self.labels.tobytes())
    for name in sorted(self.images):
      digest.update(self.images[name].tobytes())
    return digest.hexdigest()


@dataclasses.dataclass(frozen=True, eq=False)
class Scores:
  """One model's scores, kept per image so that models can be compared in pairs.

  Attributes:
    labels: [N]
    predictions: [N], on the clean images.
    attacked_right: [M]: which of the attacked images are right when clean.
    withstood: By attack, [M] for the first M images: right both clean and attacked. In
      a cascade, also after the attacks before it.
    transferred: By attack, right on the frozen set.
    bad_gradients: Attacked images whose gradient was zero or not finite.
    warnings: Why the white-box score may be too high.
  """

  labels: np.ndarray
  predictions: np.ndarray
  attacked_right: np.ndarray
  withstood: Mapping[str, np.ndarray]
  transferred: Mapping[str, np.ndarray] | None
  bad_gradients: int
  warnings: Sequence[str] = ()

  @property
  def standing(self) -> np.ndarray:
    """`[M]`: the images that no white-box attack broke."""
    return functools.reduce(np.logical_and, self.withstood.values())

  @property
  def clean(self) -> Accuracy:
    return Accuracy.of(self.predictions == self.labels)

  @property
  def white_box(self) -> Accuracy:
    """The worst case per image, over attacks on this very model."""
    return Accuracy.of(self.standing)

  @property
  def transfer(self) -> dict[str, Accuracy] | None:
    if self.transferred is None:
      return None
    return {name: Accuracy.of(right) for name, right in self.transferred.items()}


def default_attack_size(classifier: models.Classifier, suite: Suite | None) -> int:
  """1,000 images, or fewer where the devices would need more than some minutes."""
  passes = sum(attack.passes for attack in (suite or adaptive()).white_box)
  size = _devices.policy().attacked_images(classifier.multiply_adds, passes)
  return next(n for n in (1000, 500, 200, 100, 64, 32, 16) if n <= max(size, 16))


def _check_attacks(
  chosen: Sequence[attacks.Attack], threat: threats.Threat, image_shape: Sequence[int]
) -> None:
  threats.check(threat, image_shape)
  for attack in chosen:
    attacks.check_threat(attack, threat)
  names = [attack.name for attack in chosen]
  if not names or len(set(names)) < len(names):
    raise _errors.InputError(
      f"A score needs attacks with distinct names, not {names}. Rename one with "
      "dataclasses.replace."
    )


def freeze(
  source: models.Classifier,
  test: data.Split,
  budget: threats.Threat,
  *,
  suite: Suite | None = None,
  attack_size: int | None = None,
  seed: int = 0,
  chunk_size: int | None = None,
) -> TransferSet:
  """Attacks `source` on the first test images. DeepFool is left unprojected.

  `evaluate` scores later models on the result, as its `transfer_set`. The arguments
  are those of `evaluate`.
  """
  suite = suite or default_suite(budget)
  _check_attacks(suite.transfer, budget, test.image_shape)
  size = default_attack_size(source, suite) if attack_size is None else attack_size
  part = test.first(size)
  labels = part.require_labels()
  run = functools.partial(attacks.run, seed=seed, project=False, chunk_size=chunk_size)
  results = {
    a.name: run(a, source, part.images, labels, budget) for a in suite.transfer
  }
  return TransferSet(
    {name: result.images for name, result in results.items()},
    labels,
    {name: result.distances for name, result in results.items()},
  )


def transferred(
  classifier: models.Classifier, frozen: TransferSet, chunk_size: int | None
) -> dict[str, np.ndarray]:
  return {
    name: _accuracy.predict(classifier, images, chunk_size=chunk_size) == frozen.labels
    for name, images in frozen.images.items()
  }


def evaluate(
  classifier: models.Classifier,
  test: data.Split,
  budget: threats.Threat,
  *,
  transfer_set: TransferSet | None = None,
  suite: Suite | None = None,
  attack_size: int | None = None,
  seed: int = 0,
  chunk_size: int | None = None,
) -> Scores:
  """Scores a model on all of `test`, and under attack on its first images.

  Args:
    classifier: The model.
    test: Labelled images that it was not trained on.
    budget: The attacks' ball, or any other `Threat`.
    transfer_set: From `freeze`; without it there is no transfer score.
    suite: By default `adaptive()` for a ball, and otherwise `attacks.search()`.
    attack_size: How many images to attack; by default 1,000, or fewer if costly.
    seed: The attacks' randomness.
    chunk_size: Images per device at once; by default the model's.

  Example:
    >>> suite = evaluation.Suite(transfer=(), white_box=[attacks.fgsm()])
    >>> scores = evaluation.evaluate(model, split, budget, suite=suite)
    >>> scores.white_box.value <= scores.clean.value
    True
  """
  suite = suite or default_suite(budget)
  _check_attacks(suite.white_box, budget, test.image_shape)
  attacks.check_inputs(classifier, test.image_shape, test.require_labels())
  size = default_attack_size(classifier, suite) if attack_size is None else attack_size
  part = test.first(size)
  labels = part.require_labels()
  right = _accuracy.predict(classifier, part, chunk_size=chunk_size) == labels
  # Images that are misclassified when clean count as broken, and are not attacked.
  to_attack, withstood, bad = right, {}, np.zeros(len(part), bool)
  warnings: list[str] = []
  starts = None  # In a cascade, where the last attack ended on the unbroken images.
  for attack in suite.white_box:
    rows = np.flatnonzero(to_attack)
    withstood[attack.name] = to_attack.copy()
    if len(rows):
      inputs = (classifier, part.take(rows), labels[rows], budget)
      result, found = attacks.run_with_warnings(
        attack, *inputs, seed=seed, ids=rows, chunk_size=chunk_size, starts=starts
      )
      starts = result.images[~result.success] if suite.cascade else None
      warnings += found
      withstood[attack.name][rows] = ~result.success
      bad[rows] |= result.bad_gradients
    to_attack = withstood[attack.name] if suite.cascade else right
  predictions = _accuracy.predict(classifier, test, chunk_size=chunk_size)
  warnings += _warnings.about_white_box(
    classifier, part, budget, withstood, int(bad.sum()), suite.cascade
  )
  warnings += _warnings.about_one_class(test.require_labels(), predictions)
  return Scores(
    test.require_labels(),
    predictions,
    right,
    withstood,
    transferred(classifier, transfer_set, chunk_size) if transfer_set else None,
    int(bad.sum()),
    tuple(warnings),
  )
