"""Per-example scores of logits `[..., K]` against integer labels `[...]`."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp

from twinfuzz_jax.kernels import _budget


def _split(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
  """The label's logit, and the logits with that one at minus infinity."""
  logits, labels = jnp.asarray(logits), jnp.asarray(labels)
  chex.assert_type([logits, labels], [float, int])
  chex.assert_shape(labels, logits.shape[:-1])
  own = labels[..., None] == jnp.arange(logits.shape[-1])
  return jnp.where(own, logits, 0).sum(-1), jnp.where(own, -jnp.inf, logits)


def log_odds(logits: jax.Array, labels: jax.Array) -> jax.Array:
  """`log((1 - P[label]) / P[label])`.

  Its gradient points exactly where the cross-entropy's does, but does not
  underflow on a confident model, which would pass for robustness.
  """
  own, others = _split(logits, labels)
  return jax.nn.logsumexp(others, axis=-1) - own


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
  """`-log P[label]`, with its gradient accurate even when `P[label]` rounds to 1."""
  return -jax.nn.log_sigmoid(-log_odds(logits, labels))


def margin(logits: jax.Array, labels: jax.Array) -> jax.Array:
  """The best other logit minus the label's: positive when misclassified."""
  own, others = _split(logits, labels)
  return others.max(-1) - own


def top_class(logits: jax.Array) -> jax.Array:
  """The predicted class; -1, which matches no label, if a logit is not finite."""
  return jnp.where(jnp.isfinite(logits).all(-1), logits.argmax(-1), -1)


def slack(logits: jax.Array) -> jax.Array:
  """The margin under which rounding could change the class."""
  return 1e-4 * jnp.maximum(abs(logits.max(-1)), 1)


def entropy(logits: jax.Array) -> jax.Array:
  """The entropy of the softmax, in nats."""
  chex.assert_type(logits, float)
  log_p = jax.nn.log_softmax(logits)
  return -(jnp.exp(log_p) * log_p).sum(-1)


def lib(logits: jax.Array, labels: jax.Array, beta: float = 10.0) -> jax.Array:
  """TwinFuzz's information bottleneck (Eq. 4): `beta * entropy + cross-entropy`.

  Dai et al., "TwinFuzz: Dual-Model Fuzzing for Robustness Generalization in Deep
  Learning", 2026.

  Example:
    >>> round(float(lib(jnp.zeros(2), 0, beta=1.0)), 3)  # Twice log(2).
    1.386
  """
  return beta * entropy(logits) + cross_entropy(logits, labels)


def fol(
  classifier: Callable[[jax.Array], jax.Array],
  images: jax.Array,
  labels: jax.Array,
  *,
  norm: str = "l2",
  eps: float | jax.Array = 1.0,
  origins: jax.Array | None = None,
) -> jax.Array:
  """RobOT's first-order loss, from the cross-entropy's input gradient `g`.

  Wang et al., "RobOT: Robustness-Oriented Testing for Deep Learning Systems", 2021.
  Differentiable, also where `g` is zero.

  Args:
    classifier: Maps images to logits, each image on its own.
    images: `[B, H, W, C]` or `[H, W, C]`.
    labels: `[B]` or `[]`.
    norm: "l2" for `eps * |g|_2`; "linf" for `eps * |g|_1 - <images - origins, g>`.
    eps: The ball's radius.
    origins: The ball's centres, for "linf"; by default the images.

  Example:
    >>> fol(model, split.images[:2], split.labels[:2]).shape
    (2,)
  """
  _budget.check_images(images)
  _budget.check_norm(norm)
  g = jax.grad(lambda x: cross_entropy(classifier(x), labels).sum())(images)
  if norm == "l2":
    return eps * _budget.length(g, "l2")
  offset = 0.0 if origins is None else images - origins
  return (eps * jnp.abs(g) - offset * g).sum(_budget.PIXELS)
