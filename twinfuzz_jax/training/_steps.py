"""The compiled training step: one update on a mean loss."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from twinfuzz_jax import kernels, models
from twinfuzz_jax._runtime import _chunks, _devices
from twinfuzz_jax.training import _augment, _loop, _optimizers, _schedule

Arrays = dict[str, jax.Array]
Gradient = tuple[jax.Array, Arrays]  # A loss, and its gradient.
Loss = Callable[[jax.Array, jax.Array], jax.Array]  # ([B, V, K], [B]) -> [B]


class State(NamedTuple):
  classifier: models.Classifier
  optimizer: _optimizers.State

  @property
  def done(self) -> int:
    """The steps so far."""
    return int(jax.device_get(self.optimizer.count))


class Batch(NamedTuple):
  images: jax.Array  # [B, V, H, W, C]: the views of each example that the loss reads.
  labels: jax.Array  # [B]
  weights: jax.Array  # [B]: each row's share of the loss, zero for padding.


def initial_state(
  classifier: models.Classifier, optimizer: _optimizers.Optimizer | None = None
) -> State:
  return State(classifier, _optimizers.init(optimizer, classifier.params))


def first_view_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
  """The cross-entropy of each example's first view."""
  return kernels.cross_entropy(logits[:, 0], labels)


def mesh(classifier: models.Classifier, rows: int, chunk_size: int) -> Mesh:
  """The devices that share a training batch."""
  policy = _devices.policy()
  if classifier.state:  # Padding would change the statistics, so share rows evenly.
    most = _chunks.mesh(rows // policy.min_batch_norm_rows).size
    return _chunks.mesh(next(n for n in range(most, 0, -1) if rows % n == 0))
  return _chunks.mesh(rows // min(policy.min_training_rows, chunk_size))


def _whole_gradient(
  loss: Loss, classifier: models.Classifier, batch: Batch, key: jax.Array, devices: Mesh
) -> tuple[jax.Array, Arrays, Arrays]:
  """The loss, its gradient and the model's state, with statistics over all devices."""
  images = jax.lax.with_sharding_constraint(
    batch.images, jax.NamedSharding(devices, jax.P(_chunks.AXIS))
  )

  def total(params: Arrays) -> tuple[jax.Array, Arrays]:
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
  devices: Mesh,
  chunk_size: int,
) -> Gradient:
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

  def on_device(
    classifier: models.Classifier, rows: Batch, keys: jax.Array
  ) -> Gradient:
    def total(params: Arrays, chunk: Batch, keys: jax.Array) -> jax.Array:
      # A key per row, so that dropout does not depend on the chunks.
      def logits(views: jax.Array, key: jax.Array) -> jax.Array:
        return classifier.replace(params=params).apply(views, key=key).logits

      losses = loss(jax.vmap(logits)(chunk.images, keys), chunk.labels)
      return (losses * chunk.weights).sum()

    def add(so_far: Gradient, chunk: tuple[Batch, jax.Array]) -> tuple[Gradient, None]:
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
  learning_rate: jax.Array,
  key: jax.Array,
  chunk_size: int,
  loss: Loss = first_view_loss,
  optimizer: _optimizers.Optimizer | None = None,
) -> tuple[State, jax.Array]:
  """One step of the optimiser, and the batch's loss."""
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
  params, moments = _optimizers.update(
    optimizer, state.optimizer, classifier.params, gradient, learning_rate, value
  )
  return State(classifier.replace(params=params), moments), value


def step_keys(call: _schedule.Call, i: jax.Array) -> tuple[jax.Array, jax.Array]:
  """For a call's step `i`, a key for each row and one for the model."""
  key = jax.random.fold_in(jax.random.key(call.seed), call.numbers[i])
  rows_key, key = jax.random.split(key)
  return jax.random.split(rows_key, call.rows.shape[1]), key


def report(state: State, call: _schedule.Call, summed_loss: jax.Array) -> _loop.Report:
  arrays = (summed_loss, *state.classifier.params.values())
  finite = jnp.stack([jnp.isfinite(a).all() for a in arrays]).all()
  return _loop.Report(state.optimizer.count, summed_loss / call.taken, finite)


# The state is not donated: its weights are the last good ones if this call diverges.
@functools.partial(jax.jit, static_argnames=("augment", "chunk_size", "optimizer"))
def steps(
  state: State,
  call: _schedule.Call,
  images: jax.Array,
  labels: jax.Array,
  *,
  augment: tuple[str, ...],
  chunk_size: int,
  optimizer: _optimizers.Optimizer | None = None,
) -> tuple[State, _loop.Report]:
  """A call's updates, on a stack of batches."""

  def one(i: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
    keys, key = step_keys(call, i)
    views = jax.vmap(functools.partial(_augment.augment, augment))(keys, images[i])
    batch = Batch(views[:, None], labels[i], call.weights[i])
    state, loss = update(
      carry[0], batch, call.rates[i], key, chunk_size, optimizer=optimizer
    )
    return state, carry[1] + loss

  state, loss = jax.lax.fori_loop(0, call.taken, one, (state, jnp.zeros(())))
  devices = mesh(state.classifier, labels.shape[1], chunk_size)
  return _chunks.replicated((state, report(state, call, loss)), devices)
