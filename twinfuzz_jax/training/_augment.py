"""Random crops and flips of one image."""

import functools
from collections.abc import Callable, Sequence

import dm_pix
import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors


def _crop(parts: int, key: jax.Array, image: jax.Array) -> jax.typing.ArrayLike:
  """Shifts by up to one of so many parts of each side, filling with black."""
  pads = [(side // parts, side // parts) for side in image.shape[:2]]
  return dm_pix.random_crop(key, jnp.pad(image, [*pads, (0, 0)]), image.shape)


_AUGMENTATIONS: dict[str, Callable[..., jax.typing.ArrayLike]] = {
  "crop": functools.partial(_crop, 8),
  "small_crop": functools.partial(_crop, 16),
  "flip": dm_pix.random_flip_left_right,
}


def check(names: Sequence[str]) -> None:
  for name in names:
    if name not in _AUGMENTATIONS:
      raise _errors.unknown("augmentation", name, _AUGMENTATIONS)


def augment(names: Sequence[str], key: jax.Array, image: jax.Array) -> jax.Array:
  for i, name in enumerate(names):
    image = jnp.asarray(_AUGMENTATIONS[name](jax.random.fold_in(key, i), image))
  return image
