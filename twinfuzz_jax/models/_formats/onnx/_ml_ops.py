"""The operators that converters from scikit-learn and Core ML add to a network."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from twinfuzz_jax.models._formats._program._graph import Ref
from twinfuzz_jax.models._formats.onnx._builder import Builder, UnsupportedError, Value
from twinfuzz_jax.models._formats.onnx._tensor_ops import Translation

Floats = Sequence[float]


def _image_scaler(
  b: Builder, x: Value, *, scale: float = 1, bias: Floats = (0,)
) -> Ref:
  offsets = np.array(bias, np.float32).reshape(-1, 1, 1)
  return b("add", b("mul", x, other=scale), other=offsets)


def _scaler(b: Builder, x: Value, *, offset: Floats, scale: Floats) -> Ref:
  centred = b("sub", x, other=np.array(offset, np.float32))
  return b("mul", centred, other=np.array(scale, np.float32))


def _normalizer(b: Builder, x: Value, *, norm: Literal["L1", "L2"]) -> Ref:
  length = b("linalg_vector_norm", x, dim=[-1], keepdim=True, ord=int(norm[1]))
  return b("div", x, other=b("clamp", length, min=1e-30))


def _linear_classifier(
  b: Builder,
  x: Value,
  *,
  coefficients: Floats,
  intercepts: Floats = (0,),
  post_transform: Literal["NONE", "LOGISTIC", "SOFTMAX"] = "NONE",
  multi_class: int = 0,  # How it was trained.
  classlabels_ints: Any = None,
  classlabels_strings: Any = None,
) -> list[Ref | None]:
  """Only its second result, the scores."""
  weights = np.array(coefficients, np.float32).reshape(-1, b.shape(x)[-1])
  if len(weights) == 1:
    raise UnsupportedError("one row of coefficients for two classes is not supported")
  bias = np.array(intercepts, np.float32)
  y = b("linear", x, weight=weights, bias=bias)
  is_mirrored = len(weights) == 2 and not (weights.sum(0).any() or bias.sum())
  if post_transform == "LOGISTIC" and is_mirrored:  # The sigmoids of -z and z.
    return [None, b("softmax", b("div", y, other=2), dim=-1)]
  if post_transform == "SOFTMAX":
    return [None, b("softmax", y, dim=-1)]
  return [None, b("sigmoid", y) if post_transform == "LOGISTIC" else y]


TABLE: dict[str, Translation] = {
  "ImageScaler": _image_scaler,
  "ai.onnx.ml.LinearClassifier": _linear_classifier,
  "ai.onnx.ml.Normalizer": _normalizer,
  "ai.onnx.ml.Scaler": _scaler,
}
