"""Replays a jaxpr with the convolution and pooling that stay fast inside loops."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from twinfuzz_jax import kernels
from twinfuzz_jax._runtime import _jax_internals as internals
from twinfuzz_jax.models._jaxpr import _fusion

# Each computes an equation's result, or returns None to leave the equation as it is.
Swaps = Mapping[str, Callable[..., jax.Array | None]]


def _conv(
  x: jax.Array,
  kernel: jax.Array,
  *,
  window_strides: Sequence[int],
  padding: Sequence[tuple[int, int]],
  lhs_dilation: Sequence[int],
  rhs_dilation: Sequence[int],
  dimension_numbers: jax.lax.ConvDimensionNumbers,
  feature_group_count: int,
  batch_group_count: int,
  precision: tuple[jax.lax.Precision, ...] | None,
  preferred_element_type: np.dtype | None,
  **_: object,
) -> jax.Array | None:
  ordinary = x.ndim == 4 and set(lhs_dilation) == {1} and batch_group_count == 1
  if not (ordinary and x.dtype == kernel.dtype == (preferred_element_type or x.dtype)):
    return None
  if not jnp.issubdtype(x.dtype, jnp.floating) or np.min(padding) < 0:
    return None
  (n, c, h, w), (o, i, *window), (on, oc, oh, ow) = dimension_numbers
  with contextlib.ExitStack() as stack:
    if isinstance(precision, tuple):
      stack.enter_context(jax.default_matmul_precision(precision[0].name.lower()))
    y = kernels.grouped_conv(
      jnp.transpose(x, (n, h, w, c)),
      jnp.transpose(kernel, (*window, i, o)),
      strides=(window_strides[0], window_strides[1]),
      padding=tuple(padding),
      dilation=(rhs_dilation[0], rhs_dilation[1]),
      groups=feature_group_count,
    )
  return jnp.moveaxis(y, (0, 1, 2, 3), (on, oh, ow, oc))


def _pool(
  pool: Callable[..., jax.Array],
  x: jax.Array,
  *,
  window_dimensions: Sequence[int],
  window_strides: Sequence[int],
  padding: Sequence[tuple[int, int]],
  base_dilation: Sequence[int],
  window_dilation: Sequence[int],
) -> jax.Array | None:
  if x.ndim != 4 or {*base_dilation, *window_dilation} != {1} or np.min(padding) < 0:
    return None
  settings = list(zip(window_dimensions, window_strides, padding, strict=True))
  for h, w, c in ((1, 2, 3), (2, 3, 1)):
    untouched = settings[0] == settings[c] == (1, 1, (0, 0))
    if untouched and jnp.issubdtype(x.dtype, jnp.floating):
      y = pool(jnp.moveaxis(x, c, 3), *zip(settings[h], settings[w], strict=True))
      return jnp.moveaxis(y, 3, c)
  return None


FAST: Swaps = {
  "conv_general_dilated": _conv,
  "reduce_window_max": functools.partial(_pool, kernels.max_pool),
  "reduce_window_sum": functools.partial(_pool, kernels.sum_pool),
}


def primitives(jaxpr: internals.Jaxpr) -> Iterator[str]:
  """The name of each equation's primitive, at any depth."""
  for equation in jaxpr.eqns:
    yield equation.primitive.name
    for inner in internals.inner_jaxprs(equation):
      yield from primitives(inner)


def constants(closed: internals.ClosedJaxpr) -> Iterator[Any]:
  """The arrays and numbers that a traced function closed over, at any depth."""
  yield from closed.consts
  for equation in closed.jaxpr.eqns:
    yield from (v.val for v in equation.invars if isinstance(v, internals.Literal))
    for value in equation.params.values():
      for inner in value if isinstance(value, tuple) else [value]:
        if isinstance(inner, internals.ClosedJaxpr | internals.Jaxpr):
          yield from constants(internals.close(inner))


def replay(
  closed: internals.ClosedJaxpr, operands: Sequence[Any], swaps: Swaps
) -> Callable[[Any], Any]:
  """Evaluates a jaxpr with nested `jit`s inlined; returns a reader of its variables."""
  jaxpr = closed.jaxpr
  values = dict(zip(jaxpr.constvars, closed.consts, strict=True))
  values.update(zip(jaxpr.invars, operands, strict=True))

  def read(atom: Any) -> Any:
    return atom.val if isinstance(atom, internals.Literal) else values[atom]

  makers = {v: equation for equation in jaxpr.eqns for v in equation.outvars}
  for equation in jaxpr.eqns:
    with equation.ctx.manager:
      results: Any = [_fusion.of_equation(equation, makers, read) if swaps else None]
      if results[0] is None:
        results = _equation(equation, swaps, *map(read, equation.invars))
    values.update(zip(equation.outvars, results, strict=True))
  return read


def _call(closed: internals.ClosedJaxpr, swaps: Swaps, *operands: Any) -> list[Any]:
  return list(map(replay(closed, operands, swaps), closed.jaxpr.outvars))


def rewritten(function: Callable[..., Any], swaps: Swaps) -> Callable[..., Any]:
  """`function` of pytrees, traced anew and replayed at each call."""

  def call(*args: Any) -> Any:
    closed, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*args)
    results = _call(closed, swaps, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)

  return call


def _equation(equation: internals.Equation, swaps: Swaps, *operands: Any) -> list[Any]:
  name, params = equation.primitive.name, equation.params
  original = functools.partial(internals.bind, equation, params)
  if name == "jit":
    return _call(params["jaxpr"], swaps, *operands)
  if name in swaps:
    result = swaps[name](*operands, **params)
    return original(*operands) if result is None else [result]
  inside = (p for inner in internals.inner_jaxprs(equation) for p in primitives(inner))
  if not swaps.keys() & inside:
    return original(*operands)

  if name == "custom_jvp_call":
    custom = jax.custom_jvp(functools.partial(_call, params["call_jaxpr"], swaps))
    custom.defjvp(rewritten(functools.partial(jax.jvp, original), swaps))
    return custom(*operands)
  if name == "remat2":
    body = functools.partial(_call, internals.close(params["jaxpr"]), swaps)
    return jax.checkpoint(body, policy=params["policy"])(*operands)

  def swapped(value: Any) -> Any:  # The bodies of loops and branches.
    if isinstance(value, internals.ClosedJaxpr):
      return jax.make_jaxpr(functools.partial(_call, value, swaps))(*value.in_avals)
    return tuple(map(swapped, value)) if type(value) is tuple else value

  return internals.bind(equation, {k: swapped(v) for k, v in params.items()}, *operands)


def digest(*jaxprs: internals.ClosedJaxpr) -> str:
  """A hash of what the jaxprs compute, alike in any process with this JAX release."""
  total = hashlib.sha256()

  def add_equations(jaxpr: internals.Jaxpr) -> None:
    numbers = {v: i for i, v in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def number(atom: Any) -> Any:
      return (
        np.asarray(atom.val) if isinstance(atom, internals.Literal) else numbers[atom]
      )

    add([v.aval.str_short() for v in jaxpr.invars])
    for e in jaxpr.eqns:
      add([e.primitive.name, list(map(number, e.invars)), sorted(e.params.items())])
      numbers.update({v: len(numbers) + i for i, v in enumerate(e.outvars)})
    add(list(map(number, jaxpr.outvars)))

  def add(value: Any) -> None:
    if isinstance(value, internals.ClosedJaxpr):
      add(1 + len(value.consts))
      add_equations(value.jaxpr)
      for constant in value.consts:
        add(constant)
    elif isinstance(value, internals.Jaxpr):
      add_equations(value)
    elif isinstance(value, list | tuple):
      add(len(value))
      for item in value:
        add(item)
    elif hasattr(value, "__array__") and hasattr(value, "shape"):
      is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
      total.update(
        np.asarray(jax.random.key_data(value) if is_key else value).tobytes()
      )
    elif not callable(value) and not hasattr(value, "call_wrapped"):
      total.update(re.sub(r" at 0x\w+", "", f"{value!r},").encode())

  add(jaxprs)
  return total.hexdigest()[:16]
