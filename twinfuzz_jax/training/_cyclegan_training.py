"""Trains a CycleGAN between two class-balanced halves of a data set."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from twinfuzz_jax import _errors, data
from twinfuzz_jax._runtime import _chunks, _progress, _resume
from twinfuzz_jax.training._cyclegan import CycleGAN, Discriminator, Generator, Weights

_ADAM = optax.scale_by_adam(b1=0.5)
_CYCLE, _IDENTITY = 10.0, 1.0


@dataclasses.dataclass(frozen=True)
class Recipe:
  steps: int
  batch_size: int
  learning_rate: float

  def __post_init__(self) -> None:
    _errors.check_number("gan_steps", self.steps, 1, whole=True)
    _errors.check_number("gan_batch_size", self.batch_size, 1, whole=True)
    _errors.check_number("gan_learning_rate", self.learning_rate, 0)


def halves(split: data.Split, seed: int) -> tuple[np.ndarray, np.ndarray]:
  order = np.random.default_rng(seed).permutation(len(split))
  if split.labels is not None:
    order = order[np.argsort(split.labels[order], kind="stable")]
  return order[::2], order[min(1, len(order) - 1) :: 2]


def losses(gan: CycleGAN, weights: Any, source: jax.Array, target: jax.Array) -> Any:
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
  gan: CycleGAN, weights: Any, moments: Any, images: jax.Array, rate: Any
) -> Any:
  """One update of all four networks, on `[2, B, H, W, C]` images of the two domains."""
  images = jax.vmap(jax.vmap(gan.inside))(images)

  def direction(shared: Any, which: jax.Array) -> Any:
    def total(weights: Any) -> Any:
      turned = jax.tree.map(
        lambda a: jnp.where(which, a[::-1], a), (weights, shared[1])
      )
      generator, discriminator, cycle = losses(gan, turned[0], *turned[1])
      return generator + discriminator, cycle

    return jax.grad(total, has_aux=True)(shared[0])

  # The two directions share no pass, so each can have a device.
  both = _chunks.map_rows(
    direction, (weights, images), jnp.arange(2), jnp.ones(2, bool), 1
  )
  gradient, cycle = jax.tree.map(lambda a: a.sum(0), both)
  updates, moments = _ADAM.update(gradient, moments)
  return optax.tree.add_scale(weights, -rate, updates), moments, cycle / 2


def train(gan: CycleGAN, split: data.Split, recipe: Recipe, seed: int) -> Weights:
  """The two generators. The rate falls to zero over the second half."""
  channels, domains = split.image_shape[2], halves(split, seed)
  weights = tuple(gan.init(kind, channels, seed) for kind in (Generator, Discriminator))
  weights, moments = jax.device_get((weights, _ADAM.init(weights)))

  def inputs() -> list[str]:
    return [repr(recipe), split.fingerprint()]

  with (
    _resume.loop("CycleGAN", weights, inputs=inputs) as slot,
    _progress.bar("CycleGAN", recipe.steps, "steps") as bar,
  ):
    weights, moments = slot.restore((weights, moments))
    bar.update(int(moments.count))
    for number in range(int(moments.count), recipe.steps):
      rng = np.random.default_rng([seed, number])
      rows = np.stack([rng.choice(domain, recipe.batch_size) for domain in domains])
      rate = np.float32(recipe.learning_rate * min(2 - 2 * number / recipe.steps, 1))
      weights, moments, cycle = jax.device_get(
        _step(gan, weights, moments, split.take(rows), rate)
      )
      if not np.isfinite(cycle):
        raise _errors.InputError(
          "The CycleGAN's loss stopped being finite. The likely cause is too high a "
          f"gan_learning_rate ({recipe.learning_rate:g})."
        )
      bar.set_postfix_str(f"cycle error {cycle / 2:.3f}", refresh=False)
      bar.update()
      _progress.record(number + 1, cycle_error=cycle / 2)
      slot.offer((weights, moments))
  return weights[0]
