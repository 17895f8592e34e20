"""Rankings by the model's outputs and gradients, and RobOT's two selectors."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from twinfuzz_jax import _errors, kernels, models, threats
from twinfuzz_jax._runtime import _chunks
from twinfuzz_jax.selection._pool import Pool, Ranking, map_inputs


def random(pool: Pool) -> Ranking:
  """A random order, to compare the other methods with.

  Example:
    >>> ranking = selection.random(selection.Pool(split, model))
    >>> ranking.order.shape
    (32,)
  """
  return Ranking.of_order(
    np.random.default_rng(pool.seed).permutation(len(pool.inputs))
  )


def _logits_of(classifier: models.Classifier, image: jax.Array) -> jax.Array:
  return classifier(image)


def deepgini(pool: Pool) -> Ranking:
  """The impurity of the softmax, `1 - sum(P**2)`.

  Feng et al., "DeepGini: Prioritizing Massive Tests to Enhance the Robustness of Deep
  Neural Networks", 2020.

  Example:
    >>> ranking = selection.deepgini(selection.Pool(split, model))
    >>> ranking.order.shape
    (32,)
  """
  p = special.softmax(map_inputs(_logits_of, pool, pool.inputs).astype(float), 1)
  # Written as products of pairs, since confident inputs would all round to zero.
  p.sort(1)
  return Ranking(2 * (p[:, 1:] * p[:, :-1].cumsum(1)).sum(1))


def loss(pool: Pool) -> Ranking:
  """RobOT's zero-order loss: the cross-entropy against the label.

  Wang et al., "RobOT: Robustness-Oriented Testing for Deep Learning Systems", 2021.

  Example:
    >>> ranking = selection.loss(selection.Pool(split, model))
    >>> ranking.order.shape
    (32,)
  """
  labels = jnp.asarray(pool.labels)
  logits = map_inputs(_logits_of, pool, pool.inputs)
  return Ranking(np.asarray(kernels.cross_entropy(logits, labels), float))


def _fol_of(
  shared: tuple[models.Classifier, kernels.Budget],
  row: tuple[jax.Array, jax.Array, jax.Array],
) -> jax.Array:
  (classifier, budget), (image, label, origin) = shared, row
  inside = kernels.distance(image, origin, "linf") <= budget.eps + 1e-5
  origin = jnp.where(inside, origin, image)
  return kernels.fol(
    classifier, image, label, norm=budget.norm, eps=budget.eps, origins=origin
  )


def _ball_of(pool: Pool, norm: str | None) -> kernels.Budget:
  threat = pool.budget
  if threat is None:
    threat = kernels.Budget.default(pool.inputs.image_shape)
  if threats.is_ball(threat):
    return kernels.Budget(threat.eps, norm or threat.norm)
  if norm != "l2":
    raise _errors.InputError(
      f"FOL is defined within a norm's ball, not under the threat "
      f"{threats.name_of(threat)}. To rank by the length of the gradient, which needs "
      "no ball, set the method's `norm='l2'`."
    )
  return kernels.Budget(1.0, "l2")


def fol(pool: Pool, *, norm: str | None = None) -> Ranking:
  """RobOT's first-order loss against the label.

  Wang et al., "RobOT: Robustness-Oriented Testing for Deep Learning Systems", 2021.

  Args:
    pool: An input with no origin, or beyond eps of it, is the centre of its own ball.
    norm: "linf" or "l2"; by default the budget's. Under a threat that is no ball, only
      "l2" has a meaning: the length of the gradient.

  Example:
    >>> ranking = selection.fol(selection.Pool(split, model), norm="l2")
  """
  model, inputs, labels = pool.classifier, pool.inputs, pool.labels
  origins = pool.origins or inputs
  values = _chunks.map_blocks(
    _fol_of,
    (model, _ball_of(pool, norm)),
    lambda part: (inputs.take(part), labels[part], origins.take(part)),
    len(inputs),
    pool.chunk_size or model.chunk_size,
    "FOL",
  )
  return Ranking(values.astype(float))


def _scored(pool: Pool, score: str, norm: str | None) -> Ranking:
  if score not in ("fol", "loss"):
    raise _errors.unknown("score", score, ("fol", "loss"))
  return fol(pool, norm=norm) if score == "fol" else loss(pool)


def both_ends(order: np.ndarray) -> np.ndarray:
  return np.stack([order, order[::-1]], 1).ravel()[: len(order)]


def be_st(pool: Pool, *, score: str = "fol", norm: str | None = None) -> Ranking:
  """RobOT's bi-end strategy: the highest and the lowest scores in turn.

  Wang et al., "RobOT: Robustness-Oriented Testing for Deep Learning Systems", 2021.

  Args:
    pool: The cases.
    score: "fol", or the zero-order "loss".
    norm: As in `fol`.

  Example:
    >>> ranking = selection.be_st(selection.Pool(split, model), score="loss")
    >>> ranking.order.shape
    (32,)
  """
  return Ranking.of_order(both_ends(_scored(pool, score, norm).order))


def in_turns(values: np.ndarray, sections: int, seed: int) -> np.ndarray:
  """A random row from each range of values in turn, skipping ranges that run out."""
  shuffled = np.random.default_rng(seed).permutation(len(values))
  values = np.nan_to_num(values[shuffled], posinf=0)
  ranges = np.digitize(values, np.histogram_bin_edges(values, sections)[1:-1])
  grouped = np.argsort(ranges, kind="stable")
  turn = np.arange(len(values)) - np.searchsorted(ranges[grouped], ranges[grouped])
  return shuffled[grouped[np.lexsort((grouped, turn))]]


def km_st(
  pool: Pool, *, sections: int = 10, score: str = "fol", norm: str | None = None
) -> Ranking:
  """RobOT's k-multisection strategy: equally many from ranges of equal width.

  Wang et al., "RobOT: Robustness-Oriented Testing for Deep Learning Systems", 2021.

  Args:
    pool: The cases.
    sections: The number of ranges.
    score: "fol", or the zero-order "loss".
    norm: As in `fol`.

  Example:
    >>> ranking = selection.km_st(selection.Pool(split, model), score="loss")
    >>> ranking.order.shape
    (32,)
  """
  _errors.check_number("sections of km_st", sections, 1, 10**6, whole=True)
  values = _scored(pool, score, norm).scores
  return Ranking.of_order(in_turns(values, sections, pool.seed))
