"""Makes a network of any model that JAX can trace: Keras, Flax or a function."""

import collections
import contextlib
import dataclasses
import functools
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from twinfuzz_jax import _errors
from twinfuzz_jax._runtime import _jax_internals as internals
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.models import _classifier, _fingerprint
from twinfuzz_jax.models._classifier import Arrays, Layer, Outputs
from twinfuzz_jax.models._jaxpr import _rewrite

Records = list[tuple[Layer, jax.Array]]

_RESHAPES = {"reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "copy"}
_POINTWISE = {"add", "sub", "mul", "div", "max", "tanh", "logistic", "custom_jvp_call"}
_KINDS = {
  "conv_general_dilated": "conv",
  "dot_general": "dense",
  "reduce_window_max": "pool",
  "reduce_window_sum": "pool",
}


class Source(Protocol):
  """A model in its own framework."""

  format: str
  origin: str  # Tells apart models that compute alike but are saved differently.
  definition: str | None  # The `module:function` whose code a saved copy needs.
  has_code: bool  # Whether any of the user's own code runs in it.
  traces_alike: bool  # Whether two traces that differ show a side effect.

  def description(self) -> object:
    """Its structure as JSON, in terms that an upgrade of a library leaves alone."""

  def weights(self) -> tuple[Arrays, Arrays]:
    """Its `params` and `state`."""

  def run(
    self, params: Arrays, state: Arrays, images: jax.Array, key: jax.Array | None
  ) -> tuple[Any, Arrays, Records]:
    """Its output, its next state, and its layers' outputs if it can tell them."""

  def save(
    self, folder: pathlib.Path, params: Arrays, state: Arrays
  ) -> Mapping[str, Any]:
    """As `Network.save`."""


@dataclasses.dataclass(frozen=True)
class Traced:
  """A source's computation, up to its logits, on the fast convolution.

  Attributes:
    origin: See `Source`.
    program: A hash of the traced computation, by which compiled code is cached. It
      differs between releases of JAX.
    structure: A hash of the network that is the same under any release.
    definition: See `Source`.
  """

  format: str
  origin: str
  program: str
  structure: str = dataclasses.field(repr=False, compare=False)
  definition: str | None = dataclasses.field(repr=False, compare=False)
  layers: tuple[Layer, ...] = dataclasses.field(repr=False)
  apply: Callable[..., Outputs] = dataclasses.field(repr=False, compare=False)
  save: Callable[..., Mapping[str, Any]] = dataclasses.field(repr=False, compare=False)


def _trace(
  source: Source, *args: Any
) -> tuple[internals.ClosedJaxpr, Any, list[Layer]]:
  """A jaxpr without nested `jit`s, its result's structure, and the source's layers."""
  layers: list[Layer] = []

  def run(
    params: Arrays, state: Arrays, images: jax.Array, key: jax.Array | None
  ) -> Any:
    output, state, records = source.run(params, state, images, key)
    layers.extend(layer for layer, _ in records)
    return _only_array(output, len(images)), state, [value for _, value in records]

  closed, shapes = jax.make_jaxpr(_rewrite.rewritten(run, {}), return_shape=True)(*args)
  return closed, jax.tree.structure(shapes), layers


def _only_array(output: object, batch: int) -> jax.Array:
  leaves = jax.tree.leaves(output)
  one_matrix = len(leaves) == 1 and jnp.shape(leaves[0])[:-1] == (batch,)
  if one_matrix and jnp.issubdtype(leaves[0].dtype, jnp.floating):
    return leaves[0]
  found = ", ".join(jax.typeof(leaf).str_short() for leaf in leaves) or "nothing"
  raise _errors.InputError(
    f"For a batch of {batch}, the model returns {found}. It must return one float "
    f"array of shape [{batch}, classes]: the logits, or their softmax."
  )


def _behind_activation(jaxpr: internals.Jaxpr, output: Any) -> Any:
  """The variable whose softmax or sigmoid `output` is; else `output`.

  The logarithm of the probabilities would be infinite on a confident model.
  """
  makers = {v: equation for equation in jaxpr.eqns for v in equation.outvars}

  def operands(atom: Any, primitive: str) -> Sequence[Any]:
    while isinstance(atom, internals.Var) and atom in makers:
      name = makers[atom].primitive.name
      if name == primitive:
        return makers[atom].invars
      if name not in _RESHAPES:
        break
      atom = makers[atom].invars[0]
    return ()

  logits = output
  if sigmoid := operands(output, "logistic"):
    logits = sigmoid[0]
  elif call := operands(output, "custom_jvp_call"):
    if any(e.invars is call and _is_softmax_call(e) for e in jaxpr.eqns):
      logits = call[0]
  elif ratio := operands(output, "div"):
    powers, total = operands(ratio[0], "exp"), operands(ratio[1], "reduce_sum")
    batch = output.aval.shape[0]
    sums = ratio[1].aval
    per_image = output.aval.size > batch and sums.shape[:1] == (sums.size,) == (batch,)
    if powers and total and per_image and operands(total[0], "exp") == powers:
      shift = operands(powers[0], "sub")
      logits = shift[0] if shift and shift[1].aval == ratio[1].aval else powers[0]
  return logits if logits.aval.size == output.aval.size else output


def _is_softmax_call(equation: internals.Equation) -> bool:
  """Newer releases of JAX trace a softmax as one call, with its steps inside."""
  if equation.primitive.name != "custom_jvp_call" or len(equation.invars) != 1:
    return False
  (body,) = internals.inner_jaxprs(equation)
  result: Any = body.outvars[0]
  if len(body.outvars) != 1 or result.aval.ndim < 2:
    return False
  logits = _behind_activation(body, result)
  return logits is not result and logits is body.invars[0]


def _find_layers(
  jaxpr: internals.Jaxpr, names: Sequence[str], images: internals.Var
) -> list[tuple[Layer, Any]]:
  """Each convolution, product and pooling, after its bias, scaling and activation."""

  def variables(equation: internals.Equation) -> list[internals.Var]:
    return [v for v in equation.invars if isinstance(v, internals.Var)]

  uses = collections.Counter(v for e in jaxpr.eqns for v in variables(e))
  keys = dict(zip(jaxpr.invars, names, strict=False))
  from_images = {images}
  found: list[tuple[Layer, Any]] = []
  for equation in jaxpr.eqns:
    name, inputs = equation.primitive.name, variables(equation)
    varying = [v for v in inputs if v in from_images]
    weights = tuple(keys[v] for v in inputs if v in keys)
    if not varying:
      if weights and name in _RESHAPES:
        keys[equation.outvars[0]] = weights[0]
      continue
    from_images.update(equation.outvars)
    if len(varying) != 1 or len(equation.outvars) != 1:
      continue
    result: Any = equation.outvars[0]
    shape = result.aval.shape
    if name in _KINDS and shape[:1] == images.aval.shape[:1]:  # type: ignore[attr-defined]
      kind, axis = _KINDS[name], _unit_axis(equation)
      found.append(
        (Layer(f"{kind}{len(found)}", kind, shape[1:], weights, axis), result)
      )
    elif found and name in _POINTWISE and found[-1][1] is varying[0]:
      layer = found[-1][0]
      if uses[varying[0]] == 1 and shape[1:] == layer.shape:
        if name == "add" and len(layer.weights) == 1:
          layer = layer._replace(weights=layer.weights + weights)
        found[-1] = layer, result
  return found


def _unit_axis(equation: internals.Equation) -> int:
  numbers = equation.params.get("dimension_numbers")
  if isinstance(numbers, jax.lax.ConvDimensionNumbers):
    return numbers.rhs_spec[0] - len(numbers.rhs_spec)
  return 0 if numbers and tuple(numbers[0][1]) == (1,) else -1


def _run(
  source: Source,
  params: Arrays,
  state: Arrays,
  images: jax.Array,
  key: jax.Array | None,
) -> tuple[Outputs, tuple[Layer, ...], internals.ClosedJaxpr]:
  closed, structure, layers = _trace(source, params, state, images, key)
  jaxpr = closed.jaxpr
  output, next_state, recorded = jax.tree.unflatten(structure, jaxpr.outvars)
  found = list(zip(layers, recorded, strict=True)) or _find_layers(
    jaxpr, sorted(params), jaxpr.invars[len(params) + len(state)]
  )
  operands = jax.tree.leaves((params, state, images, key))
  read = _rewrite.replay(closed, operands, _rewrite.FAST)

  scores = _behind_activation(jaxpr, output)
  logits = jnp.reshape(read(scores), output.aval.shape).astype(images.dtype)
  if scores is not output and found and found[-1][0].kind == "activation":
    found.pop()
  records = [(layer, read(variable)) for layer, variable in found]
  is_last = found and any(found[-1][1] is v for v in (output, scores))
  if is_last and found[-1][0].shape == logits.shape[1:]:
    records[-1] = records[-1][0], logits
  if logits.shape[1] == 1:  # The log-odds of the second of two classes.
    logits = jnp.pad(logits, ((0, 0), (1, 0)))
  if not records or records[-1][1] is not logits:
    name = f"logits:{len(records)}"
    records.append((Layer(name, "other", logits.shape[1:]), logits))
  activations = {layer.name: value for layer, value in records}
  outputs = Outputs(logits, jax.tree.map(read, next_state), activations)
  return outputs, tuple(layer for layer, _ in records), closed


def classifier(source: Source, input_shape: Sequence[int]) -> _classifier.Classifier:
  """The source with its present weights, for images of `input_shape`."""
  params, state = source.weights()
  description = source.description()  # Before a call can leave anything in the model.
  images = jax.ShapeDtypeStruct((2, *input_shape), jnp.float32)
  traces: list[tuple[tuple[Layer, ...], internals.ClosedJaxpr]] = []

  def trace(params: Arrays, state: Arrays, images: jax.Array) -> None:
    traces.append(_run(source, params, state, images, None)[1:])

  # The digest must not depend on the precision that the caller has set.
  with jax.default_matmul_precision("highest"):
    try:
      jax.eval_shape(trace, params, state, images)
    except _errors.InputError:
      raise
    except Exception as error:
      raise _misfit(source, tuple(input_shape), error) from error
    layers, inference = traces[0]
    jaxprs = [inference]
    if source.traces_alike:
      again = _trace(source, params, state, images, None)[0]
      if _rewrite.digest(again) != _rewrite.digest(inference):
        _progress.log.warning(
          "Identical calls of the model disagree. Compiled code keeps one call's "
          "random numbers or other side effects; make the model deterministic."
        )
    if params:
      # A model that only fails to train can still be tested.
      with contextlib.suppress(Exception):
        jaxprs.append(_trace(source, params, state, images, jax.random.key(0))[0])

  apply = jax.jit(lambda *args: _run(source, *args)[0], inline=True)
  parts = [source.origin, description, tuple(input_shape)]
  if source.has_code:
    parts.append(_fingerprint.outline(layers, inference))
  network: Any = Traced(
    format=source.format,
    origin=source.origin,
    program=_rewrite.digest(*jaxprs),
    structure=_fingerprint.hashed(parts),
    definition=source.definition,
    layers=layers,
    apply=apply,
    save=source.save,
  )
  names = tuple(map(str, range(layers[-1].shape[0])))
  return _classifier.Classifier(params, state, network, tuple(input_shape), names)


def _misfit(
  source: Source, shape: tuple[int, ...], error: Exception
) -> _errors.InputError:
  """Explains why a model cannot be traced on images of `shape`."""
  trace = functools.partial(_trace, source, *source.weights())
  with contextlib.suppress(Exception):
    trace(jax.ShapeDtypeStruct((2, shape[2], *shape[:2]), jnp.float32), None)
    return _errors.InputError(
      f"The model takes channels first, {(shape[2], *shape[:2])}, but images here are "
      f"{shape} (height, width, channels). Begin it with x.transpose(0, 3, 1, 2)."
    )
  cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
  return _errors.InputError(
    f"The model fails on a batch of images of shape {shape} (height, width, channels), "
    f"with {cause}. Check the data and `input_shape=(HEIGHT, WIDTH, CHANNELS)`, and "
    "that jax.jit can trace it."
  )
