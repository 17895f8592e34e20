"""Optimisers by name, and one way to step with any optax transformation."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from twinfuzz_jax import _errors, _plugins
from twinfuzz_jax.training import _muon

Arrays = dict[str, jax.Array]
Factory = Callable[..., optax.GradientTransformation]  # From the rate.
Optimizer: TypeAlias = optax.GradientTransformation | Factory

_ADAM = optax.scale_by_adam()


class Counted(NamedTuple):
  """The state of any optimiser but the default, which counts its own steps."""

  count: jax.Array  # type: ignore[assignment]
  inner: optax.OptState


State: TypeAlias = optax.ScaleByAdamState | Counted


def _kernels(params: Arrays) -> dict[str, bool]:
  """Weight decay spares biases and the scales of normalisation layers."""
  return {name: array.ndim > 1 for name, array in params.items()}


def _adam(
  learning_rate: float, *, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8
) -> optax.GradientTransformation:
  return optax.adam(learning_rate, b1, b2, eps)


def _adamw(
  learning_rate: float,
  *,
  weight_decay: float = 0.01,
  b1: float = 0.9,
  b2: float = 0.999,
  eps: float = 1e-8,
) -> optax.GradientTransformation:
  _errors.check_number("weight_decay of adamw", weight_decay, 0)
  return optax.adamw(
    learning_rate, b1, b2, eps, weight_decay=weight_decay, mask=_kernels
  )


def _sgd(
  learning_rate: float,
  *,
  momentum: float = 0.9,
  weight_decay: float = 5e-4,
  nesterov: bool = False,
) -> optax.GradientTransformation:
  _errors.check_number("momentum of sgd", momentum, 0, 1)
  _errors.check_number("weight_decay of sgd", weight_decay, 0)
  return optax.chain(
    optax.add_decayed_weights(weight_decay, _kernels),
    optax.sgd(learning_rate, momentum, nesterov),
  )


def _muon_optimizer(
  learning_rate: float, *, momentum: float = 0.9, weight_decay: float = 0.05
) -> optax.GradientTransformation:
  _errors.check_number("momentum of muon", momentum, 0, 1)
  _errors.check_number("weight_decay of muon", weight_decay, 0)
  return optax.chain(
    _muon.scale_by_muon(momentum),
    optax.add_decayed_weights(weight_decay, _kernels),
    optax.scale_by_learning_rate(learning_rate),
  )


_REGISTRY = _plugins.Registry[optax.GradientTransformation](
  "optimizer",
  optax.GradientTransformation,
  {"adam": _adam, "adamw": _adamw, "sgd": _sgd, "muon": _muon_optimizer},
)


@dataclasses.dataclass(frozen=True)
class Named:
  """A factory with its keywords. Equal ones share their compiled training step."""

  name: str
  function: Factory
  keywords: str  # As JSON, which can be hashed.

  def __call__(self, learning_rate: float) -> optax.GradientTransformation:
    return self.function(learning_rate, **json.loads(self.keywords))


def named_optimizer(name: str, keywords: Mapping[str, Any]) -> Named | None:
  """None stands for the default, plain Adam."""
  if name == "adam" and not keywords:
    return None
  _REGISTRY.build(name, keywords, 1.0)
  return Named(name, _REGISTRY.find(name), json.dumps(keywords, sort_keys=True))


def is_sgd(optimizer: Optimizer | None) -> bool:
  return isinstance(optimizer, Named) and optimizer.name == "sgd"


def _at_rate(optimizer: Optimizer, rate: Any) -> optax.GradientTransformationExtraArgs:
  made = optimizer(rate) if callable(optimizer) else optimizer
  if not isinstance(made, optax.GradientTransformation):
    raise _errors.InputError(
      "`optimizer=` must be an optax transformation, or a function from the learning "
      f"rate to one. It gave a {type(made).__name__}."
    )
  return optax.with_extra_args_support(made)


def _is_key(leaf: Any) -> bool:
  return jnp.issubdtype(jnp.asarray(leaf).dtype, jax.dtypes.prng_key)


def _storable(state: optax.OptState) -> optax.OptState:
  """A checkpoint holds plain arrays, so random keys are kept as their bits."""
  return jax.tree.map(
    lambda a: jax.random.key_data(a) if _is_key(a) else a,
    jax.tree.map(jnp.asarray, state),
  )


def _with_keys(stored: jax.Array, first: jax.Array) -> jax.Array:
  if not _is_key(first):
    return stored
  return jax.random.wrap_key_data(stored, impl=jax.random.key_impl(first))


@functools.partial(jax.jit, static_argnums=0)
def init(optimizer: Optimizer | None, params: Arrays) -> State:
  if optimizer is None:
    return _ADAM.init(params)
  inner = _at_rate(optimizer, jnp.ones(())).init(params)
  return Counted(jnp.zeros((), jnp.int32), _storable(inner))


def update(
  optimizer: Optimizer | None,
  state: State,
  params: Arrays,
  gradient: Arrays,
  rate: jax.Array,
  loss: jax.Array,
) -> tuple[Arrays, State]:
  """The next weights and state. The rate is an array, so it needs no compilation."""
  if optimizer is None:
    updates, state = _ADAM.update(gradient, state)
    return optax.tree.add_scale(params, -rate, updates), state
  assert isinstance(state, Counted)
  made = _at_rate(optimizer, rate)
  inner = jax.tree.map(_with_keys, state.inner, made.init(params))
  updates, inner = made.update(gradient, inner, params, value=loss)
  return optax.apply_updates(params, updates), Counted(
    state.count + 1, _storable(inner)
  )
