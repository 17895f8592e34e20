"""Random crops and flips of one image."""

from collections.abc import Sequence

import dm_pix
import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors


def _crop(key: jax.Array, image: jax.Array) -> jax.Array:
  """Shifts by up to an eighth of each side, filling with black."""
  pads = [(side // 8, side // 8) for side in image.shape[:2]]
  return jnp.asarray(
    dm_pix.random_crop(key, jnp.pad(image, [*pads, (0, 0)]), image.shape)
  )


_AUGMENTATIONS = {"crop": _crop, "flip": dm_pix.random_flip_left_right}


def check(names: Sequence[str]) -> None:
  for name in names:
    if name not in _AUGMENTATIONS:
      raise _errors.unknown("augmentation", name, _AUGMENTATIONS)


def augment(names: Sequence[str], key: jax.Array, image: jax.Array) -> jax.Array:
  for i, name in enumerate(names):
    image = _AUGMENTATIONS[name](jax.random.fold_in(key, i), image)
  return image
