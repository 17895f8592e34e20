"""Flax modules and plain functions as sources. Their code is never stored."""

import dataclasses
import inspect
import pathlib
from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx, serialization

from twinfuzz_jax import _errors, _plugins
from twinfuzz_jax.models._classifier import Arrays, Classifier
from twinfuzz_jax.models._jaxpr import _describe_code, _traced

# The usual names of a module's switch, with the value that means training.
_SWITCHES = {
  "train": True,
  "training": True,
  "is_training": True,
  "deterministic": False,
  "use_running_average": False,
}


def _switches(names: Container[str], training: bool) -> dict[str, Any]:
  return {name: on == training for name, on in _SWITCHES.items() if name in names}


def _name(path: jax.tree_util.KeyPath) -> str:
  return jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value")


def _flat(tree: Any) -> Arrays:
  return {_name(path): jnp.asarray(a) for path, a in jax.tree.leaves_with_path(tree)}


def _filled(tree: Any, arrays: Arrays) -> Any:
  return jax.tree.map_with_path(lambda path, _: arrays[_name(path)], tree)


class _Function:
  """A function of a batch. Whatever weights it has are constants."""

  format = "jax"
  has_code = True
  traces_alike = True

  def __init__(self, model: Any, definition: str | None) -> None:
    self.model = model
    self.definition = definition
    self.origin = _plugins.fingerprint(definition) if definition else "live"

  def description(self) -> object:
    return _describe_code.describe(self.model)

  def weights(self) -> tuple[Arrays, Arrays]:
    return {}, {}

  def run(
    self, params: Arrays, state: Arrays, images: jax.Array, key: jax.Array | None
  ) -> tuple[Any, Arrays, _traced.Records]:
    return self.model(images), state, []

  def variables(self, arrays: Arrays) -> Any:
    """The arrays in the tree that the model's own framework loads."""
    return None

  def save(self, folder: pathlib.Path, params: Arrays, state: Arrays) -> dict[str, Any]:
    if variables := self.variables(params | state):
      (folder / "model.msgpack").write_bytes(serialization.to_bytes(variables))
    return {"definition": self.definition}


class _Nnx(_Function):
  def __init__(self, module: nnx.Module, definition: str | None) -> None:
    super().__init__(nnx.clone(module), definition)
    parts: Any = nnx.split(self.model, nnx.Param, nnx.RngState, ...)
    self.graph, self.params, self.rngs, self.rest = parts

  def weights(self) -> tuple[Arrays, Arrays]:
    return _flat(self.params), _flat(self.rest)

  def run(
    self, params: Arrays, state: Arrays, images: jax.Array, key: jax.Array | None
  ) -> tuple[Any, Arrays, _traced.Records]:
    parts = _filled(self.params, params), self.rngs, _filled(self.rest, state)
    module = nnx.merge(self.graph, *parts, copy=True)
    arguments = inspect.signature(module.__call__).parameters
    keywords = _switches(arguments, key is not None)
    if "rngs" in arguments:
      keywords["rngs"] = nnx.Rngs(0 if key is None else key)
    if key is None:
      module.eval()
      return module(images, **keywords), state, []
    module.train()
    for i, (_, stream) in enumerate(nnx.iter_graph(module)):
      if isinstance(stream, nnx.RngKey):
        keys = jax.random.split(jax.random.fold_in(key, i), stream.shape)
        stream.set_value(keys)
    output = module(images, **keywords)
    after = _flat(nnx.state(module, nnx.Not(nnx.RngState)))
    return output, {name: after[name] for name in state}, []

  def variables(self, arrays: Arrays) -> Any:
    return nnx.to_pure_dict(_filled(nnx.merge_state(self.params, self.rest), arrays))


class _Linen(_Function):
  def __init__(self, module: linen.Module, tree: Any, definition: str | None) -> None:
    super().__init__(module, definition)
    if "params" not in tree:
      raise _errors.InputError(
        f'The variables of the Linen module have no "params", only {list(tree)}. '
        'Return all that module.init returns, or (module, {"params": params}).'
      )
    self.tree = dict(tree)

  def weights(self) -> tuple[Arrays, Arrays]:
    rest = {name: tree for name, tree in self.tree.items() if name != "params"}
    return _flat({"params": self.tree["params"]}), _flat(rest)

  def run(
    self, params: Arrays, state: Arrays, images: jax.Array, key: jax.Array | None
  ) -> tuple[Any, Arrays, _traced.Records]:
    training = key is not None
    fields = [field.name for field in dataclasses.fields(self.model)]
    module = self.model.clone(**_switches(fields, training))
    output, changed = module.apply(
      self.variables(params | state),
      images,
      # Streams of any other name fall back on "params".
      rngs={"params": jax.random.key(0) if key is None else key},
      mutable=[name for name in self.tree if name != "params"],
      **_switches(inspect.signature(module.__call__).parameters, training),
    )
    after = _flat(changed) if training else state
    return output, {name: after[name] for name in state}, []

  def variables(self, arrays: Arrays) -> Any:
    return _filled(self.tree, arrays)


def _source(model: object, definition: str | None) -> _traced.Source:
  """Adapts an NNX module, a Linen module with its variables, or a function."""
  match model:
    case nnx.Module():
      return _Nnx(model, definition)
    case (linen.Module() as module, {**variables}):
      return _Linen(module, variables, definition)
    case linen.Module() if model.scope is None:
      raise _errors.InputError(
        "A Linen module holds no weights. Give the pair (module, variables)."
      )
    case linen.Module():
      return _Linen(*model.unbind(), definition)
    case Callable() if not isinstance(model, type):
      return _Function(model, definition)
  raise _errors.InputError(
    f"{definition or 'The model'} gives a {type(model).__name__}. It must give a Flax "
    "NNX module, a pair (Linen module, variables), a function of a batch of images, a "
    "Keras model or a torch.nn.Module."
  )


def from_model(
  model: object, input_shape: tuple[int, ...], definition: str | None
) -> Classifier:
  return _traced.classifier(_source(model, definition), input_shape)
