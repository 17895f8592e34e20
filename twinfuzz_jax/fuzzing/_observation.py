"""What a part of a fuzzer sees: one image, and what the models make of it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors, kernels, models

PyTree = Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
  """What all rows of a step share. At most one twin is given."""

  subject: models.Classifier
  budget: kernels.Budget
  vulnerable: models.Classifier | None = None
  resistant: models.Classifier | None = None
  prepared: PyTree = None
  run_state: PyTree = None
  bfloat16: bool = dataclasses.field(default=False, metadata={"static": True})

  @property
  def twin(self) -> models.Classifier | None:
    return self.vulnerable or self.resistant


@dataclasses.dataclass(frozen=True, eq=False)
class Observation:
  """One image `[H, W, C]` in a fuzzing step.

  Each property is computed when first read, so an unread one costs nothing, and
  is differentiable in `image`.

  Attributes:
    origin: The clean image that this one descends from.
    label: The origin's label.
    target: The class that `model` gave the root seed; needs no label.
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

  def replace(self, **changes: Any) -> "Observation":
    """The same lineage with another `image` or `entry_state`."""
    return dataclasses.replace(self, **changes)

  @property
  def budget(self) -> kernels.Budget:
    return self._context.budget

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
  def _pass(self) -> tuple[jax.Array, Any]:
    # Logits and gradient share one pass, which saves a pass in their derivative.
    return jax.vjp(self.model, self.image)

  @property
  def logits(self) -> jax.Array:
    """`[K]`, from `model`."""
    return self._pass[0]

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
    return kernels.neurons([each[None] for each in self.layer_outputs], scaling)[0]

  def under(self, model: models.Classifier) -> "Observation":
    """The same image as another model sees it."""
    alone = {"subject": model, "vulnerable": None, "resistant": None}
    context = dataclasses.replace(self._context, **alone)  # type: ignore[arg-type]
    return self.replace(_context=context)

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
    """From the origin, in the budget's norm."""
    return kernels.distance(self.image, self.origin, self.budget.norm)

  @property
  def relative_distance(self) -> jax.Array:
    """The L2 distance from the origin, over the origin's own length."""
    size = jnp.maximum(kernels.length(self.origin, "l2"), 1e-12)
    return kernels.distance(self.image, self.origin, "l2") / size
