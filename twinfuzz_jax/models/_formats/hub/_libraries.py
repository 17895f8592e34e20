"""How timm and transformers describe a model and name its tensors."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from twinfuzz_jax import _errors, _resize
from twinfuzz_jax.models._formats.hub import _preprocessing
from twinfuzz_jax.models._formats.torch import _advice
from twinfuzz_jax.models._zoo import _builtin

CONFIG = "config.json"
PREPROCESSOR = "preprocessor_config.json"
Files = dict[str, Any]  # The contents of those two, by file name.

_MAX_DEPTH = 256


class Card(NamedTuple):
  """What the files say about a model's inputs and outputs."""

  input_shape: tuple[int, ...]
  class_names: tuple[str, ...]
  mean: tuple[float, ...]
  std: tuple[float, ...]
  resize: _resize.Resize

  @property
  def preprocessing(self) -> _preprocessing.Preprocessing:
    return _preprocessing.Preprocessing(self.mean, self.std, self.resize)


class Format(NamedTuple):
  network: Callable[[Files], _builtin.Builtin]
  card: Callable[[Files, _builtin.Builtin], Card]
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


def _timm_network(files: Files) -> _builtin.Builtin:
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
  channels, *size = inputs.get("input_size") or (3, 224, 224)
  shape = _builtin.shape_of([*size, arguments.get("in_chans", channels)])
  count = (inputs | config)["num_classes"]
  return _builtin.Builtin(config["architecture"], shape, count, (("small", False),))


def _timm_names(settings: Mapping[str, Any], count: int) -> tuple[str, ...]:
  labels = settings.get("label_names") or settings.get("labels")  # Its older name.
  if not labels:
    return _builtin.names_of(count)
  if isinstance(labels, dict):  # By index; a class that it leaves out keeps its number.
    names = dict(enumerate(_builtin.names_of(count)))
    labels = list((names | {int(i): name for i, name in labels.items()}).values())
  if not isinstance(labels, list) or len(labels) != count:
    raise ValueError(f"its label_names are not those of {count} classes")
  return short_names(labels)


def _timm_card(files: Files, network: _builtin.Builtin) -> Card:
  config = files[CONFIG]
  inputs = config.get("pretrained_cfg", config)
  names = _timm_names(inputs | config, network.num_classes)
  return Card(network.input_shape, names, *_preprocessing.read_timm(inputs))


def _write_timm(files: Files, card: Card) -> None:
  config = files[CONFIG]
  inputs = config.get("pretrained_cfg", config)
  height, width, channels = card.input_shape
  of_labels = ("labels", "label_names", "label_descriptions")
  for stale in ("test_input_size", "test_crop_pct", *of_labels):
    inputs.pop(stale, None)
    config.pop(stale, None)
  (config.get("model_args") or {}).pop("num_classes", None)
  config.update(num_classes=len(card.class_names), label_names=card.class_names)
  inputs.update(
    num_classes=len(card.class_names),
    input_size=[channels, height, width],
    pool_size=[-(-height // 32), -(-width // 32)],
    **_preprocessing.timm_settings(card.preprocessing, card.input_shape),
  )


def _transformers_network(files: Files) -> _builtin.Builtin:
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
  count = len(_builtin.names_of(labels_of(config)))
  return _builtin.Builtin("vit_base", shape, count, tuple(sorted(settings.items())))


def _transformers_card(files: Files, network: _builtin.Builtin) -> Card:
  preprocessing = _preprocessing.read_processor(files.get(PREPROCESSOR, {}))
  return Card(network.input_shape, labels_of(files[CONFIG]), *preprocessing)


def _write_transformers(files: Files, card: Card) -> None:
  config = files[CONFIG]
  height, width, _ = card.input_shape
  config["image_size"] = height if height == width else [height, width]
  if card.class_names != labels_of(config):
    config.pop("num_labels", None)
    config["id2label"] = {str(i): n for i, n in enumerate(card.class_names)}
    config["label2id"] = {n: i for i, n in enumerate(card.class_names)}
  files[PREPROCESSOR] = _preprocessing.processor_settings(
    card.preprocessing, card.input_shape
  )


_LEAVES = (r"\.(kernel|scale)$", ".weight"), (r"\.(mean|var)$", r".running_\1")
_TIMM = Format(
  _timm_network,
  _timm_card,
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
  _transformers_network,
  _transformers_card,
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
