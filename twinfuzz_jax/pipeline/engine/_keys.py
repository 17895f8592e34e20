"""A stage's key: what it remembers of each flag, and how a command contradicts that."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from twinfuzz_jax import _plugins, models, store, threats, training
from twinfuzz_jax.pipeline.engine._fingerprints import Fingerprints, hashed
from twinfuzz_jax.pipeline.inputs import Inputs, Methods
from twinfuzz_jax.pipeline.settings import FLAGS, InKey, name_and_limit, show, where

# By flag: its value with any default worked out, or a fingerprint of what it names.
Key = dict[str, Any]

_IN_EVERY_KEY = where(lambda flag: flag.in_key is not InKey.WHERE_READ)
_SHAPING = where(lambda flag: flag.in_key is InKey.SHAPING)
_OMITTED_IF_UNSET = (*where(lambda flag: flag.omit_unset), "clean_floor")
# These can change on disk, so they are checked even when they are not given again.
_FILES = ("dataset", "test_dataset", "model", "vulnerable")


class Keys:
  """Makes the keys of one command's stages."""

  def __init__(self, inputs: Inputs, methods: Methods, prints: Fingerprints) -> None:
    self._inputs, self._methods, self._prints = inputs, methods, prints
    self._known: Key = {}

  def __getitem__(self, flag: str) -> Any:
    if flag not in self._known:
      self._known[flag] = json.loads(json.dumps(self._resolve(flag), default=repr))
    return self._known[flag]

  def _resolve(self, flag: str) -> Any:
    """A flag that is not listed here stands in a key as its plain value."""
    inputs, methods, prints = self._inputs, self._methods, self._prints
    value = getattr(methods.settings, flag)
    match flag:
      case "dataset":
        return hashed(inputs.dataset.train.fingerprint())
      case "test_dataset":
        return hashed(inputs.dataset.test.fingerprint())
      case "model" | "vulnerable" if value not in (None, *models.ARCHITECTURES):
        return prints.model(getattr(inputs, flag), flag)
      case "hardener":
        return prints.plugin(methods.hardener_name)
      case "fuzzer" | "method" | "black_box":
        return prints.plugin(value or "")
      case "optimizer":  # None for plain Adam.
        keywords = methods.settings.optimizer_args
        typed = f" {json.dumps(keywords, sort_keys=True)}" if keywords else ""
        return methods.optimizer and prints.plugin(value) + typed
      case "fuzzer_args":
        return prints.keywords(value)
      case "seed_attack":
        return [prints.plugin(attack.name) for attack in methods.seed_attack]
      case "seed_cases":
        return value and hashed(methods.seed_cases.fingerprint())
      case "threats":
        return self._threats()
      case "eps":
        return methods.budget.eps
      case "learning_rate":
        return training.rate_of(methods.recipe(1), inputs.model)
      case "train_batch_size":
        return training.batch_size_of(methods.recipe(1))
      case "harden_learning_rate":
        return methods.hardening_recipe.learning_rate
      case "harden_epochs":
        return methods.hardening_recipe.epochs
      case "attack_size":
        return methods.attack_size
      case "attack_args":
        return {} if methods.settings.attacks else value
      case "num_cases" | "max_mutations" | "batch_size":
        return getattr(methods.options, flag)
      case "select_size":  # As text, since 1 (one case) equals 1.0 (all of them).
        return value and repr(value)
    return value

  def _threats(self) -> list[str] | None:
    """Each with its limit; None for the plain ball, however it was asked for."""
    found, shape = self._methods.threats_by_name, self._inputs.dataset.train.image_shape
    first, *others = found.values()
    if not others and threats.is_ball(first) and first == self._methods.budget:
      return None
    typed = dict(map(name_and_limit, self._methods.settings.threats or ()))
    # A plug-in's argument need not show in its severity, so it counts as it was typed.
    limits = {
      name: typed[name]
      if _plugins.is_reference(name)
      else threats.limit_of(threat, shape)
      for name, threat in found.items()
    }
    return [f"{self._prints.plugin(name)}={limit}" for name, limit in limits.items()]

  def of(self, *flags: str, **own: Any) -> Key:
    """The key of a stage that reads these flags, with entries of its own."""
    names = (*flags, *_IN_EVERY_KEY)
    key = {n: self[n] for n in names if self[n] or n not in _OMITTED_IF_UNSET}
    return key | json.loads(json.dumps(own, default=repr))

  def now(self, key: Key, given: Collection[str]) -> Key:
    """Today's values of those flags of `key` that were given, or name files."""
    names = {*given, *(FLAGS[flag].part_of for flag in given), *_FILES}
    return {name: self[name] for name in (*key, *_SHAPING) if name in names}


def differences(before: Key, now: Key, *, whole: bool) -> list[str]:
  """A phrase for each flag of `now` that contradicts `before`.

  `whole` says that `now` is a whole key, so that what it omits is unset.
  """
  unset = dict.fromkeys(_OMITTED_IF_UNSET)
  before, now = unset | before, unset | now if whole else now
  changed = [name for name in now if name in before and before[name] != now[name]]
  if set(changed) <= set(_SHAPING):
    return []

  def is_hash(name: str) -> bool:
    return any(isinstance(v, dict) and "sha256" in v for v in (before[name], now[name]))

  def text(value: object) -> str:
    return "unset" if value is None else show(value)

  # A changed setting explains a changed fingerprint, so it is named instead.
  if plain := [name for name in changed if not is_hash(name)]:
    return [
      f"{'--' if n in FLAGS else 'its '}{n} is {text(now[n])} but was {text(before[n])}"
      for n in plain
    ]
  return [f"--{name} names other contents than before" for name in changed]


def recorded_defaults(workdir: store.Workdir) -> Mapping[str, Any]:
  """The computed defaults that a directory has used, and keeps on any device.

  Scores are left out, since each evaluation has a size of its own.
  """
  scores = {name for about in workdir.evaluations for name in about["stages"].values()}
  keys = workdir.begun | {name: record.key for name, record in workdir.stages.items()}
  computed = where(lambda flag: flag.computed)
  return {
    flag: key[flag]
    for name, key in keys.items()
    for flag in computed
    if flag in key and name not in scores
  }
