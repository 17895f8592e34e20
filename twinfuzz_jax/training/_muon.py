"""Muon: momentum whose every direction is given about the same length.

Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024. Steps
are scaled to suit Adam's rates, as in Liu et al., "Muon is Scalable for LLM Training",
2025. `optax.contrib` has a version too, but with no stable interface or state.
"""

import math

import jax
import jax.numpy as jnp
import optax

Arrays = dict[str, jax.Array]

# Five rounds of a s + b s^3 + c s^5 take each singular value s to between 0.7 and 1.2.
_POLYNOMIAL, _ROUNDS = (3.4445, -4.775, 2.0315), 5
_ADAM_RMS = 0.2  # The typical size of an entry of Adam's step.
_NARROW = 10  # A matrix with a side this short, such as a small head, is left to Adam.


def _matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
  """Filters lie on the first axis in PyTorch and on the last in Keras and Flax."""
  size = math.prod(shape)
  if len(shape) < 2 or not size:
    return 1, size
  return max((shape[0], size // shape[0]), (size // shape[-1], shape[-1]), key=min)


def orthogonalised(update: jax.Array) -> jax.Array:
  """The update with its singular values evened out, by Newton-Schulz iteration."""
  matrix = update.reshape(_matrix_shape(update.shape))
  is_tall = matrix.shape[0] > matrix.shape[1]
  x = matrix.T if is_tall else matrix  # So that the square products are the small ones.
  x /= jnp.linalg.norm(x) + 1e-7
  a, b, c = _POLYNOMIAL
  for _ in range(_ROUNDS):
    gram = x @ x.T
    x = a * x + (b * gram + c * gram @ gram) @ x
  x *= _ADAM_RMS * math.sqrt(max(x.shape))
  return (x.T if is_tall else x).reshape(update.shape)


def scale_by_muon(momentum: float) -> optax.GradientTransformation:
  """Muon for the matrices and kernels, and Adam for all other weights."""

  def labels(params: Arrays) -> dict[str, str]:
    return {
      name: "muon" if min(_matrix_shape(array.shape)) > _NARROW else "adam"
      for name, array in params.items()
    }

  muon = optax.chain(
    optax.trace(momentum, nesterov=True),
    optax.stateless_with_tree_map(lambda update, _: orthogonalised(update)),
  )
  return optax.partition({"muon": muon, "adam": optax.scale_by_adam()}, labels)
