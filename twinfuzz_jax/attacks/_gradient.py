"""FGSM, BIM, MIM and PGD: steepest ascent of a loss inside the ball.

The cross-entropy is ascended through `kernels.log_odds`, which has the same
direction and never underflows. Factories are cached, so that equal settings
share their compiled code.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors, kernels, models
from twinfuzz_jax.attacks import _driver

_LOSSES = {"cross_entropy": kernels.log_odds, "margin": kernels.margin}


def _ascent(
  name: str,
  *,
  steps: int,
  step_size: float,
  loss: str = "cross_entropy",
  decay: float = 0.0,
  random_start: bool = False,
  keep_errors: bool = False,
) -> _driver.Attack:
  _errors.check_number(f"steps of {name}", steps, 1, whole=True)
  _errors.check_number(f"step_size of {name}", step_size, 0)
  if loss not in _LOSSES:
    raise _errors.unknown("loss", loss, _LOSSES)

  def perturb(
    classifier: models.Classifier,
    image: jax.Array,
    label: jax.Array,
    budget: kernels.Budget,
    key: jax.Array,
  ) -> jax.Array:
    def score(x: jax.Array) -> tuple[jax.Array, jax.Array]:
      logits = classifier(x)
      return _LOSSES[loss](logits, label), kernels.margin(logits, label)

    def step(_: int, carry: Any) -> Any:
      x, momentum, worst, worst_margin = carry
      gradient, margin = jax.grad(score, has_aux=True)(x)
      worst = jnp.where(margin > worst_margin, x, worst)
      if decay:
        gradient = kernels.finite(gradient / jnp.abs(gradient).sum())
        gradient = momentum = decay * momentum + gradient
      direction = kernels.steepest(gradient, budget.norm)
      x = kernels.mutate(x, direction, step_size * budget.eps, image, budget)
      return x, momentum, worst, jnp.fmax(margin, worst_margin)

    start = kernels.uniform_in_ball(key, image, budget) if random_start else image
    carry = (start, jnp.zeros_like(image), image, jnp.zeros(()))
    last, _, worst, worst_margin = jax.lax.fori_loop(0, steps, step, carry)
    if not keep_errors:
      return last
    return jnp.where((worst_margin > 0) & ~(score(last)[1] > 0), worst, last)

  settings = {"steps": steps, "step_size": step_size, "loss": loss}
  settings |= {"decay": decay, "random_start": random_start}
  return _driver.Attack(name, perturb, passes=2 * steps + 4, settings=settings)


@functools.cache
def fgsm() -> _driver.Attack:
  """One step of length eps (Goodfellow et al., 2015)."""
  return _ascent("fgsm", steps=1, step_size=1.0)


@functools.cache
def bim(*, steps: int = 10, step_size: float = 0.25) -> _driver.Attack:
  """Projected steps of `step_size * eps` from the image (Kurakin et al., 2017)."""
  return _ascent("bim", steps=steps, step_size=step_size)


@functools.cache
def mim(
  *, steps: int = 10, step_size: float = 0.25, decay: float = 1.0
) -> _driver.Attack:
  """BIM along the running sum of L1-normalised gradients (Dong et al., 2018)."""
  return _ascent("mim", steps=steps, step_size=step_size, decay=decay)


@functools.cache
def pgd(
  *, steps: int = 20, step_size: float | None = None, loss: str = "cross_entropy"
) -> _driver.Attack:
  """Projected steps from a uniform start in the ball (Madry et al., 2018).

  Returns the last iterate, unless only an earlier one was misclassified.

  Args:
    steps: How many.
    step_size: As a share of eps; by default `2.5 / steps`.
    loss: "cross_entropy" or "margin".
  """
  return _ascent(
    "pgd_margin" if loss == "margin" else "pgd",
    steps=steps,
    step_size=2.5 / max(steps, 1) if step_size is None else step_size,
    loss=loss,
    random_start=True,
    keep_errors=True,
  )
