"""A search that works under any threat: random changes first, then gradients."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors, kernels, models, threats
from twinfuzz_jax.attacks import _attack

_EDGE_EVERY = 4  # One sample in so many is as strong as the limit allows.
_FIRST_STEP = (
  0.25  # As a share of the limit. It halves after a step that gains nothing.
)


class _Point(NamedTuple):
  parameters: threats.Parameters
  margin: jax.Array


@functools.cache
def search(*, samples: int = 48, starts: int = 3, steps: int = 4) -> _attack.Attack:
  """Samples the threat, and refines the best samples by gradient steps if it can.

  Over a few parameters, such as an angle, the loss has many peaks, and gradients alone
  miss most errors: Engstrom et al., "Exploring the Landscape of Spatial Robustness",
  2019. Returns the change with the greatest margin. Within a norm's ball, `pgd` is
  stronger.

  Args:
    samples: Random changes to try. A quarter lie at the edge of the range.
    starts: How many of the best to refine.
    steps: Gradient steps from each; none if the threat is not differentiable.

  Example:
    >>> suite = evaluation.Suite((), [attacks.search(samples=100)])
    >>> suite.white_box[0].any_threat
    True
  """
  _errors.check_number("samples of search", samples, 1, 10**6, whole=True)
  _errors.check_number("starts of search", starts, 1, whole=True)
  _errors.check_number("steps of search", steps, 0, whole=True)

  def perturb(
    classifier: models.Classifier,
    image: jax.Array,
    label: jax.Array,
    threat: threats.Threat,
    key: jax.Array,
  ) -> threats.Parameters:
    def margin_at(parameters: threats.Parameters) -> jax.Array:
      logits = classifier(threats.image_of(threat, image, parameters))
      return kernels.margin(logits, label)

    def draw(number: jax.Array) -> threats.Parameters:
      """Sample 0 is the image itself. Samples are drawn again rather than stored."""
      inputs = (jax.random.fold_in(key, number), image)
      drawn = _attack.where(
        number % _EDGE_EVERY == 1,
        threats.at_edge(threat, *inputs),
        threat.project(image, threat.sample(*inputs)),
      )
      return _attack.where(number == 0, threats.identity(threat, *inputs), drawn)

    def refine(start: threats.Parameters) -> _Point:
      def step(
        _: int, state: tuple[_Point, threats.Parameters, jax.Array]
      ) -> tuple[_Point, threats.Parameters, jax.Array]:
        best, slope, size = state
        new = threats.step_up(threat, image, best.parameters, slope, size)
        new_slope, margin = threats.gradient_and_aux(lambda p: (margin_at(p),) * 2, new)
        return _attack.where(
          margin > best.margin,
          (_Point(new, margin), new_slope, size),
          (best, slope, size / 2),
        )

      # With no slope yet, the first step only measures the start.
      flat = jax.tree.map(lambda p: jnp.zeros(jnp.shape(p)), start)
      first = (_Point(start, jnp.array(-jnp.inf)), flat, jnp.array(_FIRST_STEP))
      return jax.lax.fori_loop(0, steps + 1, step, first)[0]

    def refine_next(
      _: int, state: tuple[_Point, jax.Array]
    ) -> tuple[_Point, jax.Array]:
      best, left = state
      found = refine(draw(left.argmax()))
      # Equal margins go too: samples at the edge are often the same change.
      left = jnp.where(left == left.max(), -jnp.inf, left)
      return _attack.where(found.margin > best.margin, found, best), left

    margins = jax.lax.map(lambda n: margin_at(draw(n)), jnp.arange(samples + 1))
    margins = jnp.where(jnp.isnan(margins), -jnp.inf, margins)
    best = _Point(draw(margins.argmax()), margins.max())
    if steps and threats.is_differentiable(threat):
      best, _ = jax.lax.fori_loop(0, starts, refine_next, (best, margins))
    return best.parameters

  settings = {"samples": samples, "starts": starts, "steps": steps}
  passes = samples + 2 * starts * (steps + 1)
  return _attack.Attack(
    "search", perturb, passes=passes, settings=settings, any_threat=True
  )
