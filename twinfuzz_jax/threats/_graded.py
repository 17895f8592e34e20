"""Built-in threats whose strength is a level from 0 to 5, with a setting for each."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from twinfuzz_jax import _errors
from twinfuzz_jax.threats._threat import LEVELS, BuiltIn

SMALL_SIDE, _REFERENCE_SIDE = 64, 224

# "level"; any free parameters, each in [-1, 1]; and any "seed", an integer.
Change = Mapping[str, jax.Array]
Shape = tuple[int, ...]


def by_size(shape: Shape, small: ArrayLike, large: ArrayLike) -> np.ndarray:
  return np.array(small if min(shape[:2]) <= SMALL_SIDE else large, float)


def length_scale(shape: Shape) -> float:
  """What the lengths of the tables are multiplied by, for such an image."""
  side = min(shape[:2])
  return 1.0 if side <= SMALL_SIDE else side / _REFERENCE_SIDE


def even(last: float) -> np.ndarray:
  return np.linspace(0, last, LEVELS + 1)


def between(level: jax.Array, table: np.ndarray) -> jax.Array:
  """The table's row for a level, or a blend of two rows for a fractional one."""
  rows, below = jnp.asarray(table, jnp.float32), jnp.clip(level // 1, 0, LEVELS - 1)
  low, high = rows[below.astype(int)], rows[below.astype(int) + 1]
  return low + (level - below) * (high - low)


def by_rows(function: Callable[..., jax.Array], *images: jax.Array) -> jax.Array:
  """Applies a function to the `[width * channels]` values of one row after another.

  XLA's CPU backend runs a long formula without vectors if its inner loop is over three
  colours, and only a loop keeps it from restoring that shape. Accelerators take all
  rows at once.
  """
  rows = [jax.lax.collapse(image, 1) for image in images]
  return jax.lax.platform_dependent(
    *rows,
    cpu=lambda *rows: jax.lax.map(lambda row: function(*row), rows),
    default=jax.vmap(function),
  ).reshape(images[0].shape)


class Kind(NamedTuple):
  """One kind of change.

  Attributes:
    settings: (image shape) -> its setting at levels 0 to 5.
    apply: (image, setting, change) -> image.
    words: (severity, change) -> what was done to the image.
    free: The names of its free parameters.
    is_random: Its change has a seed.
    is_inverse: Its severity is one over its setting.
    draws: How many changes a search should try.
  """

  name: str
  unit: str
  settings: Callable[[Shape], np.ndarray]
  apply: Callable[[jax.Array, jax.Array, Change], jax.Array]
  words: Callable[[float, Change], str]
  free: tuple[str, ...] = ()
  is_random: bool = False
  is_inverse: bool = False
  differentiable: bool = True
  draws: int = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Graded(BuiltIn):
  """A kind of change up to the level `limit`, for images of one shape."""

  limit: float | jax.Array
  kind: Kind = dataclasses.field(metadata={"static": True}, repr=False)
  shape: Shape = dataclasses.field(metadata={"static": True})

  levels: ClassVar[tuple[float, ...]] = tuple(map(float, range(LEVELS + 1)))

  @classmethod
  def up_to(cls, severity: float, kind: Kind, shape: Shape) -> "Graded":
    """With a limit in the kind's own unit."""
    ends = [cls(level, kind, shape).greatest for level in (0, LEVELS)]
    what = f"The limit of {kind.name} ({kind.unit}), for such images,"
    _errors.check_number(what, severity, min(ends), max(ends))
    table, setting = kind.settings(shape), 1 / severity if kind.is_inverse else severity
    sign = np.sign(table[-1] - table[0])
    # Where two levels share a setting, it stands for the first.
    rising, levels = np.unique(sign * table, return_index=True)
    return cls(float(np.interp(sign * setting, rising, levels)), kind, shape)

  def __getattr__(self, name: str) -> object:
    if name in ("name", "unit", "differentiable", "draws"):
      return getattr(self.kind, name)
    raise AttributeError(name)

  @property
  def has_variants(self) -> bool:
    return bool(self.kind.free or self.kind.is_random)

  @property
  def greatest(self) -> float:
    setting = np.interp(self.limit, self.levels, self.kind.settings(self.shape))
    with np.errstate(divide="ignore"):
      return float(1 / setting if self.kind.is_inverse else setting)

  def sample(self, key: jax.Array, origin: jax.Array) -> Change:
    # Every kind draws alike, so that the compiler draws once for several of them.
    bits = jax.random.bits(key, (4,))
    level, *free = (bits[1:] >> 8) / 2**24
    change = {"level": jnp.minimum(self.limit, LEVELS) * level}
    change |= {name: 2 * u - 1 for name, u in zip(self.kind.free, free, strict=False)}
    return change | ({"seed": bits[0]} if self.kind.is_random else {})

  @jax.default_matmul_precision("highest")  # An accelerator would round the products.
  def apply(self, origin: jax.Array, change: Change) -> jax.Array:
    change, origin = jax.tree.map(jnp.asarray, (dict(change), origin))
    setting = between(change["level"], self.kind.settings(origin.shape))
    return jnp.clip(self.kind.apply(origin, setting, change), 0, 1)

  def project(self, origin: jax.Array, change: Change) -> Change:
    level = jnp.clip(change["level"], 0, jnp.minimum(self.limit, LEVELS))
    free = {name: jnp.clip(change[name], -1, 1) for name in self.kind.free}
    return {**change, "level": level, **free}

  def severity(self, origin: jax.Array, change: Change) -> jax.Array:
    setting = between(jnp.asarray(change["level"]), self.kind.settings(origin.shape))
    return 1 / setting if self.kind.is_inverse else setting

  def scaled(self, share: float | jax.Array) -> "Graded":
    return dataclasses.replace(self, limit=share * self.limit)

  def level(self, origin: jax.Array, change: Change) -> jax.Array:
    return change["level"]

  def describe(self, severity: float, change: Change) -> str:
    return self.kind.words(severity, change)
