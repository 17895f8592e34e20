"""Prepares a trained model to learn new classes."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors
from twinfuzz_jax.models import _classifier, _formats
from twinfuzz_jax.models._zoo import _builtin, _vit


def _resample(
  positions: jax.Array, old: tuple[int, int], new: tuple[int, int]
) -> jax.Array:
  """A ViT's position embedding for another grid. The class token's is kept."""
  width = positions.shape[-1]
  grid = positions[0, 1:].reshape(*old, width)
  grid = jax.image.resize(grid, (*new, width), "bicubic")
  return jnp.concatenate([positions[:, :1], grid.reshape(1, -1, width)], 1)


def with_new_classes(
  classifier: _classifier.Classifier,
  classes: int | Sequence[str],
  *,
  seed: int = 0,
  input_shape: Sequence[int] | None = None,
) -> _classifier.Classifier:
  """The model with a fresh last layer, ready to be fine-tuned.

  Args:
    classifier: A built-in or hub model. Its other weights and its preprocessing
      are kept.
    classes: The new classes' names, or their number.
    seed: Draws the last layer.
    input_shape: Another height and width, with the same channels. The stem or
      patch size stays, and a ViT's position embedding is resampled.
  """
  source = classifier.network
  row = _formats.named(source.format)
  old = row.builtin(source) if row.builtin else source
  if not isinstance(old, _builtin.Builtin):
    raise _errors.InputError(
      f"Only built-in and hub models can be given new classes, not a {source.format} "
      "model. Replace and train its last layer in its own framework, then name that "
      "model without `models.with_new_classes`."
    )
  names = _builtin.names_of(classes)
  shape = old.input_shape if input_shape is None else _builtin.shape_of(input_shape)
  if shape[2] != old.input_shape[2]:
    raise _errors.InputError(
      f"The model's first layer takes {old.input_shape[2]} channels, not {shape[2]}. "
      "Convert the images to match."
    )
  new = dataclasses.replace(old, input_shape=shape, num_classes=len(names))
  shapes, _ = new.shapes()
  head = {key: shapes[key] for key in ("head/kernel", "head/bias")}
  params = classifier.params | _builtin.draw_weights(head, seed)
  if "positions" in params and shape != old.input_shape:
    patch = dict(old.settings)["patch"]
    grids = _vit.grid(old.input_shape, patch), _vit.grid(shape, patch)
    params["positions"] = _resample(params["positions"], *grids)
  if any(params[key].shape != shapes[key].shape for key in shapes):
    raise _errors.InputError(
      f"The dense layers of this {old.architecture} fit only images of shape "
      f"{old.input_shape}, not {shape}. Keep that size, or use a ResNet or a ViT."
    )
  changed = classifier.replace(params=params, input_shape=shape, class_names=names)
  return changed.replace(network=new) if source is old else row.sync(changed)
