"""Hardening's corpus: the last mutant of each training image, and a visit to one."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _files, data, fuzzing, kernels, models, threats, training
from twinfuzz_jax.repair._hardeners import Hardener

# What is kept of a mutant. For the ball, its offset from the origin in units of eps, as
# float16; for another threat, its parameters. A corpus has a row for each image.
Entry = threats.Parameters


class Row(NamedTuple):
  """One training image, before augmentation."""

  image: jax.Array
  label: jax.Array
  entry: Entry  # None if the hardener keeps no corpus.
  key: jax.Array


class Shared(NamedTuple):
  """What all visits of one training step use."""

  model: models.Classifier
  threat: threats.Threat
  first_epoch: jax.Array  # So no image has an entry yet.


class Visit(NamedTuple):
  origin: jax.Array  # Augmented, as the mutant is.
  mutant: jax.Array
  entry: Entry


def empty(split: data.Split, threat: threats.Threat) -> Entry:
  """A corpus of zeros on the host; in temporary files, if it is large."""
  if threats.is_ball(threat):
    return _files.scratch((len(split), *split.image_shape), np.float16)
  image = jax.ShapeDtypeStruct(split.image_shape, np.float32)
  shapes = jax.eval_shape(threat.sample, jax.random.key(0), image)
  return jax.tree.map(lambda a: _files.scratch((len(split), *a.shape), a.dtype), shapes)


def write_back(corpus: Entry, call: training.Call, entries: Entry) -> None:
  """Stores a call's `[S, B]` new entries, except those of padding."""
  real = call.weights > 0
  real[call.taken :] = False
  leaves = (jax.tree.leaves(tree) for tree in (corpus, jax.device_get(entries)))
  for stored, new in zip(*leaves, strict=True):
    stored[call.rows[real]] = new[real]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Augmented:
  """A threat to one image, followed by a crop or a flip.

  Parameters thus refer to the image itself, and keep their meaning from one epoch's
  crop to the next. The methods ignore their `origin`, which is augmented already.
  """

  threat: threats.Threat
  image: jax.Array
  key: jax.Array
  augment: tuple[str, ...] = dataclasses.field(metadata={"static": True})

  def sample(self, key: jax.Array, origin: jax.Array) -> Entry:
    return self.threat.sample(key, self.image)

  def apply(self, origin: jax.Array, parameters: Entry) -> jax.Array:
    changed = self.threat.apply(self.image, parameters)
    return training.augment(self.augment, self.key, changed)

  def project(self, origin: jax.Array, parameters: Entry) -> Entry:
    return self.threat.project(self.image, parameters)

  def severity(self, origin: jax.Array, parameters: Entry) -> jax.Array:
    return self.threat.severity(self.image, parameters)

  def scaled(self, share: float | jax.Array) -> "_Augmented":
    return dataclasses.replace(self, threat=self.threat.scaled(share))

  def __getattr__(self, name: str) -> Any:
    """The threat's own attributes, such as its `limit`."""
    if name.startswith("_") or name == "threat":
      raise AttributeError(name)
    return getattr(self.threat, name)


def visit(
  hardener: Hardener, augment: tuple[str, ...], shared: Shared, row: Row
) -> Visit:
  """Augments one image, and mutates it against the present weights."""
  threat = shared.threat
  view_key, start_key, key = jax.random.split(row.key, 3)
  view = functools.partial(training.augment, augment, view_key)
  origin, put_back = jax.vjp(view, row.image)

  def mutate(threat: threats.Threat, start: Entry) -> tuple[Entry, jax.Array]:
    inputs = (shared.model, threat, origin, row.label, start, key)
    return fuzzing.mutate_once(hardener.mutator, *inputs)

  if hardener.restart is not None:
    start = threat.scaled(hardener.restart).sample(start_key, origin)
    _, mutant = mutate(threat, jax.tree.map(jnp.asarray, start))
    return Visit(origin, mutant, None)

  if threats.is_ball(threat):
    offset = row.entry.astype(row.image.dtype)
    start = kernels.mutate(origin, view(offset), threat.eps, origin, threat)
    _, mutant = mutate(threat, start)
    # A crop or flip only selects pixels, so its transpose puts each back in its place.
    change = kernels.finite((mutant - origin) / threat.eps) - view(offset)
    return Visit(origin, mutant, (offset + put_back(change)[0]).astype(jnp.float16))

  if augment:
    threat = _Augmented(threat, row.image, view_key, augment)
  drawn = threat.sample(start_key, origin)
  start = jax.tree.map(
    functools.partial(jnp.where, shared.first_epoch), drawn, row.entry
  )
  parameters, mutant = mutate(threat, threats.enforce(threat, origin, start, start)[0])
  return Visit(origin, mutant, parameters)
