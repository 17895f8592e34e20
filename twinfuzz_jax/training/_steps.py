"""The compiled training step: Adam on a mean loss."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from twinfuzz_jax import kernels, models
from twinfuzz_jax._runtime import _chunks
from twinfuzz_jax.training import _augment, _schedule

_ADAM = optax.scale_by_adam()
_MIN_ROWS_PER_DEVICE = 16  # Below this, summing gradients costs more than it saves.

Loss = Callable[[jax.Array, jax.Array], jax.Array]  # ([B, V, K], [B]) -> [B]


class State(NamedTuple):
  classifier: models.Classifier
  optimizer: Any

  @property
  def done(self) -> int:
    """The steps so far."""
    return int(self.optimizer.count)


class Batch(NamedTuple):
  images: Any  # [B, V, H, W, C]: the views of each example that the loss reads.
  labels: Any  # [B]
  weights: Any  # [B]: each row's share of the loss, zero for padding.


def start(classifier: models.Classifier) -> State:
  return State(classifier, jax.jit(_ADAM.init)(classifier.params))


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
  return kernels.cross_entropy(logits[:, 0], labels)


def mesh(classifier: models.Classifier, rows: int, chunk_size: int) -> Any:
  """The devices that share a training batch."""
  if classifier.state:  # An unsplit batch cannot be padded, so it must divide evenly.
    most = _chunks.mesh(rows // 8).size
    return _chunks.mesh(next(n for n in range(most, 0, -1) if rows % n == 0))
  return _chunks.mesh(rows // min(_MIN_ROWS_PER_DEVICE, chunk_size))


def _whole_gradient(
  loss: Loss, classifier: models.Classifier, batch: Batch, key: jax.Array, devices: Any
) -> tuple[Any, Any, Any]:
  """The loss, its gradient and the model's state, with statistics over all devices."""
  images = jax.lax.with_sharding_constraint(
    batch.images, jax.NamedSharding(devices, jax.P(_chunks.AXIS))
  )

  def total(params: Any) -> tuple[jax.Array, Any]:
    model = classifier.replace(params=params)
    outputs = model.apply(jax.lax.collapse(images, 0, 2), key=key)
    losses = loss(outputs.logits.reshape(*images.shape[:2], -1), batch.labels)
    return (losses * batch.weights).sum(), outputs.state

  with jax.sharding.use_abstract_mesh(devices.abstract_mesh):
    (value, state), gradient = jax.value_and_grad(total, has_aux=True)(
      classifier.params
    )
  return value, gradient, state


def _split_gradient(
  loss: Loss,
  classifier: models.Classifier,
  batch: Batch,
  key: jax.Array,
  devices: Any,
  chunk_size: int,
) -> tuple[Any, Any]:
  """The loss and gradient, summed over chunks and devices."""
  count = len(batch.labels)
  chunks = -(-count // (devices.size * chunk_size))
  size = -(-count // (devices.size * chunks))
  padded = devices.size * chunks * size

  def shape(a: jax.Array) -> jax.Array:
    a = a if padded == count else a[jnp.arange(padded) % count]
    return a.reshape(devices.size * chunks, size, *a.shape[1:])

  rows, keys = jax.tree.map(shape, (batch, jax.random.split(key, count)))
  real = jnp.arange(padded).reshape(rows.weights.shape) < count
  rows = rows._replace(weights=jnp.where(real, rows.weights, 0))

  def on_device(classifier: models.Classifier, rows: Batch, keys: jax.Array) -> Any:
    def total(params: Any, chunk: Batch, keys: jax.Array) -> jax.Array:
      # A key per row, so that dropout does not depend on the chunks.
      def logits(views: jax.Array, key: jax.Array) -> jax.Array:
        return classifier.replace(params=params).apply(views, key=key).logits

      losses = loss(jax.vmap(logits)(chunk.images, keys), chunk.labels)
      return (losses * chunk.weights).sum()

    def add(so_far: Any, chunk: Any) -> tuple[Any, None]:
      part = jax.value_and_grad(total)(classifier.params, *chunk)
      return jax.tree.map(jnp.add, so_far, part), None

    zero = (jnp.zeros(()), jax.tree.map(jnp.zeros_like, classifier.params))
    return jax.lax.psum(jax.lax.scan(add, zero, (rows, keys))[0], _chunks.AXIS)

  along = jax.P(_chunks.AXIS)
  return jax.shard_map(
    on_device,
    mesh=devices,
    in_specs=(jax.P(), along, along),
    out_specs=jax.P(),
    check_vma=False,
  )(classifier, rows, keys)


def update(
  state: State,
  batch: Batch,
  learning_rate: Any,
  key: jax.Array,
  chunk_size: int,
  loss: Loss = cross_entropy,
) -> tuple[State, jax.Array]:
  """One step of Adam, and the batch's loss."""
  classifier = state.classifier
  inputs = (
    loss,
    classifier,
    batch,
    key,
    mesh(classifier, len(batch.labels), chunk_size),
  )
  if classifier.state:  # Batch statistics need the whole batch in one piece.
    value, gradient, statistics = _whole_gradient(*inputs)
    classifier = classifier.replace(state=statistics)
  else:
    value, gradient = _split_gradient(*inputs, chunk_size)
  updates, optimizer = _ADAM.update(gradient, state.optimizer)
  params = optax.tree.add_scale(classifier.params, -learning_rate, updates)
  return State(classifier.replace(params=params), optimizer), value


def keys_of(call: _schedule.Call, i: jax.Array) -> tuple[jax.Array, jax.Array]:
  """For a call's step `i`, a key for each row and one for the model."""
  key = jax.random.fold_in(jax.random.key(call.seed), call.numbers[i])
  rows_key, key = jax.random.split(key)
  return jax.random.split(rows_key, call.rows.shape[1]), key


@functools.partial(
  jax.jit, static_argnames=("augment", "chunk_size"), donate_argnames="state"
)
def steps(
  state: State,
  call: _schedule.Call,
  images: jax.Array,
  labels: jax.Array,
  *,
  augment: tuple[str, ...],
  chunk_size: int,
) -> tuple[State, jax.Array]:
  """A call's updates, on a stack of batches; returns their summed loss too."""

  def one(i: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
    keys, key = keys_of(call, i)
    seen = jax.vmap(functools.partial(_augment.apply, augment))(keys, images[i])
    batch = Batch(seen[:, None], labels[i], call.weights[i])
    state, loss = update(carry[0], batch, call.rates[i], key, chunk_size)
    return state, carry[1] + loss

  end = jax.lax.fori_loop(0, call.taken, one, (state, jnp.zeros(())))
  return _chunks.on_every_host(end, mesh(state.classifier, labels.shape[1], chunk_size))
