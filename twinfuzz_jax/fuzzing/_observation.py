"""What a part of a fuzzer sees: one image, and what the models make of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors, kernels, models, threats

PyTree = Any


class NoParameters(_errors.InputError):
  """A part set an image directly, under a threat that is not the ball."""


class NoGradients(_errors.InputError):
  """A part asked for a gradient, under a threat that has none."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
  """What all rows of a step share. At most one twin is given."""

  subject: models.Classifier
  budget: threats.Threat
  vulnerable: models.Classifier | None = None
  resistant: models.Classifier | None = None
  prepared: PyTree = None
  run_state: PyTree = None
  # Of an objective's gradient; with None, whichever is in force.
  search_precision: str | None = dataclasses.field(
    default=None, metadata={"static": True}
  )

  @property
  def twin(self) -> models.Classifier | None:
    return self.vulnerable or self.resistant


@dataclasses.dataclass(frozen=True, eq=False)
class Observation:
  """One image `[H, W, C]` in a fuzzing step.

  Each property is computed when first read, so an unread one costs nothing, and
  is differentiable in `image` and `parameters`.

  Attributes:
    origin: The clean image that this one descends from.
    label: The origin's label.
    target: The class to move away from, unlike an attack's target: the one that
      `model` gave the root seed. It needs no label.
    entry_state: The mutator's; children inherit it.
    seed_state: The feedback's, shared by a root seed's lineage.
    visit_state: From `Mutator.begin`, for this visit alone.
    is_seed: This visit began at the root seed itself.
  """

  image: jax.Array
  origin: jax.Array
  label: jax.Array
  target: jax.Array
  _context: Context
  entry_state: PyTree = None
  seed_state: PyTree = None
  visit_state: PyTree = None
  is_seed: jax.Array | bool = True
  _parameters: threats.Parameters = None  # None for the ball, where they are `image`.
  _origin_logits: jax.Array | None = None  # If they are known already.

  def replace(self, **changes: Any) -> "Observation":
    """The same lineage with another `image`, `parameters` or `entry_state`.

    New parameters make a new image. A new image alone has parameters only under the
    ball.
    """
    if "parameters" in changes:
      parameters = changes.pop("parameters")
      if not threats.is_ball(self.budget):
        changes["_parameters"] = parameters
      changes["image"] = threats.image_of(self.budget, self.origin, parameters)
    elif "image" in changes:
      changes["_parameters"] = None
    return dataclasses.replace(self, **changes)

  @property
  def budget(self) -> threats.Threat:
    """The threat. Only the ball, a `kernels.Budget`, has an `eps` and a `norm`."""
    return self._context.budget

  @property
  def parameters(self) -> threats.Parameters:
    """The threat's change that makes `image` of `origin`; for the ball, `image`."""
    if threats.is_ball(self.budget):
      return self.image
    if self._parameters is None:
      raise NoParameters(
        f"Under the threat {threats.name_of(self.budget)}, a mutator must return "
        "parent.replace(parameters=...). An image alone will do only within a ball."
      )
    return self._parameters

  @property
  def severity(self) -> jax.Array:
    """How strong that change is, in the threat's unit."""
    return self.budget.severity(self.origin, self.parameters)

  @property
  def prepared(self) -> PyTree:
    """What `Fuzzer.prepare` returned, and `Fuzzer.given`."""
    return self._context.prepared

  @property
  def run_state(self) -> PyTree:
    """The feedback's state of the whole run, as it was before this step."""
    return self._context.run_state

  @property
  def model(self) -> models.Classifier:
    """The model that guides mutation: the resistant twin, or else the subject."""
    return self._context.resistant or self._context.subject

  @functools.cached_property
  def _pass(self) -> tuple[jax.Array, Callable[[jax.Array], tuple[jax.Array]]]:
    # Logits and gradient share one pass, which saves a pass in their derivative.
    return jax.vjp(self.model, self.image)

  @property
  def logits(self) -> jax.Array:
    """`[K]`, from `model`."""
    return self._pass[0]

  @functools.cached_property
  def origin_logits(self) -> jax.Array:
    """`[K]`, from `model` on the clean origin."""
    known = self._origin_logits
    return self.model(self.origin) if known is None else known

  @functools.cached_property
  def vulnerable_logits(self) -> jax.Array:
    """`[K]`, from the vulnerable twin."""
    if self._context.twin is None:
      raise _errors.InputError(
        "This fuzzer reads the vulnerable twin, but has only one model. Make it with "
        "Fuzzer(needs_twin=True), and pass the other twin."
      )
    return (self._context.vulnerable or self._context.subject)(self.image)

  @property
  def subject_logits(self) -> jax.Array:
    """`[K]`, from the model under test."""
    return self.vulnerable_logits if self._context.resistant else self.logits

  @property
  def prediction(self) -> jax.Array:
    """The subject's class."""
    return kernels.top_class(self.subject_logits)

  @functools.cached_property
  def origin_prediction(self) -> jax.Array:
    """The subject's class for the clean origin."""
    if self.image is self.origin:
      return self.prediction
    return kernels.top_class(self._context.subject(self.origin))

  @functools.cached_property
  def activations(self) -> dict[str, jax.Array]:
    """The output of each of `model.layers`, by name."""
    outputs = self.model.apply(self.image[None])
    return {name: value[0] for name, value in outputs.activations.items()}

  @property
  def layer_outputs(self) -> list[jax.Array]:
    """The activations whose channels are neurons: each layer's, then the softmax."""
    return models.neuron_outputs(self.model, self.activations)

  def neurons(self, scaling: str = "none") -> jax.Array:
    """`[N]`; see `kernels.neurons`."""
    return kernels.neurons([out[None] for out in self.layer_outputs], scaling)[0]

  def under(self, model: models.Classifier) -> "Observation":
    """The same image as another model sees it."""
    alone = {"subject": model, "vulnerable": None, "resistant": None}
    context = dataclasses.replace(self._context, **alone)  # type: ignore[arg-type]
    return self.replace(_context=context, _origin_logits=None)

  @functools.cached_property
  def gradient(self) -> jax.Array:
    """Of the cross-entropy against `target`, with respect to the image."""
    return self._pass[1](jax.grad(kernels.cross_entropy)(self.logits, self.target))[0]

  @functools.cached_property
  def fol(self) -> jax.Array:
    """The L2 norm of `gradient`."""
    return kernels.length(self.gradient, "l2")

  @functools.cached_property
  def ssim(self) -> jax.Array:
    return kernels.ssim(self.image, self.origin)

  @property
  def distance(self) -> jax.Array:
    """From the origin, in the ball's norm; under another threat, in Linf."""
    norm = self.budget.norm if threats.is_ball(self.budget) else "linf"
    return kernels.distance(self.image, self.origin, norm)

  @property
  def relative_distance(self) -> jax.Array:
    """The L2 distance from the origin, over the origin's own length."""
    size = jnp.maximum(kernels.length(self.origin, "l2"), 1e-12)
    return kernels.distance(self.image, self.origin, "l2") / size


def observe(
  context: Context,
  parameters: threats.Parameters,
  origin: jax.Array,
  label: jax.Array,
  target: jax.Array,
) -> Observation:
  """The image that these parameters make of the origin; with None, the origin."""
  unchanged = Observation(origin, origin, label, target, context)
  if parameters is None:
    return unchanged
  return unchanged.replace(parameters=parameters)
