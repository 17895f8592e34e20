"""Ways to train on fresh mutants: ours, and the published baselines."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors, _plugins, fuzzing, kernels
from twinfuzz_jax.fuzzing import Observation


@dataclasses.dataclass(frozen=True, eq=False)
class Hardener:
  """How a training image becomes a mutant, and what is learnt from that.

  Attributes:
    mutator: It sees the live model, the true label as `target`, and the origin's logits
      as `seed_state`; nothing is prepared for it.
    restart: None goes on from the image's last mutant. A number starts each visit
      afresh, at a uniform point within this share of eps.
    loss: (origin's logits, mutant's logits, labels) -> [B]; by default the mutant's
      cross-entropy.
    ramp: The share of training over which eps grows from zero.
    overshoot: Trains at this multiple of eps.
    learning_rate: The default peak rate for up to 1,000 steps. Longer training does
      best at a lower one, so beyond that it falls with the square root of the steps.
  """

  mutator: fuzzing.Mutator
  _: dataclasses.KW_ONLY
  restart: float | None = None
  loss: Callable[[jax.Array, jax.Array, jax.Array], jax.Array] | None = None
  ramp: float = 0.1
  overshoot: float = 1.0
  learning_rate: float = 1.6e-2

  def __post_init__(self) -> None:
    _errors.check_number("ramp", self.ramp, 0, 1)
    _errors.check_number("overshoot", self.overshoot, 0)


def corpus(
  budget: kernels.Budget,
  *,
  beta: float = 1.5,
  steps: int | None = None,
  step_size: float | None = None,
  ramp: float = 0.1,
  overshoot: float | None = None,
) -> Hardener:
  """Keeps a mutant of each image, and moves it further up LIB at every visit.

  Args:
    budget: The one to harden for. From a Linf eps of 0.2, short visits teach a model
      to mask its gradients, so the defaults in brackets hold.
    beta: The weight of the entropy in LIB. More favours clean accuracy.
    steps: The mutations in one visit; by default 2 (5).
    step_size: Of each, as a share of eps; by default 0.5 (0.3).
    ramp: As in `Hardener`.
    overshoot: Likewise; by default 1.15 (1.3).
  """
  wide = budget.norm == "linf" and budget.eps >= 0.2
  steps = (5 if wide else 2) if steps is None else steps
  step_size = (0.3 if wide else 0.5) if step_size is None else step_size
  overshoot = (1.3 if wide else 1.15) if overshoot is None else overshoot

  def objective(seen: Observation) -> jax.Array:
    return kernels.lib(seen.logits, seen.target, beta)

  mutator = fuzzing.ascend(objective, steps=steps, step_size=step_size, jitter=0)
  return Hardener(mutator, ramp=ramp, overshoot=overshoot)


def _cross_entropy(seen: Observation) -> jax.Array:
  return kernels.log_odds(seen.logits, seen.target)


def pgd(*, steps: int = 10) -> Hardener:
  """Adversarial training (Madry et al., 2018)."""
  size = 2.5 / max(steps, 1)
  mutator = fuzzing.ascend(_cross_entropy, steps=steps, step_size=size, jitter=0)
  return Hardener(mutator, restart=1.0, learning_rate=3.2e-2)


def fast_fgsm(*, step_size: float = 1.25) -> Hardener:
  """One long step from a uniform start (Wong et al., 2020)."""
  mutator = fuzzing.ascend(_cross_entropy, steps=1, step_size=step_size, jitter=0)
  return Hardener(mutator, restart=1.0, learning_rate=3.2e-2)


def _divergence(clean: jax.Array, moved: jax.Array) -> jax.Array:
  log_p, log_q = jax.nn.log_softmax(clean), jax.nn.log_softmax(moved)
  return (jnp.exp(log_p) * (log_p - log_q)).sum(-1)


def trades(*, steps: int = 10, beta: float = 6.0) -> Hardener:
  """The clean cross-entropy plus `beta` times the worst KL (Zhang et al., 2019)."""
  _errors.check_number("beta of trades", beta, 0)

  def objective(seen: Observation) -> jax.Array:
    return _divergence(seen.seed_state, seen.logits)

  def loss(clean: jax.Array, moved: jax.Array, labels: jax.Array) -> jax.Array:
    return kernels.cross_entropy(clean, labels) + beta * _divergence(clean, moved)

  size = 2.5 / max(steps, 1)
  mutator = fuzzing.ascend(objective, steps=steps, step_size=size, jitter=0)
  # At the origin itself the divergence has no gradient.
  return Hardener(mutator, restart=0.02, loss=loss)


def named(name: str, keywords: Mapping[str, Any], budget: kernels.Budget) -> Hardener:
  factories: dict[str, Callable[..., Hardener]] = {
    "corpus": functools.partial(corpus, budget),
    **{each.__name__: each for each in (pgd, fast_fgsm, trades)},
  }
  return _plugins.Registry("hardener", Hardener, factories).build(name, keywords)
