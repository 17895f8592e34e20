"""FGSM, BIM, MIM and PGD: steepest ascent of a loss under any differentiable threat.

The cross-entropy is ascended through `kernels.log_odds`, which has the same
direction and never underflows. Factories are cached, so that equal settings
share their compiled code.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors, kernels, models, threats
from twinfuzz_jax.attacks import _attack

_LOSSES = {"cross_entropy": kernels.log_odds, "margin": kernels.margin}


class _State(NamedTuple):
  parameters: threats.Parameters
  momentum: threats.Parameters
  worst: threats.Parameters  # The misclassified iterate with the greatest margin.
  worst_margin: jax.Array


def _with_momentum(
  momentum: threats.Parameters, slope: threats.Parameters, decay: float
) -> threats.Parameters:
  length = sum(jnp.abs(leaf).sum() for leaf in jax.tree.leaves(slope))
  return jax.tree.map(
    lambda m, g: decay * m + kernels.finite(g / length), momentum, slope
  )


def _ascent(
  name: str,
  *,
  steps: int,
  step_size: float,
  loss: str = "cross_entropy",
  decay: float = 0.0,
  random_start: bool = False,
  keep_errors: bool = False,
) -> _attack.Attack:
  _errors.check_number(f"steps of {name}", steps, 1, whole=True)
  _errors.check_number(f"step_size of {name}", step_size, 0)
  if loss not in _LOSSES:
    raise _errors.unknown("loss", loss, _LOSSES)

  def perturb(
    classifier: models.Classifier,
    image: jax.Array,
    label: jax.Array,
    threat: threats.Threat,
    key: jax.Array,
  ) -> threats.Parameters:
    def score(parameters: threats.Parameters) -> tuple[jax.Array, jax.Array]:
      logits = classifier(threats.image_of(threat, image, parameters))
      return _LOSSES[loss](logits, label), kernels.margin(logits, label)

    def step(_: int, s: _State) -> _State:
      slope, margin = threats.gradient_and_aux(score, s.parameters)
      momentum = s.momentum
      if decay:
        slope = momentum = _with_momentum(momentum, slope, decay)
      return _State(
        threats.step_up(threat, image, s.parameters, slope, step_size),
        momentum,
        _attack.where(margin > s.worst_margin, s.parameters, s.worst),
        jnp.fmax(margin, s.worst_margin),
      )

    unchanged = threats.identity(threat, key, image)
    start = threat.sample(key, image) if random_start else unchanged
    zeros = jax.tree.map(lambda p: jnp.zeros(jnp.shape(p)), start)
    first = _State(start, zeros, unchanged, jnp.zeros(()))
    end = jax.lax.fori_loop(0, steps, step, first)
    if not keep_errors:
      return end.parameters
    only_earlier = (end.worst_margin > 0) & ~(score(end.parameters)[1] > 0)
    return _attack.where(only_earlier, end.worst, end.parameters)

  settings = {"steps": steps, "step_size": step_size, "loss": loss}
  settings |= {"decay": decay, "random_start": random_start}
  return _attack.Attack(
    name,
    perturb,
    passes=2 * steps + 4,
    settings=settings,
    any_threat=True,
    needs_gradients=True,
  )


@functools.cache
def fgsm() -> _attack.Attack:
  """The fast gradient sign method: one step of length eps.

  Goodfellow et al., "Explaining and Harnessing Adversarial Examples", 2015.

  Example:
    >>> result = attacks.run(attacks.fgsm(), model, split.images, split.labels, budget)
    >>> result.success.shape
    (32,)
  """
  return _ascent("fgsm", steps=1, step_size=1.0)


@functools.cache
def bim(*, steps: int = 10, step_size: float = 0.25) -> _attack.Attack:
  """The basic iterative method: projected steps of `step_size * eps` from the image.

  Kurakin et al., "Adversarial Examples in the Physical World", 2017.

  Example:
    >>> attack = attacks.bim(steps=20, step_size=0.1)
  """
  return _ascent("bim", steps=steps, step_size=step_size)


@functools.cache
def mim(
  *, steps: int = 10, step_size: float = 0.25, decay: float = 1.0
) -> _attack.Attack:
  """BIM along the running sum of L1-normalised gradients.

  Dong et al., "Boosting Adversarial Attacks with Momentum", 2018.

  Example:
    >>> attack = attacks.mim(decay=0.9)
  """
  return _ascent("mim", steps=steps, step_size=step_size, decay=decay)


@functools.cache
def pgd(
  *, steps: int = 20, step_size: float | None = None, loss: str = "cross_entropy"
) -> _attack.Attack:
  """Projected steps from a uniform start in the ball, or a sample of another threat.

  Madry et al., "Towards Deep Learning Models Resistant to Adversarial Attacks", 2018.
  Returns the last iterate, unless only an earlier one was misclassified.

  Args:
    steps: How many.
    step_size: As a share of eps; by default `2.5 / steps`.
    loss: "cross_entropy" or "margin".

  Example:
    >>> attacks.pgd(steps=40, loss="margin").name
    'pgd_margin'
  """
  return _ascent(
    "pgd_margin" if loss == "margin" else "pgd",
    steps=steps,
    step_size=2.5 / max(steps, 1) if step_size is None else step_size,
    loss=loss,
    random_start=True,
    keep_errors=True,
  )
