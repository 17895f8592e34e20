"""The ball around an origin, and steps within it."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors

PIXELS = (-3, -2, -1)
NORMS = ("linf", "l2")


class _ImageError(_errors.InputError, AssertionError):
  """Callers may catch it as a mistake, or as a failed check like those of chex."""


def check_images(*images: jax.Array) -> None:
  shapes = [jnp.shape(image) for image in images]
  if len(shapes[0]) not in (3, 4) or len(set(shapes)) > 1:
    raise _ImageError(
      f"Expected images of one shape, [B, H, W, C] or [H, W, C], but got {shapes}."
    )
  for dtype in map(jnp.result_type, images):
    if not jnp.issubdtype(dtype, jnp.floating):
      raise _ImageError(
        f"Images must be floats in [0, 1], not {dtype}. Divide bytes by 255."
      )


def check_norm(norm: str) -> None:
  if norm not in NORMS:
    raise _errors.unknown("norm", norm, NORMS)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Budget:
  """How far an image may move from its origin. A new `eps` never recompiles.

  It is a `threats.Threat` whose parameters are the changed image itself.

  Attributes:
    eps: In [0, 1] pixel units.
    norm: "linf" or "l2".

  Example:
    >>> Budget(0.1).scaled(0.5)
    Budget(eps=0.05, norm='linf')
  """

  eps: float | jax.Array
  norm: str = dataclasses.field(default="linf", metadata={"static": True})

  def __post_init__(self) -> None:
    check_norm(self.norm)
    if isinstance(self.eps, int | float) and not self.eps >= 0:
      raise _errors.InputError(f"eps must be zero or more, not {self.eps}.")

  @classmethod
  def default(cls, image_shape: Sequence[int]) -> "Budget":
    """Linf 0.1 for grey images, 8/255 for colour up to 64 pixels, else 4/255."""
    if image_shape[-1] == 1:
      return cls(0.1)
    return cls(8 / 255 if max(image_shape[:2]) <= 64 else 4 / 255)

  def sample(self, key: jax.Array, origin: jax.Array) -> jax.Array:
    """A uniform point in the ball, clipped to [0, 1]."""
    return uniform_in_ball(key, origin, self)

  def apply(self, origin: jax.Array, parameters: jax.Array) -> jax.Array:
    return parameters

  def project(self, origin: jax.Array, parameters: jax.Array) -> jax.Array:
    return project(parameters, origin, self)

  def severity(self, origin: jax.Array, parameters: jax.Array) -> jax.Array:
    return distance(parameters, origin, self.norm)

  def scaled(self, share: float | jax.Array) -> "Budget":
    return Budget(share * self.eps, self.norm)


@jax.custom_jvp
def _peak(sizes: jax.Array) -> jax.Array:
  """`sizes.max(PIXELS)`, which XLA's CPU backend does ten times faster on integers.

  Floats without a sign order as their bits do, with NaN on top.
  """
  return sizes.view(f"i{sizes.dtype.itemsize}").max(PIXELS).view(sizes.dtype)


_peak.defjvps(lambda d, _, sizes: jax.jvp(lambda a: a.max(PIXELS), [sizes], [d])[1])


def length(offsets: jax.Array, norm: str) -> jax.Array:
  """Each image's norm. The L2 norm's gradient at zero is zero, not NaN."""
  check_norm(norm)
  if norm == "linf":
    return _peak(jnp.abs(offsets))
  squares = jnp.square(offsets).sum(PIXELS)
  zero = squares < 1e-36
  return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, squares)))


def distance(images: jax.Array, origins: jax.Array, norm: str = "linf") -> jax.Array:
  """Each image's distance from its origin, `[B]` or `[]`."""
  check_images(images, origins)
  return length(images - origins, norm)


def project(images: jax.Array, origins: jax.Array, budget: Budget) -> jax.Array:
  """Pulls images into the ball around their origins, and into [0, 1]."""
  check_images(images, origins)
  if budget.norm == "linf":
    inside = jnp.clip(images, origins - budget.eps, origins + budget.eps)
  else:
    size = length(images - origins, "l2")[..., None, None, None]
    outside = size > budget.eps
    shrunk = origins + (images - origins) * (budget.eps / jnp.where(outside, size, 1))
    inside = jnp.where(outside, shrunk, images)
  return jnp.clip(inside, 0, 1)


def finite(values: jax.Array) -> jax.Array:
  """Zero in place of NaN and infinity."""
  return jnp.where(jnp.isfinite(values), values, 0)


def steepest(gradients: jax.Array, norm: str) -> jax.Array:
  """The direction of unit length in `norm` that gains most; zero if none does."""
  check_images(gradients)
  check_norm(norm)
  g = finite(gradients)
  if norm == "linf":
    return jnp.sign(g)
  # Scaled first, so that tiny and huge gradients survive squaring.
  peak = length(g, "linf")[..., None, None, None]
  g = g / jnp.where(peak > 0, peak, 1)
  return g / jnp.maximum(length(g, "l2"), 1)[..., None, None, None]


def mutate(
  images: jax.Array,
  directions: jax.Array,
  sizes: float | jax.Array,
  origins: jax.Array,
  budget: Budget | None,
) -> jax.Array:
  """One step, `images + sizes * directions`, projected onto the budget's ball.

  `sizes` is one number or one per image. With no budget the result is only
  clipped to [0, 1]. A non-finite direction moves nothing.
  """
  check_images(images, directions)
  moved = images + jnp.asarray(sizes)[..., None, None, None] * finite(directions)
  return jnp.clip(moved, 0, 1) if budget is None else project(moved, origins, budget)


def uniform_in_ball(key: jax.Array, image: jax.Array, budget: Budget) -> jax.Array:
  """A random point around one image, clipped to [0, 1]."""
  if budget.norm == "linf":
    unit = jax.random.uniform(key, image.shape, minval=-1.0, maxval=1.0)
  else:
    # Dropping two coordinates of a uniform point on a sphere leaves a uniform ball.
    point = jax.random.normal(key, (image.size + 2,))
    unit = (point[2:] / jnp.linalg.norm(point)).reshape(image.shape)
  return mutate(image, unit, budget.eps, image, budget)


def to_bytes(images: jax.Array, origins: jax.Array, budget: Budget | None) -> jax.Array:
  """Rounds to uint8: to the nearest level, or towards the origin to stay in budget.

  The result is within the budget wherever the origin is itself 8-bit.
  """
  check_images(images, origins)
  levels, home = images * 255, origins * 255
  nearest = jnp.round(levels)
  if budget is None:
    return nearest.astype(jnp.uint8)
  slack = 1e-3  # Of a level: 8/255 in float32 is not exactly eight levels.
  offset = nearest - home
  size = (
    abs(offset) if budget.norm == "linf" else length(offset, "l2")[..., *[None] * 3]
  )
  inward = jnp.where(levels > home, jnp.floor(levels + slack), jnp.ceil(levels - slack))
  return jnp.where(size <= budget.eps * 255 + slack, nearest, inward).astype(jnp.uint8)
