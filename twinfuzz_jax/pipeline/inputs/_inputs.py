"""The recipes, fuzzer, hardener and attacks that the settings name, built once."""

import dataclasses
import functools

from twinfuzz_jax import (
  _errors,
  attacks,
  evaluation,
  fuzzers,
  fuzzing,
  repair,
  training,
)
from twinfuzz_jax.pipeline.inputs import _opened
from twinfuzz_jax.pipeline.settings import _values


class Inputs(_opened.Opened):
  """All that a stage reads of the settings."""

  @property
  def learning_rate(self) -> float:
    return training.rate_of(self.recipe(1), self.model)

  def recipe(self, epochs: int) -> training.Recipe:
    s = self.settings
    return training.Recipe(
      epochs=epochs,
      learning_rate=s.learning_rate,
      batch_size=s.train_batch_size,
      augment=s.augment,
      seed=s.seed,
      chunk_size=s.chunk_size,
    )

  @functools.cached_property
  def hardener(self) -> repair.Hardener:
    s = self.settings
    return repair.named_hardener(s.hardener, s.hardener_args, self.budget)

  @property
  def hardening_recipe(self) -> training.Recipe:
    recipe = self.recipe(self.settings.harden_epochs)
    if (rate := self.settings.harden_learning_rate) is not None:
      recipe = dataclasses.replace(recipe, learning_rate=rate)
    images = len(self.stored_split("train"))
    return repair.with_defaults(recipe, self.hardener, self.model, images)

  @functools.cached_property
  def fuzzer(self) -> fuzzing.Fuzzer:
    return fuzzers.named(self.settings.fuzzer, self.settings.fuzzer_args)

  @functools.cached_property
  def criteria(self) -> list[evaluation.Criterion]:
    pairs = map(_values.name_and_number, self.settings.coverage)
    return [evaluation.Criterion(*pair) for pair in pairs]

  @functools.cached_property
  def seed_attack(self) -> tuple[attacks.Attack, ...]:
    s = self.settings
    if s.seed_cases and s.seed_attack:
      raise _errors.InputError("Give --seed_cases or --seed_attack, not both.")
    names = self.fuzzer.seed_attack if s.seed_attack is None else s.seed_attack
    keywords = {} if s.attacks else s.attack_args
    return () if s.seed_cases else attacks.named(names, keywords)

  @functools.cached_property
  def options(self) -> fuzzing.Options:
    s = self.settings
    names = ("num_cases", "max_mutations", "max_seconds", "num_seeds", "correct_only")
    names += ("cases_per_seed", "batch_size", "chunk_size", "bfloat16", "seed")  # type: ignore[assignment]
    given = {name: getattr(s, name) for name in names}
    options = fuzzing.Options(seed_attack=self.seed_attack, **given)
    images = len(getattr(self.dataset, s.seed_split))
    return fuzzing.with_defaults(options, self.fuzzer, self.model, images)

  @functools.cached_property
  def suite(self) -> evaluation.Suite:
    if not self.settings.attacks:
      quick = self.settings.suite == "quick"
      return evaluation.quick() if quick else evaluation.standard()
    chosen = attacks.named(self.settings.attacks, self.settings.attack_args)
    return evaluation.Suite(chosen, chosen)

  @property
  def attack_size(self) -> int:
    default = evaluation.default_attack_size(self.model, self.suite)
    return self.settings.attack_size or default
