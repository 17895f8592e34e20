"""How timm and transformers describe a model and name its tensors."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from twinfuzz_jax import _errors, _resize
from twinfuzz_jax.models._formats.torch import _advice
from twinfuzz_jax.models._zoo import _builtin

CONFIG = "config.json"
PREPROCESSOR = "preprocessor_config.json"
Files = dict[str, Any]  # The contents of those two, by file name.

_MAX_DEPTH = 256
_PILLOW_FILTERS = {"bilinear": 2, "bicubic": 3}


class Card(NamedTuple):
  """What the files say about a model's inputs and outputs."""

  input_shape: tuple[int, ...]
  class_names: tuple[str, ...]
  mean: tuple[float, ...]
  std: tuple[float, ...]
  resize: _resize.Resize


class Format(NamedTuple):
  read: Callable[[Files], tuple[_builtin.Builtin, Card]]
  write: Callable[[Files, Card], None]  # Edits the files to say what the card does.
  renames: Sequence[tuple[str, Any]]  # From our keys, as substitutions in turn.

  def tensor_name(self, key: str) -> str:
    name = key.replace("/", ".")
    for pattern, replacement in self.renames:
      name = re.sub(pattern, replacement, name)
    return name


def unsupported(what: str) -> _errors.InputError:
  return _errors.InputError(
    f"Hub models load if they are timm's resnet18 or resnet50, or transformers' "
    f"ViTForImageClassification, but this one {what}. Load it in PyTorch, with "
    "timm.create_model or AutoModelForImageClassification.from_pretrained, and export "
    f"it:{_advice.EXPORT_LINES}\nThen name model.pt2, with its `mean=` and `std=`."
  )


def _headless(what: str) -> _errors.InputError:
  """An export of such a model would give features, not a score for each class."""
  return _errors.InputError(
    f"This hub model {what}, so it has no classifier head. Name a checkpoint that was "
    "trained to classify, such as hf:timm/resnet18.a1_in1k; "
    "`models.with_new_classes` gives it your own classes."
  )


def identify(files: Files) -> Format:
  return _TIMM if "architecture" in files[CONFIG] else _TRANSFORMERS


def short_names(labels: Sequence[str]) -> tuple[str, ...]:
  """Of ImageNet's lists of synonyms, the first. Names that clash get their index."""
  names = list(map(str, labels))
  if names and names[0].startswith("tench,"):
    names = [name.partition(",")[0] for name in names]
  counts = collections.Counter(names)
  return tuple(n if counts[n] == 1 else f"{n} ({i})" for i, n in enumerate(names))


def labels_of(config: Mapping[str, Any]) -> tuple[str, ...]:
  labels = config.get("id2label")
  if not labels:
    return _builtin.names_of(config.get("num_labels", 2))  # The default is left out.
  return short_names([labels[str(i)] for i in range(len(labels))])


def _floats(values: Any, scale: float = 1.0) -> tuple[float, ...]:
  values = values if isinstance(values, list) else [values]
  return tuple(float(v) / scale for v in values)


def _per_channel(values: Sequence[float], card: Card) -> list[float]:
  return list(values) * (card.input_shape[2] // len(values))


def _read_timm(files: Files) -> tuple[_builtin.Builtin, Card]:
  config = files[CONFIG]
  if (config.get("pretrained_cfg", {}) | config).get("num_classes") == 0:
    raise _headless("has 0 classes")
  if config["architecture"] not in ("resnet18", "resnet50"):
    raise unsupported(f"is a {config['architecture']}")
  arguments = dict(config.get("model_args") or {})
  if (pool := arguments.pop("global_pool", config.get("global_pool", "avg"))) != "avg":
    raise unsupported(f"pools by {pool!r}")
  for key in arguments:
    if key not in ("in_chans", "num_classes") and not key.startswith("drop"):
      raise unsupported(f"sets {key}")
  inputs = config.get("pretrained_cfg", config)  # Older files are flat.
  channels, *size = inputs["input_size"]
  shape = _builtin.shape_of([*size, arguments.get("in_chans", channels)])
  count = (inputs | config)["num_classes"]
  labels = (inputs | config).get("label_names")
  names = short_names(labels) if isinstance(labels, list) else _builtin.names_of(count)
  if len(names) != count:
    raise ValueError(f"{len(names)} label_names for {count} classes")
  squash = inputs.get("crop_mode") == "squash"
  resize = _resize.Resize(
    "stretch" if squash else "crop",
    1.0 if squash else inputs.get("crop_pct", 0.875),
    inputs.get("interpolation", "bicubic"),
  )
  network = _builtin.Builtin(config["architecture"], shape, count, (("small", False),))
  mean, std = _floats(inputs["mean"]), _floats(inputs["std"])
  return network, Card(shape, names, mean, std, resize)


def _write_timm(files: Files, card: Card) -> None:
  config = files[CONFIG]
  inputs = config.get("pretrained_cfg", config)
  height, width, channels = card.input_shape
  for stale in (
    "test_input_size",
    "test_crop_pct",
    "label_names",
    "label_descriptions",
  ):
    inputs.pop(stale, None)
  config.pop("label_descriptions", None)
  (config.get("model_args") or {}).pop("num_classes", None)
  config.update(num_classes=len(card.class_names), label_names=card.class_names)
  inputs.update(
    num_classes=len(card.class_names),
    input_size=[channels, height, width],
    pool_size=[-(-height // 32), -(-width // 32)],
    mean=_per_channel(card.mean, card),
    std=_per_channel(card.std, card),
    crop_mode="center" if card.resize.mode == "crop" else "squash",
    crop_pct=card.resize.crop_fraction if card.resize.mode == "crop" else 1.0,
    interpolation=card.resize.interpolation,
  )


def _shorter_side(size: Any) -> int:
  return min(filter(None, size.values())) if isinstance(size, dict) else size


def _read_processor(
  processor: Mapping[str, Any],
) -> tuple[tuple[float, ...], tuple[float, ...], _resize.Resize]:
  """Mean, std and resizing, with the defaults of ViTImageProcessor."""
  factor = processor.get("rescale_factor", 1 / 255)
  scale = round(255 * factor, 9) if processor.get("do_rescale", True) else 255.0
  mean, std = (processor.get(f"image_{key}", 0.5) for key in ("mean", "std"))
  if not processor.get("do_normalize", True):
    mean, std = 0.0, 1.0
  size = processor.get("size")
  mode, fraction = "stretch", 1.0
  if processor.get("do_center_crop"):
    mode, fraction = "crop", _shorter_side(processor["crop_size"]) / _shorter_side(size)
  bicubic = processor.get("resample") == _PILLOW_FILTERS["bicubic"]
  resize = _resize.Resize(mode, fraction, "bicubic" if bicubic else "bilinear")
  return _floats(mean, scale), _floats(std, scale), resize


def _read_transformers(files: Files) -> tuple[_builtin.Builtin, Card]:
  config = files[CONFIG]
  classes = config.get("architectures") or ["ViTForImageClassification"]
  if not any("ForImageClassification" in name for name in classes):
    raise _headless(f"is a {classes[0]}")
  if config["model_type"] != "vit" or "ViTForImageClassification" not in classes:
    raise unsupported(
      f"is a {(config.get('architectures') or [config['model_type']])[0]}"
    )
  for key, usual in (("hidden_act", "gelu"), ("qkv_bias", True)):
    if config.get(key, usual) != usual:
      raise unsupported(f"sets {key} to {config[key]}")
  settings = {
    "patch": config["patch_size"],
    "width": config["hidden_size"],
    "heads": config["num_attention_heads"],
    "hidden": config["intermediate_size"],
    "depth": config["num_hidden_layers"],
    "epsilon": config.get("layer_norm_eps", 1e-12),
  }
  if settings["depth"] > _MAX_DEPTH:
    raise unsupported(f"has over {_MAX_DEPTH} layers")
  if min(settings.values()) <= 0 or settings["width"] % settings["heads"]:
    raise ValueError(f"no ViT has the sizes {settings}")
  size = config["image_size"]
  size = size if isinstance(size, list) else [size, size]
  shape = _builtin.shape_of([*size, config.get("num_channels", 3)])
  if any(side % settings["patch"] for side in size):
    raise _errors.InputError(
      f"This ViT cuts images into patches of {settings['patch']} pixels, which do not "
      f"tile {size[0]}x{size[1]}. Choose an image size that is a multiple of that."
    )
  names = _builtin.names_of(labels_of(config))
  network = _builtin.Builtin(
    "vit_base", shape, len(names), tuple(sorted(settings.items()))
  )
  return network, Card(shape, names, *_read_processor(files.get(PREPROCESSOR, {})))


def _write_transformers(files: Files, card: Card) -> None:
  config = files[CONFIG]
  height, width, _ = card.input_shape
  config["image_size"] = height if height == width else [height, width]
  if card.class_names != labels_of(config):
    config.pop("num_labels", None)
    config["id2label"] = {str(i): n for i, n in enumerate(card.class_names)}
    config["label2id"] = {n: i for i, n in enumerate(card.class_names)}
  size = {"height": height, "width": width}
  files[PREPROCESSOR] = {
    "image_processor_type": "ViTImageProcessor",
    "image_mean": _per_channel(card.mean, card),
    "image_std": _per_channel(card.std, card),
    "resample": _PILLOW_FILTERS[card.resize.interpolation],
    "size": size,
  }
  if card.resize.mode == "crop":
    edge = round(min(height, width) / card.resize.crop_fraction)
    files[PREPROCESSOR].update(
      do_center_crop=True, crop_size=size, size={"shortest_edge": edge}
    )


_LEAVES = (r"\.(kernel|scale)$", ".weight"), (r"\.(mean|var)$", r".running_\1")
_TIMM = Format(
  _read_timm,
  _write_timm,
  (
    *_LEAVES,
    (r"^stages\.(\d)", lambda stage: f"layer{int(stage[1]) + 1}"),
    (r"shortcut\.conv", "downsample.0"),
    (r"shortcut\.norm", "downsample.1"),
    (r"\.norm\.", ".bn."),
    (r"(?:stem|first)\.(\w+)", r"\g<1>1"),
    (r"second\.(\w+)", r"\g<1>2"),
    (r"third\.(\w+)", r"\g<1>3"),
    ("^head", "fc"),
  ),
)
_TRANSFORMERS = Format(
  _read_transformers,
  _write_transformers,
  (
    *_LEAVES,
    ("^patches", "vit.embeddings.patch_embeddings.projection"),
    ("^token", "vit.embeddings.cls_token"),
    ("^positions", "vit.embeddings.position_embeddings"),
    ("^blocks", "vit.encoder.layer"),
    ("(before|after)", r"layernorm_\1"),
    ("(query|key|value)", r"attention.attention.\1"),
    ("mix", "attention.output.dense"),
    ("expand", "intermediate.dense"),
    ("reduce", "output.dense"),
    ("^norm", "vit.layernorm"),
    ("^head", "classifier"),
  ),
)
