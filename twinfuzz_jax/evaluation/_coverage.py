"""The neuron coverage of a set of images."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import _errors, data, kernels, models
from twinfuzz_jax._runtime import _chunks, _devices

_DEFAULTS = {"nc": 0.5, "kmnc": 1000, "nbc": None, "snac": None, "tknc": 3}
_BLOCK_VALUES = 2**22
_ROUNDING = 1e-5  # Of a range. Without it, another chunk size could leave the range.

Ranges = Mapping[str, np.ndarray | jax.Array]  # "low" and "high", each [N].


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Criterion:
  """A coverage criterion: nc, kmnc, nbc, snac or tknc.

  NC is from Pei et al., "DeepXplore: Automated Whitebox Testing of Deep Learning
  Systems", 2017. The others are from Ma et al., "DeepGauge: Multi-Granularity Testing
  Criteria for Deep Learning Systems", 2018.

  Attributes:
    parameter: NC's threshold, 0.5; KMNC's k, 1000; TKNC's k, 3.

  Example:
    >>> evaluation.Criterion("kmnc", 100).needs_ranges
    True
  """

  name: str
  parameter: float | None = None

  def __post_init__(self) -> None:
    if self.name not in _DEFAULTS:
      raise _errors.unknown("coverage criterion", self.name, _DEFAULTS)
    if self.parameter is None:
      object.__setattr__(self, "parameter", _DEFAULTS[self.name])
    elif _DEFAULTS[self.name] is None:
      raise _errors.InputError(f"{self.name} has no parameter. Leave it out.")
    elif self.name == "nc":
      _errors.check_number("The threshold of nc", self.parameter, 0, 1)
    else:
      _errors.check_number(f"k of {self.name}", self.parameter, 1, 10**4, whole=True)

  @property
  def needs_ranges(self) -> bool:
    return self.name in ("kmnc", "nbc", "snac")

  def empty(self, classifier: models.Classifier) -> np.ndarray:
    """The `[N, bits]` table before any input."""
    bits = {"kmnc": int(self.parameter or 0), "nbc": 2}.get(self.name, 1)
    return np.zeros((sum(models.neuron_widths(classifier)), bits), bool)

  def bits(self, outputs: Sequence[jax.Array], ranges: Ranges | None) -> jax.Array:
    """`[B, N]`, from each layer's `[B, ...]` output; see `kernels.cover`."""
    setting = self.parameter or 0
    if self.name == "nc":
      return kernels.nc(kernels.neurons(outputs, "layer"), setting)
    values = kernels.neurons(outputs)
    if self.name == "tknc":
      return kernels.tknc(values, [layer.shape[-1] for layer in outputs], int(setting))
    assert ranges
    low, high = jnp.asarray(ranges["low"]), jnp.asarray(ranges["high"])
    spare = _ROUNDING * jnp.maximum(abs(low), abs(high))
    near = (low - spare <= values) & (values <= high + spare)
    values = jnp.where(near, jnp.clip(values, low, high), values)
    if self.name == "kmnc":
      return kernels.kmnc(values, low, high, int(setting))
    return (
      kernels.nbc(values, low, high)
      if self.name == "nbc"
      else kernels.snac(values, high)
    )


def _read(
  shared: tuple[models.Classifier, Sequence[Criterion], Ranges | None], image: jax.Array
) -> list[jax.Array] | jax.Array:
  classifier, criteria, ranges = shared
  with jax.default_matmul_precision(_devices.policy().judging_precision):
    outputs = models.neuron_outputs(
      classifier, classifier.apply(image[None]).activations
    )
  if not criteria:
    return kernels.neurons(outputs)[0]
  return [criterion.bits(outputs, ranges)[0] for criterion in criteria]


def coverage_blocks(
  classifier: models.Classifier,
  split: data.Split,
  criteria: Sequence[Criterion],
  ranges: Ranges | None,
  chunk_size: int | None,
) -> Iterator[Any]:
  """Block by block, the bits of each criterion; with none, the neurons' values."""
  classifier.check_shape(split.image_shape)
  size = max(_BLOCK_VALUES // sum(models.neuron_widths(classifier)), 64)
  shared = (classifier, tuple(criteria), ranges)
  for start in range(0, len(split), size):
    part = split[start : start + size]
    yield _chunks.map_blocks(
      _read,
      shared,
      part.take,
      len(part),
      chunk_size or classifier.chunk_size,
      "neurons",
    )


def neuron_ranges(
  classifier: models.Classifier, train: data.Split, *, chunk_size: int | None = None
) -> dict[str, np.ndarray]:
  """Each neuron's "low" and "high" over the training images."""
  ends = [
    (v.min(0), v.max(0))
    for v in coverage_blocks(classifier, train, (), None, chunk_size)
  ]
  lows, highs = zip(*ends, strict=True)
  return {"low": np.min(lows, 0), "high": np.max(highs, 0)}


def coverage(
  classifier: models.Classifier,
  images: data.Split,
  criteria: Sequence[Criterion],
  ranges: Ranges | None = None,
  *,
  chunk_size: int | None = None,
) -> list[float]:
  """Each criterion's share of bits set. KMNC, NBC and SNAC need `neuron_ranges`."""
  if ranges is None and any(c.needs_ranges for c in criteria):
    raise _errors.InputError(
      "KMNC, NBC and SNAC need `ranges=`, from evaluation.neuron_ranges."
    )
  tables = [criterion.empty(classifier) for criterion in criteria]
  for block in coverage_blocks(classifier, images, criteria, ranges, chunk_size):
    for table, bits in zip(tables, block, strict=True):
      table[np.nonzero(bits >= 0)[1], bits[bits >= 0]] = True
  return [float(table.mean()) for table in tables]
