"""What a method is given, and what it returns."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from twinfuzz_jax import _errors, data, evaluation, models, threats
from twinfuzz_jax._runtime import _chunks, _devices
from twinfuzz_jax.selection._black_box import BlackBox


@dataclasses.dataclass(frozen=True, eq=False)
class Pool:
  """Inputs to rank, and what is known about them.

  Attributes:
    inputs: With labels only when cases are selected for training.
    train: Ordinary images of the model's task.
    origins: Each input's clean ancestor.
    budget: The threat that the inputs were made under.
  """

  inputs: data.Split
  model: models.Classifier | BlackBox
  _: dataclasses.KW_ONLY
  train: data.Split | None = None
  origins: data.Split | None = None
  budget: threats.Threat | None = None
  seed: int = 0
  chunk_size: int | None = None

  @property
  def classifier(self) -> models.Classifier:
    """The model, for a method that looks inside it."""
    if isinstance(self.model, BlackBox):
      raise _errors.InputError(
        "This method looks inside the model, and a black box gives only classes. Use "
        "the method lbt or random, or give the model itself as `model=`."
      )
    return self.model

  @property
  def labels(self) -> np.ndarray:
    if self.inputs.labels is None:
      raise _errors.InputError(
        "This method reads labels, which prioritisation never does: it selects cases "
        "to retrain on. Here, use lbt, deepgini, dsa, lsa, coverage or random."
      )
    return self.inputs.labels

  def require_train(self) -> data.Split:
    if not self.train:
      raise _errors.InputError(
        "This method needs training images. Give the Pool a `train` split."
      )
    return self.train

  def predict(self, images: data.Split | np.ndarray) -> np.ndarray:
    """The model's classes, whichever kind it is."""
    images = images if isinstance(images, data.Split) else data.from_arrays(images)
    if isinstance(self.model, BlackBox):
      return self.model.predict(images)
    return evaluation.predict(self.model, images, chunk_size=self.chunk_size)


@dataclasses.dataclass(frozen=True, eq=False)
class Ranking:
  """A score for each input; the highest comes first.

  Attributes:
    scores: [N]
    facts: What the method has to report, as values that JSON can hold.
  """

  scores: np.ndarray
  _: dataclasses.KW_ONLY
  facts: Mapping[str, Any] = dataclasses.field(default_factory=dict)

  @classmethod
  def of_order(cls, order: np.ndarray) -> "Ranking":
    """The ranking that puts these rows in this order."""
    return cls(len(order) - np.argsort(order).astype(float))

  @property
  def order(self) -> np.ndarray:
    """Rows, the highest score first. Ties keep their order, and NaN comes last."""
    return np.argsort(-self.scores, kind="stable")


def map_inputs(
  function: Callable[[models.Classifier, jax.Array], Any], pool: Pool, split: data.Split
) -> Any:
  """`function(classifier, image)` for each image of `split`, stacked."""
  model = pool.classifier
  model.check_shape(split.image_shape)
  size = pool.chunk_size or model.chunk_size
  with jax.default_matmul_precision(_devices.policy().judging_precision):
    return _chunks.map_blocks(function, model, split.take, len(split), size, "scoring")
