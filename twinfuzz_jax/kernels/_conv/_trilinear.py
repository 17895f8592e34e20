"""Primitives for layers that are linear in each of image, weights and output.

Such a layer is one form T(x, w, y). Its forward pass and both gradients each
compute one of the three from the other two, so a single primitive with a
`wanted` parameter is closed under differentiation, to any order.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from twinfuzz_jax._runtime import _chunks
from twinfuzz_jax._runtime import _jax_internals as internals

IMAGE, WEIGHTS, OUTPUT = range(3)


def total(terms: Sequence[jax.Array], like: jax.Array) -> jax.Array:
  return functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(like)


def define(
  primitive: internals.Primitive,
  plain: Callable[..., Any],
  cpu: Callable[..., Any],
) -> None:
  """Gives a primitive its eager form, and its lowerings: `plain` for accelerators."""

  @functools.cache
  def compiled(**params: Any) -> Callable[..., Any]:
    return jax.jit(functools.partial(primitive.bind, **params))

  def eager(*operands: jax.Array, **params: Any) -> Any:
    with jax.disable_jit(False):
      return compiled(**params)(*operands)

  primitive.def_impl(eager)
  internals.set_lowering(primitive, plain, None)
  internals.set_lowering(primitive, cpu, "cpu")


def batch(
  bind: Callable[..., Any],
  operands: Sequence[jax.Array],
  axes: Sequence[int | None],
  per_image: Sequence[bool],
) -> Any:
  """Maps `bind`, as one larger batch when only per-image operands are mapped."""
  size = next(a.shape[i] for a, i in zip(operands, axes, strict=True) if i is not None)

  def leading(a: jax.Array, axis: int | None) -> jax.Array:
    if axis is None:
      return jnp.broadcast_to(a, (size, *a.shape))
    return jnp.moveaxis(a, axis, 0)

  rows = list(zip(operands, axes, per_image, strict=True))
  if any(axis is not None and not folds for _, axis, folds in rows):
    return jax.lax.map(lambda row: bind(*row), [leading(a, i) for a, i, _ in rows])
  lead = next(leading(a, i) for a, i, folds in rows if folds).shape[:2]
  folded = [jax.lax.collapse(leading(a, i), 0, 2) if f else a for a, i, f in rows]
  results = _chunks.by_device(bind, *folded, per_image=per_image)
  return jax.tree.map(lambda a: a.reshape(lead + a.shape[1:]), results)


def primitive(
  name: str, plain: Callable[..., jax.Array], cpu: Callable[..., jax.Array]
) -> internals.Primitive:
  """A primitive `(a, b, *masks, wanted, shape, **settings)`.

  `a` and `b` are the two of (x, w, y) that are not wanted, in that order, and
  `shape` is the result's. Masks are per image and have no derivative. The matmul
  precision is one of the settings, since lowering no longer sees the one in force.
  """
  p = internals.Primitive(name)
  define(p, plain, cpu)
  p.def_abstract_eval(lambda a, *_, shape, **__: a.update(shape=shape, weak_type=False))

  def given(wanted: int) -> list[int]:
    return [role for role in range(3) if role != wanted]

  def transpose(
    cotangent: Any,
    a: Any,
    b: Any,
    *masks: Any,
    wanted: int,
    shape: tuple[int, ...],
    **rest: Any,
  ) -> list[Any]:
    results: list[Any] = [None] * (2 + len(masks))
    if not isinstance(cotangent, internals.Zero):
      roles = dict(zip(given(wanted), (a, b), strict=True)) | {wanted: cotangent}
      which = 0 if internals.is_undefined_primal(a) else 1
      role = given(wanted)[which]
      operands = [roles[other] for other in given(role)]
      results[which] = p.bind(
        *operands, *masks, wanted=role, shape=roles[role].aval.shape, **rest
      )
    return results

  def batched(
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    wanted: int,
    shape: tuple[int, ...],
    **rest: Any,
  ) -> tuple[jax.Array, int]:
    def bind(a: jax.Array, b: jax.Array, *masks: jax.Array) -> jax.Array:
      batch_size = len(b if wanted == IMAGE else a)
      size = shape if wanted == WEIGHTS else (batch_size, *shape[1:])
      return p.bind(a, b, *masks, wanted=wanted, shape=size, **rest)

    # The weights' gradient sums over the batch, so it cannot absorb an axis.
    roles = given(wanted) + [OUTPUT] * (len(operands) - 2)
    per_image = [WEIGHTS not in (role, wanted) for role in roles]
    return batch(bind, operands, axes, per_image), 0

  def jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, jax.Array]:
    (a, b, *masks), (da, db, *_) = primals, tangents
    result = p.bind(*primals, **params)
    terms = [
      p.bind(*pair, *masks, **params)
      for pair in ((da, b), (a, db))
      if not any(isinstance(factor, internals.Zero) for factor in pair)
    ]
    return result, total(terms, result)

  internals.set_rules(p, jvp=jvp, vmap=batched, transpose=transpose)
  return p
