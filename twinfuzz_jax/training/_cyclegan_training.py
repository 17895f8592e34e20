"""Trains a CycleGAN between two halves of a data set, or two of its classes."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from twinfuzz_jax import _errors, data
from twinfuzz_jax._runtime import _chunks, _resume
from twinfuzz_jax.training import _loop
from twinfuzz_jax.training._cyclegan import CycleGAN, Discriminator, Generator, Weights

_ADAM = optax.scale_by_adam(b1=0.5)
_CYCLE, _IDENTITY = 10.0, 1.0  # The weights of those two losses.

Networks = tuple[Weights, ...]  # The generators, and the discriminators.
State = tuple[Networks, optax.ScaleByAdamState]


@dataclasses.dataclass(frozen=True)
class CycleGANRecipe:
  steps: int
  batch_size: int
  learning_rate: float
  # The repr names checkpoints, so it must stay as it was without this.
  classes: Sequence[int] | None = dataclasses.field(default=None, repr=False)

  def __post_init__(self) -> None:
    _errors.check_number("gan_steps", self.steps, 1, whole=True)
    _errors.check_number("gan_batch_size", self.batch_size, 1, whole=True)
    _errors.check_number("gan_learning_rate", self.learning_rate, 0)
    if (pair := self.classes) is not None:
      if not isinstance(pair, list | tuple) or len(pair) != 2 or pair[0] == pair[1]:
        raise _errors.InputError(
          f"gan_classes must be the numbers of two classes, such as [3, 8], not {pair}."
        )
      for number in pair:
        _errors.check_number("Each of gan_classes", number, 0, whole=True)


def halves(split: data.Split, seed: int) -> tuple[np.ndarray, np.ndarray]:
  order = np.random.default_rng(seed).permutation(len(split))
  if split.labels is not None:
    order = order[np.argsort(split.labels[order], kind="stable")]
  return order[::2], order[min(1, len(order) - 1) :: 2]


def domains_of(
  split: data.Split, classes: Sequence[int] | None, seed: int
) -> Sequence[np.ndarray]:
  """The rows of the two domains."""
  if classes is None:
    return halves(split, seed)
  domains = [np.flatnonzero(split.require_labels() == number) for number in classes]
  for number, rows in zip(classes, domains, strict=True):
    if not len(rows):
      raise _errors.InputError(f"gan_classes names class {number}, which has no image.")
  return domains


def losses(
  gan: CycleGAN, weights: Networks, source: jax.Array, target: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
  """One direction's generator and discriminator loss, and its cycle error.

  Each loss reaches only its own network's weights, so one gradient serves both.
  """
  generate = functools.partial(gan.run, Generator, weights[0])
  fake, same = jnp.split(generate(0, jnp.concatenate([source, target])), 2)
  cycle, identity = abs(generate(1, fake) - source).mean(), abs(same - target).mean()
  fooled = gan.run(Discriminator, jax.lax.stop_gradient(weights[1]), 0, fake)
  judged = jnp.concatenate([target, jax.lax.stop_gradient(fake)])
  real, made = jnp.split(gan.run(Discriminator, weights[1], 0, judged), 2)
  generator = jnp.square(fooled - 1).mean() + _CYCLE * cycle + _IDENTITY * identity
  return generator, jnp.square(real - 1).mean() + jnp.square(made).mean(), cycle


@functools.partial(jax.jit, static_argnums=0)
def _step(
  gan: CycleGAN, state: State, images: jax.Array, rate: jax.Array
) -> tuple[State, _loop.Report]:
  """One update of all four networks, on `[2, B, H, W, C]` images of the two domains."""
  weights, moments = state
  images = jax.vmap(jax.vmap(gan.prepare))(images)

  def direction(
    shared: tuple[Networks, jax.Array], backwards: jax.Array
  ) -> tuple[Networks, jax.Array]:
    def total(weights: Networks) -> tuple[jax.Array, jax.Array]:
      weights, (source, target) = jax.tree.map(
        lambda a: jnp.where(backwards, a[::-1], a), (weights, shared[1])
      )
      generator, discriminator, cycle = losses(gan, weights, source, target)
      return generator + discriminator, cycle

    return jax.grad(total, has_aux=True)(shared[0])

  # The two directions share no pass, so each can have a device.
  both = _chunks.map_rows(
    direction, (weights, images), jnp.arange(2), jnp.ones(2, bool), 1
  )
  gradient, cycle = jax.tree.map(lambda a: a.sum(0), both)
  updates, moments = _ADAM.update(gradient, moments)
  state = (optax.tree.add_scale(weights, -rate, updates), moments)
  # The mean of the two directions, in pixels of [0, 1] instead of [-1, 1].
  report = _loop.Report(state[1].count, cycle / 4, jnp.isfinite(cycle))
  return _chunks.replicated((state, report), _chunks.mesh(2))


def train_cyclegan(
  gan: CycleGAN, split: data.Split, recipe: CycleGANRecipe, seed: int
) -> Weights:
  """The two generators. The rate falls to zero over the second half."""
  channels, domains = split.image_shape[2], domains_of(split, recipe.classes, seed)
  weights = tuple(gan.init(kind, channels, seed) for kind in (Generator, Discriminator))
  devices = _chunks.mesh(2)

  def inputs() -> list[str]:
    # Checkpoints are named after this text, which has the class's name as "Recipe".
    named = [repr(recipe).removeprefix("CycleGAN"), split.fingerprint()]
    return [*named, *map(str, recipe.classes or ())]

  def batch(number: int) -> tuple[jax.Array, jax.Array]:
    rng = np.random.default_rng([seed, number])
    rows = np.stack([rng.choice(domain, recipe.batch_size) for domain in domains])
    rate = np.float32(recipe.learning_rate * min(2 - 2 * number / recipe.steps, 1))
    return _chunks.put((split.take(rows), rate), devices)

  with _resume.loop("CycleGAN", weights, inputs=inputs) as slot:
    state = slot.restore((weights, _ADAM.init(weights)))
    done = int(state[1].count)
    for state in _loop.run(  # noqa: B020
      lambda state, inputs: _step(gan, state, *inputs),
      state,
      map(batch, range(done, recipe.steps)),
      devices,
      description="CycleGAN",
      loss_name="cycle_error",
      done=done,
      total=recipe.steps,
      diverged=lambda _: _errors.InputError(
        "The CycleGAN's loss stopped being finite. The likely cause is too high a "
        f"value of the fuzzer's `gan_learning_rate={recipe.learning_rate:g}`."
      ),
    ):
      slot.offer(state)
  return jax.device_get(state[0][0])
