"""What a stage remembers of each flag, and how a later command contradicts it."""

import dataclasses
import hashlib
import json
import pathlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from twinfuzz_jax import _errors, _plugins, attacks, models
from twinfuzz_jax.models import _folder
from twinfuzz_jax.pipeline import _values
from twinfuzz_jax.pipeline._inputs import Inputs
from twinfuzz_jax.pipeline._settings import FLAGS
from twinfuzz_jax.training import _schedule

# These matter only through the fingerprints of data and models. They are kept so
# that a refusal can name the flag.
_SHAPING = (
  *("train_size", "test_size", "test_domain", "class_names", "layout"),
  *("image_size", "resize", "mean", "std"),
)
INPUTS = ("dataset", "test_dataset", "model", "vulnerable")


def hashed(value: Any) -> dict[str, str]:
  """Stands for contents too large to store."""
  text = json.dumps(value, sort_keys=True, default=repr)
  return {"sha256": hashlib.sha256(text.encode()).hexdigest()[:16]}


def of_model(model: models.Classifier | None) -> Any:
  return model and hashed(_folder.fingerprint(model))


def of_attacks(chosen: Iterable[attacks.Attack]) -> list[Any]:
  return [{"name": _plugins.fingerprint(a.name), **a.settings} for a in chosen]


def _model(i: Inputs) -> Any:
  return (
    i.settings.model if i.settings.model in models.ARCHITECTURES else of_model(i.model)
  )


def of_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
  return {
    name: _plugins.fingerprint(value) if isinstance(value, str) else value
    for name, value in keywords.items()
  }


_RESOLVED: dict[str, Callable[[Inputs], Any]] = {
  "dataset": lambda i: hashed(i.dataset.train.fingerprint()),
  "test_dataset": lambda i: hashed(i.dataset.test.fingerprint()),
  "model": _model,
  "vulnerable": lambda i: of_model(i.vulnerable),
  "eps": lambda i: i.budget.eps,
  "learning_rate": lambda i: i.learning_rate,
  "attack_size": lambda i: i.attack_size,
  "fuzzer": lambda i: _plugins.fingerprint(i.settings.fuzzer),
  "fuzzer_args": lambda i: of_keywords(i.settings.fuzzer_args),
  "train_batch_size": lambda i: _schedule.batch_size_of(i.recipe(1)),
  "hardener": lambda i: _plugins.fingerprint(i.settings.hardener),
  "harden_learning_rate": lambda i: i.hardening_recipe.learning_rate,
  "seed_attack": lambda i: [_plugins.fingerprint(a.name) for a in i.seed_attack],
  "attack_args": lambda i: {} if i.settings.attacks else i.settings.attack_args,
  "seed_cases": lambda i: i.settings.seed_cases and hashed(i.seed_cases.fingerprint()),
  "num_cases": lambda i: i.options.num_cases,
  "max_mutations": lambda i: i.options.max_mutations,
  "batch_size": lambda i: i.options.batch_size,
  # As text, since one case and all of them, 1 and 1.0, are equal numbers.
  "select_size": lambda i: i.settings.select_size and repr(i.settings.select_size),
  "method": lambda i: _plugins.fingerprint(i.settings.method),
  "black_box": lambda i: _plugins.fingerprint(i.settings.black_box or ""),
}


@dataclasses.dataclass
class Facts:
  """Each flag's value with its default resolved, or a fingerprint of what it names."""

  inputs: Inputs
  _known: dict[str, Any] = dataclasses.field(default_factory=dict)

  def __getitem__(self, name: str) -> Any:
    if name not in self._known:
      resolve = _RESOLVED.get(name, lambda i: getattr(i.settings, name))
      self._known[name] = resolve(self.inputs)
    return self._known[name]

  def key(self, *names: str, **own: Any) -> dict[str, Any]:
    """A stage's key: these flags, those that every stage obeys, and its own entries."""
    every = (*names, "dataset", "model", "seed", *_SHAPING)
    return json.loads(json.dumps({n: self[n] for n in every} | own, default=repr))

  def shared_with(self, key: Mapping[str, Any], given: Iterable[str]) -> dict[str, Any]:
    """The present facts for those flags of `key` that were given, or are inputs."""
    names = key.keys() & {*given, *INPUTS}
    return json.loads(json.dumps({name: self[name] for name in names}))


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
  """A phrase for each flag of `now` that contradicts `before`."""
  changed = [name for name in now if name in before and before[name] != now[name]]
  if set(changed) <= set(_SHAPING):
    return []

  def is_hash(name: str) -> bool:
    return any(isinstance(k[name], dict) and "sha256" in k[name] for k in (before, now))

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


def refusal(stage: str, path: pathlib.Path, phrases: list[str]) -> _errors.InputError:
  return _errors.InputError(
    f"This contradicts the finished stage `{stage}` of {path}: {'; '.join(phrases)}. "
    f"Nothing was changed. To branch, replace --workdir with --from={path}."
  )
