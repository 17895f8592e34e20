"""What a stage remembers of each flag, and how a later command contradicts it."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from twinfuzz_jax import models, training
from twinfuzz_jax.pipeline.engine._fingerprints import Fingerprints, hashed
from twinfuzz_jax.pipeline.inputs._inputs import Inputs
from twinfuzz_jax.pipeline.settings import _values
from twinfuzz_jax.pipeline.settings._settings import FLAGS

# These matter only through the fingerprints of data and models. They are kept so
# that a refusal can name the flag.
_SHAPING = (
  *("train_size", "test_size", "test_domain", "class_names", "layout"),
  *("image_size", "resize", "mean", "std"),
)
_SHAPING_IF_SET = ("labels", "channel_order")  # Absent from the keys of release 0.1.
INPUTS = ("dataset", "test_dataset", "model", "vulnerable")


_RESOLVED: dict[str, Callable[[Inputs], Any]] = {
  "dataset": lambda i: hashed(i.dataset.train.fingerprint()),
  "test_dataset": lambda i: hashed(i.dataset.test.fingerprint()),
  "eps": lambda i: i.budget.eps,
  "learning_rate": lambda i: i.learning_rate,
  "attack_size": lambda i: i.attack_size,
  "train_batch_size": lambda i: training.batch_size_of(i.recipe(1)),
  "harden_learning_rate": lambda i: i.hardening_recipe.learning_rate,
  "attack_args": lambda i: {} if i.settings.attacks else i.settings.attack_args,
  "seed_cases": lambda i: i.settings.seed_cases and hashed(i.seed_cases.fingerprint()),
  "num_cases": lambda i: i.options.num_cases,
  "max_mutations": lambda i: i.options.max_mutations,
  "batch_size": lambda i: i.options.batch_size,
  # As text, since one case and all of them, 1 and 1.0, are equal numbers.
  "select_size": lambda i: i.settings.select_size and repr(i.settings.select_size),
}


@dataclasses.dataclass
class Facts:
  """Each flag's value with its default resolved, or a fingerprint of what it names."""

  inputs: Inputs
  fingerprints: Fingerprints
  _known: dict[str, Any] = dataclasses.field(default_factory=dict)

  def __getitem__(self, name: str) -> Any:
    if name not in self._known:
      self._known[name] = self._resolve(name)
    return self._known[name]

  def _resolve(self, name: str) -> Any:
    inputs, value = self.inputs, getattr(self.inputs.settings, name)
    match name:
      case "model" | "vulnerable" if value not in (None, *models.ARCHITECTURES):
        return self.fingerprints.model(getattr(inputs, name), name)
      case "fuzzer" | "hardener" | "method" | "black_box":
        return self.fingerprints.plugin(value or "")
      case "fuzzer_args":
        return self.fingerprints.keywords(value)
      case "seed_attack":
        return [self.fingerprints.plugin(a.name) for a in inputs.seed_attack]
    return _RESOLVED[name](inputs) if name in _RESOLVED else value

  def key(self, *names: str, **own: Any) -> dict[str, Any]:
    """A stage's key: these flags, those that every stage obeys, and its own entries."""
    every = (*names, "dataset", "model", "seed", *_SHAPING)
    every += tuple(name for name in _SHAPING_IF_SET if self[name])
    return json.loads(json.dumps({n: self[n] for n in every} | own, default=repr))

  def shared_with(self, key: Mapping[str, Any], given: Iterable[str]) -> dict[str, Any]:
    """The present facts for those flags of `key` that were given, or are inputs."""
    names = {*key, *_SHAPING_IF_SET} & {*given, *INPUTS}
    return json.loads(json.dumps({name: self[name] for name in names}))


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
  """A phrase for each flag of `now` that contradicts `before`."""
  before = dict.fromkeys(_SHAPING_IF_SET) | dict(before)
  changed = [name for name in now if name in before and before[name] != now[name]]
  if set(changed) <= {*_SHAPING, *_SHAPING_IF_SET}:
    return []

  def is_hash(name: str) -> bool:
    return any(isinstance(v, dict) and "sha256" in v for v in (before[name], now[name]))

  def text(value: Any) -> str:
    return "unset" if value is None else _values.show(value)

  # A changed setting explains a changed fingerprint, so it is named instead.
  plain = [name for name in changed if not is_hash(name)]
  if plain:
    return [
      f"{'--' if n in FLAGS else 'its '}{n} is {text(now[n])} but was {text(before[n])}"
      for n in plain
    ]
  return [f"--{name} names other contents than before" for name in changed]
