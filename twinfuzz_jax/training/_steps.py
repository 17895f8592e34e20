"""The compiled training step: Adam on the mean cross-entropy."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from twinfuzz_jax import kernels, models
from twinfuzz_jax.kernels import _chunks
from twinfuzz_jax.training import _augment

_ADAM = optax.scale_by_adam()
_MIN_ROWS_PER_DEVICE = 16  # Below this, summing gradients costs more than it saves.


class State(NamedTuple):
  classifier: models.Classifier
  optimizer: optax.OptState


class Batch(NamedTuple):
  images: Any  # [B, H, W, C]
  labels: Any  # [B]
  weights: Any  # [B]: each row's share of the loss, zero for padding.


def start(classifier: models.Classifier) -> State:
  return State(classifier, jax.jit(_ADAM.init)(classifier.params))


def _gradient(
  classifier: models.Classifier, batch: Batch, key: jax.Array
) -> tuple[Any, Any, Any]:
  """The weighted loss, its gradient, and the model's state after the pass."""

  def loss(params: Any) -> tuple[jax.Array, Any]:
    outputs = classifier.replace(params=params).apply(batch.images, key=key)
    losses = kernels.cross_entropy(outputs.logits, batch.labels)
    return (losses * batch.weights).sum(), outputs.state

  (value, state), gradient = jax.value_and_grad(loss, has_aux=True)(classifier.params)
  return value, gradient, state


def _split_gradient(
  classifier: models.Classifier, batch: Batch, key: jax.Array, chunk_size: int
) -> tuple[Any, Any]:
  """The loss and gradient, summed over chunks and devices."""
  count = len(batch.labels)
  mesh = _chunks.mesh(count // min(_MIN_ROWS_PER_DEVICE, chunk_size))
  chunks = -(-count // (mesh.size * chunk_size))
  size = -(-count // (mesh.size * chunks))
  keys = jax.random.split(key, count)

  def shape(a: jax.Array) -> jax.Array:
    padded = a[jnp.arange(mesh.size * chunks * size) % count]
    return padded.reshape(mesh.size * chunks, size, *a.shape[1:])

  rows, keys = jax.tree.map(shape, (batch, keys))
  real = jnp.arange(rows.weights.size).reshape(rows.weights.shape) < count
  rows = rows._replace(weights=jnp.where(real, rows.weights, 0))

  def on_device(classifier: models.Classifier, rows: Batch, keys: jax.Array) -> Any:
    def loss(params: Any, chunk: Batch, keys: jax.Array) -> jax.Array:
      # A key per row, so that dropout does not depend on the chunks.
      def logits(image: jax.Array, key: jax.Array) -> jax.Array:
        return classifier.replace(params=params).apply(image[None], key=key).logits[0]

      losses = kernels.cross_entropy(jax.vmap(logits)(chunk.images, keys), chunk.labels)
      return (losses * chunk.weights).sum()

    def add(total: Any, chunk: Any) -> tuple[Any, None]:
      part = jax.value_and_grad(loss)(classifier.params, *chunk)
      return jax.tree.map(jnp.add, total, part), None

    zero = (jnp.zeros(()), jax.tree.map(jnp.zeros_like, classifier.params))
    return jax.lax.psum(jax.lax.scan(add, zero, (rows, keys))[0], _chunks.AXIS)

  along = jax.P(_chunks.AXIS)
  return jax.shard_map(
    on_device,
    mesh=mesh,
    in_specs=(jax.P(), along, along),
    out_specs=jax.P(),
    check_vma=False,
  )(classifier, rows, keys)


def step(
  state: State,
  batch: Batch,
  learning_rate: jax.Array,
  key: jax.Array,
  *,
  augment: tuple[str, ...],
  chunk_size: int,
) -> tuple[State, jax.Array]:
  """One update, and the batch's loss."""
  classifier = state.classifier
  augment_key, key = jax.random.split(key)
  keys = jax.random.split(augment_key, len(batch.labels))
  images = jax.vmap(functools.partial(_augment.apply, augment))(keys, batch.images)
  batch = batch._replace(images=images)
  if classifier.state:  # Batch statistics need the whole batch in one piece.
    loss, gradient, statistics = _gradient(classifier, batch, key)
    classifier = classifier.replace(state=statistics)
  else:
    loss, gradient = _split_gradient(classifier, batch, key, chunk_size)
  updates, optimizer = _ADAM.update(gradient, state.optimizer)
  params = optax.tree.add_scale(classifier.params, -learning_rate, updates)
  return State(classifier.replace(params=params), optimizer), loss


@functools.partial(jax.jit, static_argnames=("augment", "chunk_size"))
def steps(
  state: State,
  batches: Batch,
  learning_rates: jax.Array,
  numbers: jax.Array,
  count: jax.Array,
  seed: jax.Array,
  **settings: Any,
) -> tuple[State, jax.Array]:
  """Updates on the first `count` of a stack of batches; returns their summed loss."""

  def one(i: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
    key = jax.random.fold_in(jax.random.key(seed), numbers[i])
    batch = jax.tree.map(lambda a: a[i], batches)
    state, loss = step(carry[0], batch, learning_rates[i], key, **settings)
    return state, carry[1] + loss

  return jax.lax.fori_loop(0, count, one, (state, jnp.zeros(())))
