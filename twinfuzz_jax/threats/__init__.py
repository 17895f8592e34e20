"""Threats: families of changes that keep an image's label.

`kernels.Budget`, the ball around an image, is one too.
"""

from twinfuzz_jax.threats._check import check
from twinfuzz_jax.threats._geometry import rotation
from twinfuzz_jax.threats._moves import (
  at_edge,
  enforce,
  gradient,
  gradient_and_aux,
  identity,
  image_of,
  limit_of,
  moved,
  shapes_of,
  steepest,
  step_up,
)
from twinfuzz_jax.threats._names import named
from twinfuzz_jax.threats._threat import (
  Parameters,
  Threat,
  at_levels,
  is_ball,
  is_differentiable,
  name_of,
  require_ball,
  require_gradients,
  unit_of,
)

# The other names above serve this project's own layers, and may change.
__all__ = ["Threat", "rotation"]
