"""Ways to train on fresh mutants: ours, and the published baselines."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors, _plugins, fuzzing, kernels, models, threats
from twinfuzz_jax.fuzzing import Observation


@dataclasses.dataclass(frozen=True, eq=False)
class Hardener:
  """How a training image becomes a mutant, and what is learnt from that.

  Attributes:
    mutator: It sees the live model, the true label as `target`, and `origin_logits`
      (also as `seed_state`); nothing is prepared for it.
    restart: None goes on from the image's last mutant. A number starts each visit
      afresh, at a random change within this share of the threat's limit.
    loss: (origin's logits, mutant's logits, labels) -> [B]; by default the mutant's
      cross-entropy.
    ramp: The share of training over which the limit grows from zero.
    overshoot: Trains at this multiple of the limit.
    learning_rate: The default peak rate for up to 1,000 steps. Longer training does
      best at a lower one, so beyond that it falls with the square root of the steps.
    name: For messages.

  Example:
    >>> mutator = fuzzing.ascend(lambda child: child.fol, steps=2, step_size=0.5)
    >>> repair.Hardener(mutator, restart=1.0).ramp
    0.1
  """

  mutator: fuzzing.Mutator
  _: dataclasses.KW_ONLY
  restart: float | None = None
  loss: Callable[[jax.Array, jax.Array, jax.Array], jax.Array] | None = None
  ramp: float = 0.1
  overshoot: float = 1.0
  learning_rate: float = 1.6e-2
  name: str = ""

  def __post_init__(self) -> None:
    _errors.check_number("ramp", self.ramp, 0, 1)
    _errors.check_number("overshoot", self.overshoot, 0)


def check_threat(
  hardener: Hardener, threat: threats.Threat, model: models.Classifier | None = None
) -> None:
  """Raises `InputError` if the hardener cannot work under the threat."""
  try:
    fuzzing.check_threat(hardener.mutator, threat, model)
  except _errors.InputError as error:
    what = f"The hardener {hardener.name}" if hardener.name else "This hardener"
    raise _errors.InputError(f"{what} cannot be used. {error}") from error


def _keep_worst(
  objective: fuzzing.Objective, steps: int, step_size: float
) -> fuzzing.Mutator:
  """Each step keeps the highest of the parent, a fresh draw and a gradient step.

  Among a threat's few parameters, gradients alone stop at a local maximum (Engstrom et
  al., "Exploring the Landscape of Spatial Robustness", 2019).
  """
  _errors.check_number("step_size", step_size, 0)

  def step(parent: Observation, key: jax.Array) -> Observation:
    threat, origin, kept = parent.budget, parent.origin, parent.parameters
    options = [kept, threat.sample(key, origin)]
    if threats.is_differentiable(threat):
      move = fuzzing.direction(objective, parent, "steepest")
      options.append(threat.project(origin, threats.moved(kept, move, step_size)))
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *options)
    heights = jax.vmap(lambda p: objective(parent.replace(parameters=p)))(stacked)
    worst = jnp.where(jnp.isnan(heights), -jnp.inf, heights).argmax()
    return parent.replace(parameters=jax.tree.map(lambda a: a[worst], stacked))

  return fuzzing.Mutator(step, children=steps)


def corpus(
  budget: threats.Threat,
  *,
  beta: float = 1.5,
  steps: int | None = None,
  step_size: float | None = None,
  ramp: float = 0.1,
  overshoot: float | None = None,
) -> Hardener:
  """Keeps a mutant of each image, and moves it further up LIB at every visit.

  Mutants keep their progress between epochs, as in Zheng et al., "Efficient
  Adversarial Training with Transferable Adversarial Examples", 2020. Under a threat
  other than the ball, each step also tries a random change, so it needs no gradients.

  Args:
    budget: The threat to harden for. From a Linf eps of 0.2, short visits teach a model
      to mask its gradients, so the defaults in brackets hold.
    beta: The weight of the entropy in LIB. More favours clean accuracy.
    steps: The mutations in one visit; by default 2 (5).
    step_size: Of each, as a share of the limit; by default 0.5 (0.3).
    ramp: As in `Hardener`.
    overshoot: Likewise; by default 1.15 (1.3) for a ball. For another threat it is 1,
      since a change beyond its limit may not keep the label.

  Example:
    >>> repair.corpus(budget).overshoot, repair.corpus(threats.rotation()).overshoot
    (1.15, 1.0)
  """
  wide = threats.is_ball(budget) and budget.norm == "linf" and budget.eps >= 0.2
  steps = (5 if wide else 2) if steps is None else steps
  step_size = (0.3 if wide else 0.5) if step_size is None else step_size

  def objective(mutant: Observation) -> jax.Array:
    return kernels.lib(mutant.logits, mutant.target, beta)

  if threats.is_ball(budget):
    mutator = fuzzing.ascend(objective, steps=steps, step_size=step_size, jitter=0)
    usual = 1.3 if wide else 1.15
  else:
    mutator, usual = _keep_worst(objective, steps, step_size), 1.0
  overshoot = usual if overshoot is None else overshoot
  return Hardener(mutator, ramp=ramp, overshoot=overshoot, name="corpus")


def _log_odds(mutant: Observation) -> jax.Array:
  """Rises with the cross-entropy, but its gradient does not underflow."""
  return kernels.log_odds(mutant.logits, mutant.target)


def pgd(*, steps: int = 10) -> Hardener:
  """Adversarial training on projected gradient ascent from a random start.

  Madry et al., "Towards Deep Learning Models Resistant to Adversarial Attacks", 2018.

  Example:
    >>> repair.pgd(steps=7).mutator.children
    7
  """
  size = 2.5 / max(steps, 1)
  mutator = fuzzing.ascend(_log_odds, steps=steps, step_size=size, jitter=0)
  return Hardener(mutator, restart=1.0, learning_rate=3.2e-2, name="pgd")


def fast_fgsm(*, step_size: float = 1.25) -> Hardener:
  """One long step from a random start.

  Wong et al., "Fast is Better than Free: Revisiting Adversarial Training", 2020.

  Example:
    >>> repair.fast_fgsm().mutator.children
    1
  """
  mutator = fuzzing.ascend(_log_odds, steps=1, step_size=step_size, jitter=0)
  return Hardener(mutator, restart=1.0, learning_rate=3.2e-2, name="fast_fgsm")


def _divergence(clean: jax.Array, moved: jax.Array) -> jax.Array:
  log_p, log_q = jax.nn.log_softmax(clean), jax.nn.log_softmax(moved)
  return (jnp.exp(log_p) * (log_p - log_q)).sum(-1)


def trades(*, steps: int = 10, beta: float = 6.0) -> Hardener:
  """The clean cross-entropy plus `beta` times the worst KL divergence.

  Zhang et al., "Theoretically Principled Trade-off between Robustness and Accuracy",
  2019.

  Example:
    >>> repair.trades(steps=5, beta=3.0).mutator.children
    5
  """
  _errors.check_number("beta of trades", beta, 0)

  def objective(mutant: Observation) -> jax.Array:
    return _divergence(mutant.origin_logits, mutant.logits)

  def loss(clean: jax.Array, moved: jax.Array, labels: jax.Array) -> jax.Array:
    return kernels.cross_entropy(clean, labels) + beta * _divergence(clean, moved)

  size = 2.5 / max(steps, 1)
  mutator = fuzzing.ascend(objective, steps=steps, step_size=size, jitter=0)
  # It starts a little way off, since at the origin the divergence has no gradient.
  return Hardener(mutator, restart=0.02, loss=loss, name="trades")


def named_hardener(
  name: str, keywords: Mapping[str, Any], budget: threats.Threat
) -> Hardener:
  factories: dict[str, Callable[..., Hardener]] = {
    "corpus": functools.partial(corpus, budget),
    "pgd": pgd,
    "fast_fgsm": fast_fgsm,
    "trades": trades,
  }
  made = _plugins.Registry("hardener", Hardener, factories).build(name, keywords)
  return made if made.name else dataclasses.replace(made, name=name)
