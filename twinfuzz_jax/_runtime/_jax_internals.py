"""Everything that this package takes from the parts of JAX that may change.

JAX promises no stability for these names, so no other file imports them. Check this
file first when raising the bound on jax in `setup.py`.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import distributed
from jax.extend import core
from jax.interpreters import ad, batching, mlir

# A jaxpr is JAX's record of a traced function. A closed one carries its constants.
# From jax 0.11 the two are one class, and a jaxpr's `.jaxpr` is the jaxpr itself.
Jaxpr = core.Jaxpr
ClosedJaxpr = core.ClosedJaxpr
Equation = core.JaxprEqn
Var = core.Var
Literal = core.Literal
Primitive = core.Primitive
Tracer = jax.core.Tracer
Zero = ad.Zero  # A derivative that is known to be zero.
is_undefined_primal = ad.is_undefined_primal


def inner_jaxprs(equation: Equation) -> Iterator[Jaxpr]:
  """The bodies of a call, a loop or a branch; of a choice by platform, the CPU's."""
  for i, platforms in enumerate(equation.params.get("branches_platforms") or ()):
    if platforms is None or "cpu" in platforms:  # The default, None, comes last.
      return iter([equation.params["branches"][i].jaxpr])
  return core.jaxprs_in_params(equation.params)


def close(jaxpr: Any) -> ClosedJaxpr:
  """A jaxpr with its constants, whether or not it came with any."""
  return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def bind(equation: Equation, params: Any, *operands: Any) -> list[Any]:
  """Applies an equation's primitive to other operands."""
  primitive = equation.primitive
  result = primitive.bind(*operands, **primitive.get_bind_params(params))
  return list(result) if primitive.multiple_results else [result]


def is_relu(equation: Equation | None) -> bool:
  """Whether this is a call of `jax.nn.relu`, which has no primitive of its own."""
  if equation is None or equation.primitive.name != "custom_jvp_call":
    return False
  source = equation.params["call_jaxpr"].jaxpr.debug_info.func_src_info
  return source.startswith("relu at ") and "jax/_src/nn/" in source


def matmul_precision() -> str | None:
  return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]


def exchange(name: str, text: str) -> tuple[int, list[str]]:
  """This process's number, and every process's text, without starting a backend."""
  state, timeout_ms = distributed.global_state, 300_000
  client: Any = state.client
  client.key_value_set(f"twinfuzz/{name}/{state.process_id}", text)
  return state.process_id, [
    client.blocking_key_value_get(f"twinfuzz/{name}/{i}", timeout_ms)
    for i in range(state.num_processes)
  ]


def set_local_device_ids(ids: list[int]) -> None:
  """As that argument of `jax.distributed.initialize`, unless it was given."""
  if jax.config.values["jax_cuda_visible_devices"] == "all":
    jax.config.update("jax_cuda_visible_devices", ",".join(map(str, ids)))


def set_lowering(
  primitive: Primitive, function: Callable[..., Any], platform: str | None
) -> None:
  """Compiles a primitive as `function` on a platform; for None, on all others."""
  rule = mlir.lower_fun(function, multiple_results=primitive.multiple_results)
  mlir.register_lowering(primitive, rule, platform=platform)


def set_rules(
  primitive: Primitive,
  *,
  jvp: Callable[..., Any],
  vmap: Callable[..., Any],
  transpose: Callable[..., Any] | None = None,
) -> None:
  """Tells JAX how to differentiate a primitive, and how to map it over a batch."""
  ad.primitive_jvps[primitive] = jvp
  batching.primitive_batchers[primitive] = vmap
  if transpose:
    ad.primitive_transposes[primitive] = transpose
