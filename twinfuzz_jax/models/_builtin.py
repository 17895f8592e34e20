"""The built-in architectures, as networks."""

import dataclasses
import functools
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from twinfuzz_jax import _errors
from twinfuzz_jax.models import _blocks, _classifier, _lenet, _resnet
from twinfuzz_jax.models._classifier import Arrays, Layer

_MODULES: dict[str, Callable[..., nnx.Module]] = {
  "lenet1": functools.partial(_lenet.LeNet, filters=(4, 12), hidden=()),
  "lenet4": functools.partial(_lenet.LeNet, filters=(6, 16), hidden=(84,)),
  "lenet5": functools.partial(_lenet.LeNet, filters=(6, 16), hidden=(120, 84)),
  "resnet20": _resnet.ResNet20,
}
ARCHITECTURES = tuple(_MODULES)


def _name(path: Sequence[Any]) -> str:
  return "/".join(map(str, path))


def _arrays(module: nnx.Module, which: Any) -> Arrays:
  variables = nnx.to_flat_state(nnx.state(module, which))
  return {_name(path): variable.get_value() for path, variable in variables}


@dataclasses.dataclass(frozen=True)
class Builtin:
  """An NNX architecture as a pure function of flat dictionaries of arrays."""

  architecture: str
  input_shape: tuple[int, ...]
  num_classes: int

  format = "builtin"

  def __post_init__(self) -> None:
    if self.architecture not in _MODULES:
      raise _errors.unknown("architecture", self.architecture, _MODULES)

  @classmethod
  def restore(cls, _: pathlib.Path, source: Mapping[str, Any]) -> "Builtin":
    shape = tuple(source["input_shape"])
    return cls(source["architecture"], shape, source["num_classes"])

  def save(self, folder: pathlib.Path, params: Arrays, state: Arrays) -> dict[str, Any]:
    return dataclasses.asdict(self)

  def init(self, key: jax.Array) -> tuple[Arrays, Arrays]:
    """Fresh `params` and `state`."""
    module = self._module(key)
    return _arrays(module, nnx.Param), _arrays(module, nnx.Not(nnx.Param))

  def apply(
    self, params: Arrays, state: Arrays, images: jax.Array, key: jax.Array | None
  ) -> _classifier.Outputs:
    return self._run(params, state, images, key)[0]

  @property
  def layers(self) -> tuple[Layer, ...]:
    return _layers(self)

  def _module(self, key: jax.Array) -> nnx.Module:
    build = _MODULES[self.architecture]
    return build(self.input_shape, self.num_classes, rngs=nnx.Rngs(key))

  def _run(
    self, params: Arrays, state: Arrays, images: jax.Array, key: jax.Array | None
  ) -> tuple[_classifier.Outputs, tuple[Layer, ...]]:
    graph, blank = _structure(self)
    arrays = params | state
    filled = nnx.map_state(lambda path, v: v.replace(arrays[_name(path)]), blank)
    module = nnx.merge(graph, filled, copy=True)
    run = _blocks.Pass(key)
    logits = module(images, run)

    paths = {id(child): _name(path) for path, child in nnx.iter_modules(module)}
    layers, activations = [], {}
    for i, (kind, value, child) in enumerate(run.records):
      name = f"{kind}{i}" if child is None else paths[id(child)]
      keys = (f"{name}/{leaf}" for leaf in ("kernel", "scale", "bias"))
      weights = tuple(k for k in keys if k in params)
      layers.append(Layer(name, kind, value.shape[1:], weights))
      activations[name] = value
    state = _arrays(module, nnx.Not(nnx.Param))
    return _classifier.Outputs(logits, state, activations), tuple(layers)


@functools.cache
def _structure(network: Builtin) -> tuple[Any, Any]:
  return nnx.split(nnx.eval_shape(lambda: network._module(jax.random.key(0))))


@functools.cache
def _layers(network: Builtin) -> tuple[Layer, ...]:
  found: list[Layer] = []

  def trace() -> None:
    weights = network.init(jax.random.key(0))
    found.extend(network._run(*weights, jnp.zeros((1, *network.input_shape)), None)[1])

  jax.eval_shape(trace)
  return tuple(found)


def create(
  architecture: str,
  input_shape: Sequence[int],
  classes: int | Sequence[str],
  *,
  seed: int = 0,
) -> _classifier.Classifier:
  """An untrained model.

  Args:
    architecture: One of `ARCHITECTURES`.
    input_shape: Height, width and channels.
    classes: Their names, or their number.
    seed: Draws the weights.
  """
  names = tuple(map(str, range(classes) if isinstance(classes, int) else classes))
  if len(names) < 2:
    raise _errors.InputError(
      f"A classifier needs two classes or more, not {len(names)}. Check the labels."
    )
  network = Builtin(architecture, tuple(input_shape), len(names))
  # This generator compiles many times faster than the default one.
  key = jax.random.key(seed, impl="rbg")
  params, state = _init(network, key)
  return _classifier.Classifier(params, state, network, network.input_shape, names)


_init = jax.jit(Builtin.init, static_argnums=0)
