"""The built-in architectures, as networks."""

import dataclasses
import functools
import math
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from twinfuzz_jax import _errors
from twinfuzz_jax.models import _classifier
from twinfuzz_jax.models._classifier import Arrays, Layer
from twinfuzz_jax.models._zoo import (
  _blocks,
  _convnet,
  _inception,
  _lenet,
  _resnet,
  _vgg,
  _vit,
)

_RESNET50 = functools.partial(_resnet.ResNet, depths=(3, 4, 6, 3), width=256)
# These draw their weights in one compiled program, with their own initialisers.
_SHALLOW: dict[str, Callable[..., nnx.Module]] = {
  "lenet1": functools.partial(_lenet.LeNet, filters=(4, 12), hidden=()),
  "lenet4": functools.partial(_lenet.LeNet, filters=(6, 16), hidden=(84,)),
  "lenet5": functools.partial(_lenet.LeNet, filters=(6, 16), hidden=(120, 84)),
  "resnet20": _resnet.ResNet20,
}
# These have a form for small images, and one for large ones.
_BY_SIZE: dict[str, Callable[..., nnx.Module]] = {
  "resnet18": functools.partial(
    _resnet.ResNet, block=_resnet.BasicBlock, depths=(2, 2, 2, 2), width=64
  ),
  "resnet50": functools.partial(_RESNET50, block=_resnet.Bottleneck),
  "resnet50v2": functools.partial(_RESNET50, block=_resnet.PreActivation),
  "vgg16": functools.partial(_vgg.VGG, depths=(2, 2, 3, 3, 3)),
  "vgg19": functools.partial(_vgg.VGG, depths=(2, 2, 4, 4, 4)),
  "inception_v3": _inception.InceptionV3,
  "vit_tiny": functools.partial(_vit.ViT, width=192, heads=3, hidden=768),
  "vit_base": functools.partial(_vit.ViT, width=768, heads=12, hidden=3072),
}
_MODULES: dict[str, Callable[..., nnx.Module]] = {
  **_SHALLOW,
  **_BY_SIZE,
  "convnet4": _convnet.ConvNet4,
  "convnet4_tone": functools.partial(_convnet.ConvNet4, tone=True),
}
ARCHITECTURES = tuple(_MODULES)

Settings = tuple[tuple[str, Any], ...]  # Keywords of a module, sorted by name.
Shapes = dict[str, jax.ShapeDtypeStruct]


def _settings(architecture: str, side: int) -> Settings:
  """The form of an architecture that suits images with this shorter side."""
  if architecture not in _BY_SIZE:
    return ()
  if architecture.startswith("vit"):
    return (("patch", _vit.patch_size(side)),)
  least = _inception.MIN_SIDE if architecture == "inception_v3" else 65
  return (("small", side < least),)


def _name(path: Sequence[object]) -> str:
  return "/".join(map(str, path))


def nnx_arrays(
  module: nnx.Module | nnx.State, which: nnx.filterlib.Filter
) -> dict[str, Any]:
  variables = nnx.to_flat_state(nnx.state(module, which))
  return {_name(path): variable.get_value() for path, variable in variables}


def nnx_filled(graph: nnx.GraphDef, blank: nnx.State, values: Arrays) -> Any:
  """Builds a module from its graph, the shapes of its state, and these arrays."""
  state = nnx.map_state(lambda path, v: v.replace(values[_name(path)]), blank)
  return nnx.merge(graph, state, copy=True)


@dataclasses.dataclass(frozen=True)
class Builtin:
  """An NNX architecture as a pure function of flat dictionaries of arrays."""

  architecture: str
  input_shape: tuple[int, ...]
  num_classes: int
  settings: Settings = ()  # Kept when the image size changes, as the weights need.

  format = "builtin"

  def __post_init__(self) -> None:
    if self.architecture not in _MODULES:
      raise _errors.unknown("architecture", self.architecture, _MODULES)

  @classmethod
  def restore(cls, _: pathlib.Path, source: Mapping[str, Any]) -> "Builtin":
    shape = tuple(source["input_shape"])
    settings = tuple(sorted(source.get("settings", {}).items()))
    return cls(source["architecture"], shape, source["num_classes"], settings)

  def save(self, folder: pathlib.Path, params: Arrays, state: Arrays) -> dict[str, Any]:
    return dataclasses.asdict(self) | {"settings": dict(self.settings)}

  def init(self, key: jax.Array) -> tuple[Arrays, Arrays]:
    """Fresh `params` and `state`."""
    module = self._module(key)
    return nnx_arrays(module, nnx.Param), nnx_arrays(module, nnx.Not(nnx.Param))

  def shapes(self) -> tuple[Shapes, Shapes]:
    """Those of `params` and `state`."""
    _, blank = _structure(self)
    return nnx_arrays(blank, nnx.Param), nnx_arrays(blank, nnx.Not(nnx.Param))

  def apply(
    self, params: Arrays, state: Arrays, images: jax.Array, key: jax.Array | None
  ) -> _classifier.Outputs:
    return self._run(params, state, images, key)[0]

  @property
  def structure(self) -> str:
    return repr(self)

  @property
  def layers(self) -> tuple[Layer, ...]:
    return _layers(self)

  def _module(self, key: jax.Array) -> nnx.Module:
    build = functools.partial(_MODULES[self.architecture], **dict(self.settings))
    return build(self.input_shape, self.num_classes, rngs=nnx.Rngs(key))

  def _run(
    self, params: Arrays, state: Arrays, images: jax.Array, key: jax.Array | None
  ) -> tuple[_classifier.Outputs, tuple[Layer, ...]]:
    module = nnx_filled(*_structure(self), params | state)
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
    state = nnx_arrays(module, nnx.Not(nnx.Param))
    return _classifier.Outputs(logits, state, activations), tuple(layers)


@functools.cache
def _structure(network: Builtin) -> tuple[nnx.GraphDef, nnx.State]:
  return nnx.split(nnx.eval_shape(lambda: network._module(jax.random.key(0))))


@functools.cache
def _layers(network: Builtin) -> tuple[Layer, ...]:
  found: list[Layer] = []

  def trace(params: Arrays, state: Arrays) -> None:
    image = jnp.zeros((1, *network.input_shape))
    found.extend(network._run(params, state, image, None)[1])

  jax.eval_shape(trace, *network.shapes())
  return tuple(found)


def draw_weights(shapes: Shapes, seed: int) -> Arrays:
  """Fresh weights from NumPy, which spares compiling a sampler for each layer."""
  generator = np.random.default_rng(seed % 2**64)

  def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
    leaf = name.rpartition("/")[2]
    if leaf in ("bias", "mean", "scale", "var"):
      return np.full(shape, leaf in ("scale", "var"), np.float32)
    # He's variance for convolutions, LeCun's for dense layers.
    gain = 2 if len(shape) == 4 else 1
    std = math.sqrt(gain / math.prod(shape[:-1])) if leaf == "kernel" else 0.02
    return std * generator.standard_normal(shape, np.float32)

  return {k: jax.device_put(draw(k, shapes[k].shape)) for k in sorted(shapes)}


def names_of(classes: int | Sequence[str]) -> tuple[str, ...]:
  names = tuple(map(str, range(classes) if isinstance(classes, int) else classes))
  if len(names) < 2:
    raise _errors.InputError(
      f"A classifier needs two classes or more, not {len(names)}. Check the labels."
    )
  return names


def shape_of(input_shape: Sequence[int]) -> tuple[int, ...]:
  if len(input_shape) != 3 or min(input_shape) < 1:
    raise _errors.InputError(
      "input_shape must be a height, a width and a number of channels, such as "
      f"(28, 28, 1), not {tuple(input_shape)}."
    )
  return tuple(map(int, input_shape))


def create(
  architecture: str,
  input_shape: Sequence[int],
  classes: int | Sequence[str],
  *,
  seed: int = 0,
) -> _classifier.Classifier:
  """An untrained model.

  The ImageNet architectures take their published form on large images. On small
  ones they get a stem with fewer strides, smaller patches or, for VGG, BatchNorm.

  Args:
    architecture: One of `ARCHITECTURES`.
    input_shape: Height, width and channels.
    classes: Their names, or their number.
    seed: Draws the weights.

  Example:
    >>> models.create("lenet1", (28, 28, 1), 10).layers[-1].shape
    (10,)
  """
  names, shape = names_of(classes), shape_of(input_shape)
  settings = _settings(architecture, min(shape[:2]))
  network = Builtin(architecture, shape, len(names), settings)
  if architecture in _SHALLOW:
    # This generator compiles many times faster than the default one.
    params, state = _init(network, jax.random.key(seed, impl="rbg"))
  else:
    params, state = (draw_weights(shapes, seed) for shapes in network.shapes())
  return _classifier.Classifier(params, state, network, network.input_shape, names)


_init = jax.jit(Builtin.init, static_argnums=0)
