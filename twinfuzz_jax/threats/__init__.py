"""Threats: families of changes that keep an image's label.

`kernels.Budget`, the ball around an image, is one too.
"""

from twinfuzz_jax.threats._any_of import (
  KIND,
  AnyOf,
  any_of,
  is_built_in,
  strength,
  with_balls_apart,
)
from twinfuzz_jax.threats._check import check
from twinfuzz_jax.threats._geometry import rotation, warp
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
from twinfuzz_jax.threats._names import built_in, camera, named
from twinfuzz_jax.threats._threat import (
  LEVELS,
  BuiltIn,
  Parameters,
  Threat,
  at_levels,
  describe,
  draws_of,
  is_ball,
  is_differentiable,
  name_of,
  require_ball,
  require_gradients,
  unit_of,
)

# The other names above serve this project's own layers, and may change.
__all__ = ["Threat", "any_of", "built_in", "camera", "rotation"]
