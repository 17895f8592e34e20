"""Ways to train on fresh mutants: ours, and the published baselines."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors, _plugins, fuzzing, kernels, models, threats
from twinfuzz_jax.fuzzing import Observation
from twinfuzz_jax.repair import _sampling

_AT_LIMIT = 0.8  # Under several threats, the share of changes that are at the limit.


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
    ramp: The share of training over which the limit grows from zero. By default a
      tenth; for a ball, up to half of a short schedule.
    overshoot: Trains at this multiple of the limit.
    learning_rate: The default peak rate for up to 1,000 steps. Longer training does
      best at a lower one, so beyond that it falls with the square root of the steps.
    name: For messages.
    within_ball: Takes its place for a ball that is one of several threats.

  Example:
    >>> mutator = fuzzing.ascend(lambda child: child.fol, steps=2, step_size=0.5)
    >>> repair.Hardener(mutator, restart=1.0).overshoot
    1.0
  """

  mutator: fuzzing.Mutator
  _: dataclasses.KW_ONLY
  restart: float | None = None
  loss: Callable[[jax.Array, jax.Array, jax.Array], jax.Array] | None = None
  ramp: float | None = None
  overshoot: float = 1.0
  learning_rate: float = 1.6e-2
  name: str = ""
  within_ball: "Hardener | None" = None

  def __post_init__(self) -> None:
    _errors.check_number("ramp", self.ramp or 0, 0, 1)
    _errors.check_number("overshoot", self.overshoot, 0)


class Part(NamedTuple):
  """Every training step learns from one mutant of each part."""

  hardener: Hardener
  threat: threats.Threat


def check_threat(
  hardener: Hardener, threat: threats.Threat, model: models.Classifier | None = None
) -> None:
  """Raises `InputError` if the hardener cannot work under the threat."""
  try:
    for part in parts(hardener, threat):
      fuzzing.check_threat(part.hardener.mutator, part.threat, model)
  except _errors.InputError as error:
    what = f"The hardener {hardener.name}" if hardener.name else "This hardener"
    raise _errors.InputError(f"{what} cannot be used. {error}") from error


def parts(hardener: Hardener, threat: threats.Threat) -> list[Part]:
  """Each ball among several threats apart, after all the others together."""
  return [
    Part((threats.is_ball(each) and hardener.within_ball) or hardener, each)
    for each in threats.with_balls_apart(threat)
  ]


def is_wide(threat: threats.Threat) -> bool:
  """Whether it is a ball so large that training needs more care."""
  return bool(threats.is_ball(threat) and threat.norm == "linf" and threat.eps >= 0.2)


def with_ramp(hardener: Hardener, ramp: float) -> Hardener:
  """Where it has no ramp of its own, it gets this one."""
  of_ball = hardener.within_ball and with_ramp(hardener.within_ball, ramp)
  ramp = ramp if hardener.ramp is None else hardener.ramp
  return dataclasses.replace(hardener, ramp=ramp, within_ball=of_ball)


def _is_mixed(threat: threats.Threat) -> bool:
  """Whether it is several built-in threats as one."""
  return isinstance(threat, threats.AnyOf) and threats.is_built_in(threat)


def _overshoot(threat: threats.Threat) -> float:
  """Under a threat that is no ball. Each of several is met too seldom at its limit."""
  return 4 / 3 if _is_mixed(threat) else 1.0


def corpus(
  budget: threats.Threat,
  *,
  beta: float = 1.5,
  steps: int | None = None,
  step_size: float | None = None,
  ramp: float | None = None,
  overshoot: float | None = None,
) -> Hardener:
  """Keeps a mutant of each image, and moves it further up LIB at every visit.

  Mutants keep their progress between epochs, as in Zheng et al., "Efficient
  Adversarial Training with Transferable Adversarial Examples", 2020. Under a built-in
  threat, each of the `steps` is a random change instead. Under a user's, it is both.

  Args:
    budget: The threat to harden for. From a Linf eps of 0.2, short visits teach a model
      to mask its gradients, so the defaults in brackets hold.
    beta: The weight of the entropy in LIB. More favours clean accuracy.
    steps: The mutations in one visit; by default 2 (5).
    step_size: Of each, as a share of the limit; by default 0.5 (0.3).
    ramp: As in `Hardener`.
    overshoot: Likewise; by default 1.15 (1.3) for a ball. For another threat it is 1,
      since a change beyond its limit may not keep the label; for several built-in ones
      4/3, which from level 3 is level 4.

  Example:
    >>> repair.corpus(budget).overshoot, repair.corpus(threats.rotation()).overshoot
    (1.15, 1.0)
  """
  budget, *balls = threats.with_balls_apart(budget)
  settings = {"steps": steps, "step_size": step_size, "overshoot": overshoot}
  of_ball = corpus(balls[0], beta=beta, ramp=ramp, **settings) if balls else None  # type: ignore[arg-type]
  is_sampled = isinstance(budget, threats.BuiltIn | threats.AnyOf)
  if steps is None and is_sampled:
    steps = 1 if isinstance(budget, threats.AnyOf) else 4
  wide = is_wide(budget)
  steps = (5 if wide else 2) if steps is None else steps
  step_size = (0.3 if wide else 0.5) if step_size is None else step_size

  def objective(mutant: Observation) -> jax.Array:
    return kernels.lib(mutant.logits, mutant.target, beta)

  if threats.is_ball(budget):
    mutator = fuzzing.ascend(objective, steps=steps, step_size=step_size, jitter=0)
    usual = 1.3 if wide else 1.15
  elif is_sampled:
    names = budget.names if isinstance(budget, threats.AnyOf) else ()
    mutator = _sampling.hardest_draw(objective, steps, _AT_LIMIT * bool(names), names)
    usual = _overshoot(budget)
  else:
    mutator, usual = _sampling.hardest_step(objective, steps, step_size), 1.0
  overshoot = usual if overshoot is None else overshoot
  return Hardener(
    mutator, ramp=ramp, overshoot=overshoot, name="corpus", within_ball=of_ball
  )


def augment(
  budget: threats.Threat, *, at_limit: float = _AT_LIMIT, overshoot: float | None = None
) -> Hardener:
  """Random augmentation: a fresh change at each visit, with no pass through the model.

  Args:
    budget: The threat to harden for. A ball among several threats still gets `corpus`.
    at_limit: The share of changes that are as strong as the limit allows.
    overshoot: As in `corpus`.

  Example:
    >>> repair.augment(threats.rotation()).restart
    0.0
  """
  budget, *balls = threats.with_balls_apart(budget)
  return Hardener(
    _sampling.at_random(at_limit),
    restart=0.0,
    overshoot=_overshoot(budget) if overshoot is None else overshoot,
    name="augment",
    within_ball=corpus(balls[0]) if balls else None,
  )


def default_hardener(threat: threats.Threat) -> str:
  """Under several built-in threats, `augment` gains more in the same time."""
  first, *_ = threats.with_balls_apart(threat)
  return "augment" if _is_mixed(first) else "corpus"


def _log_odds(mutant: Observation) -> jax.Array:
  """Rises with the cross-entropy, but its gradient does not underflow."""
  return kernels.log_odds(mutant.logits, mutant.target)


def pgd(*, steps: int = 10, ramp: float | None = None) -> Hardener:
  """Adversarial training on projected gradient ascent from a random start.

  Madry et al., "Towards Deep Learning Models Resistant to Adversarial Attacks", 2018.

  Example:
    >>> repair.pgd(steps=7).mutator.children
    7
  """
  size = 2.5 / max(steps, 1)
  mutator = fuzzing.ascend(_log_odds, steps=steps, step_size=size, jitter=0)
  return Hardener(mutator, restart=1.0, ramp=ramp, learning_rate=3.2e-2, name="pgd")


def fast_fgsm(*, step_size: float = 1.25, ramp: float | None = None) -> Hardener:
  """One long step from a random start.

  Wong et al., "Fast is Better than Free: Revisiting Adversarial Training", 2020.

  Example:
    >>> repair.fast_fgsm().mutator.children
    1
  """
  mutator = fuzzing.ascend(_log_odds, steps=1, step_size=step_size, jitter=0)
  return Hardener(
    mutator, restart=1.0, ramp=ramp, learning_rate=3.2e-2, name="fast_fgsm"
  )


def _divergence(clean: jax.Array, moved: jax.Array) -> jax.Array:
  log_p, log_q = jax.nn.log_softmax(clean), jax.nn.log_softmax(moved)
  return (jnp.exp(log_p) * (log_p - log_q)).sum(-1)


def trades(
  *, steps: int = 10, beta: float = 6.0, ramp: float | None = None
) -> Hardener:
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
  return Hardener(mutator, restart=0.02, loss=loss, ramp=ramp, name="trades")


def named_hardener(
  name: str, keywords: Mapping[str, Any], budget: threats.Threat
) -> Hardener:
  factories: dict[str, Callable[..., Hardener]] = {
    "corpus": functools.partial(corpus, budget),
    "augment": functools.partial(augment, budget),
    "pgd": pgd,
    "fast_fgsm": fast_fgsm,
    "trades": trades,
  }
  made = _plugins.Registry("hardener", Hardener, factories).build(name, keywords)
  return made if made.name else dataclasses.replace(made, name=name)
