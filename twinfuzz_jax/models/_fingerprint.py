"""Names a network's structure, so that a work directory notices a changed model."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from twinfuzz_jax import _plugins
from twinfuzz_jax._runtime import _jax_internals as internals
from twinfuzz_jax.models._classifier import Classifier, Layer
from twinfuzz_jax.models._jaxpr import _describe_code, _rewrite
from twinfuzz_jax.models._zoo import _builtin


def hashed(description: object) -> str:
  return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()


def outline(layers: Sequence[Layer], program: internals.ClosedJaxpr) -> list[object]:
  """What a trace shows under any release of JAX: layers' shapes and constant arrays.

  The arrays include weights that a plain function loaded from a file. Single numbers
  are left out, because JAX's own functions add theirs.
  """
  shapes = [(x.kind, x.shape) for x in layers if x.kind in ("conv", "dense", "pool")]
  arrays = {
    _describe_code.array_hash(constant)
    for constant in _rewrite.constants(program)
    if not isinstance(constant, internals.Tracer)
    and jnp.size(constant) > 1
    and jnp.issubdtype(constant.dtype, jnp.floating)
  }
  return [shapes, sorted(arrays)]


def _trace(classifier: Classifier) -> internals.ClosedJaxpr:
  image = jax.ShapeDtypeStruct((1, *classifier.input_shape), jnp.float32)
  trace = jax.make_jaxpr(lambda *args: classifier.network.apply(*args).logits)
  with jax.default_matmul_precision("highest"):
    return trace(classifier.params, classifier.state, image, None)


def structure(classifier: Classifier) -> str:
  """The same for the same network, whichever JAX, Flax or Keras is installed."""
  network: Any = classifier.network
  # Our networks name their own. Any other is of a class that the user wrote.
  known = getattr(network, "structure", None) or getattr(network, "digest", None)
  return known or hashed(
    [_describe_code.describe(network), outline(network.layers, _trace(classifier))]
  )


def first_release_structure(classifier: Classifier) -> str:
  """As the first release named it: mostly by a hash of the traced program."""
  network: Any = classifier.network
  if isinstance(network, _builtin.Builtin):
    return repr(network)
  if digest := getattr(network, "digest", None):
    return digest
  if not hasattr(network, "program"):
    return _rewrite.digest(_trace(classifier))
  origin = network.origin
  if network.definition:
    origin = _plugins.first_release_fingerprint(network.definition)
  return f"{origin} {network.program}"
