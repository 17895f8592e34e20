"""Holds out a fifth of a lone split.

Each image draws a lot in [0, 1) from a hash of its own content, and the low lots are
held out. So no other file, name or label can move it, and its copies go with it.
"""

import dataclasses
import hashlib

import numpy as np

from twinfuzz_jax.data import _dataset, _found

SHARE = 0.2


def lots(part: _found.Part) -> np.ndarray:
  """`[N]`: from each picture's bytes, or from each row of an array."""
  if isinstance(part, _dataset.Split):
    digests = (hashlib.sha256(row.tobytes()).digest() for row in part.stored.pixels)
  else:
    digests = (row.tobytes() for row in part.digests)
  return np.array([int.from_bytes(digest[:6]) for digest in digests]) / 2**48


def divided(
  dataset: _dataset.Dataset, train_size: int | None, test_size: int | None
) -> _dataset.Dataset:
  """Fills in the parts of `dataset.lone`. Without lots, it is divided by position."""
  lone = dataset.lone
  assert lone is not None
  if dataset.lots is None:
    train, held_out = lone.hold_out(SHARE)
    test, whole = held_out.first(test_size), lone.first(test_size)
  else:
    is_held = dataset.lots < SHARE
    is_kept = np.isin(lone.indices, dataset.first(lone, test_size).indices)
    train, held_out, whole = lone[~is_held], lone[is_held], lone[is_kept]
    test = lone[is_held & is_kept]
  train, fifth = train.first(train_size), held_out.with_labels(None).fingerprint()
  return dataclasses.replace(
    dataset, train=train, test=test, whole=whole, held_out=held_out, fifth=fifth
  )
