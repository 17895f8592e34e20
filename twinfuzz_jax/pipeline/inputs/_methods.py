"""What the settings name besides data and models: threats, methods and recipes."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from twinfuzz_jax import (
  _errors,
  attacks,
  evaluation,
  fuzzers,
  fuzzing,
  kernels,
  repair,
  store,
  threats,
  training,
)
from twinfuzz_jax.pipeline import settings
from twinfuzz_jax.pipeline.inputs._inputs import Inputs
from twinfuzz_jax.pipeline.settings import FLAGS, Settings

T = TypeVar("T")

NEAR_CHANCE_SIZE = 32  # Images to attack, if the score would mean nothing anyway.
_BALLS = ("linf", "l2")
_SUITES = {"quick": evaluation.quick, "standard": evaluation.standard}
OPTIONS = (  # The flags that are fields of `fuzzing.Options`.
  *("num_cases", "max_mutations", "max_seconds", "num_seeds", "correct_only"),
  *("cases_per_seed", "batch_size", "chunk_size", "bfloat16", "seed"),
)


class _Noting(Settings):
  """Settings that note which flags are read, and pass each reading on."""

  def __init__(self, through: Settings) -> None:
    self._through, self.given, self.read = through, through.given, set[str]()

  def __getattribute__(self, name: str) -> Any:
    if name not in FLAGS:
      return super().__getattribute__(name)
    self.read.add(name)
    return getattr(self._through, name)


class _once(Generic[T]):
  """A cached property, which a stage may use only if it may read the flags behind it.

  Stages share what is built, so that a fuzzer or an attack compiles once.
  """

  def __init__(self, build: Callable[["Methods"], T]) -> None:
    self._build = build

  def __get__(self, methods: "Methods", owner: type) -> T:
    if self not in methods.built:
      noting = _Noting(methods.settings)
      methods.built[self] = self._build(methods.under(noting)), noting.read
    value, read = methods.built[self]
    for name in read:
      getattr(methods.settings, name)
    return value


class Methods:
  """Builds and checks each when it is first read.

  Args:
    settings: The flags.
    inputs: The data and models, which defaults depend on.
    recorded: The computed defaults that the work directory has used so far.
  """

  def __init__(
    self, settings: Settings, inputs: Inputs, recorded: Mapping[str, Any]
  ) -> None:
    self.settings, self._inputs, self._recorded = settings, inputs, recorded
    self.built: dict[object, tuple[Any, set[str]]] = {}

  def under(self, view: Settings) -> "Methods":
    """The same methods, for a stage that may read only some of the settings."""
    methods = copy.copy(self)
    methods.settings = view
    return methods

  def _value(self, flag: str) -> Any:
    value = getattr(self.settings, flag)
    return self._recorded.get(flag) if value is None else value

  @_once
  def budget(self) -> kernels.Budget:
    """The ball of --eps and --norm."""
    eps, norm = self.settings.eps, self.settings.norm
    if eps is None:
      return kernels.Budget.default(self._inputs.dataset.train.image_shape)
    return kernels.Budget(eps, norm)

  def _ball(self, norm: str, eps: float | None) -> kernels.Budget:
    if eps is None and norm != self.budget.norm:
      raise _errors.InputError(f"The threat {norm} needs a limit, as in {norm}=0.1.")
    if norm == "linf" and (eps or 0) > 1:
      raise _errors.InputError(f"linf takes a limit in [0, 1], such as {eps:g}/255.")
    return self.budget if eps is None else kernels.Budget(eps, norm)

  @_once
  def threats_by_name(self) -> dict[str, threats.Threat]:
    """Those of --threats, or else the ball."""
    found: dict[str, threats.Threat] = {}
    shape, level = self._inputs.dataset.train.image_shape, self.settings.level
    for text in self.settings.threats or [self.budget.norm]:
      name, limit = settings.name_and_limit(text)
      if name == "camera" and limit is not None:
        raise _errors.InputError("camera takes no limit. Give --level, from 1 to 5.")
      if name == "camera":  # A threat that is also named keeps its own limit.
        found |= threats.camera(shape, level=level) | found
      elif name in _BALLS:
        found[name] = self._ball(name, limit)
      else:
        found[name] = threats.named(name, shape, level, limit)
        threats.check(found[name], shape)
    return found

  @property
  def threat(self) -> threats.Threat:
    """All of them as one, to fuzz or harden under."""
    return threats.any_of(self.threats_by_name)

  @property
  def threat_name(self) -> str:
    typed = self.settings.threats or [self.budget.norm]
    return ",".join(settings.name_and_limit(text)[0] for text in typed)

  @property
  def leading_threat(self) -> threats.Threat:
    """The one behind the transfer score: the first ball, if there is any."""
    found = list(self.threats_by_name.values())
    return next(filter(threats.is_ball, found), found[0])

  @_once
  def optimizer(self) -> training.Optimizer | None:
    s = self.settings
    return training.named_optimizer(s.optimizer, s.optimizer_args)

  def recipe(self, epochs: int) -> training.Recipe:
    s = self.settings
    return training.Recipe(
      epochs=epochs,
      learning_rate=self._value("learning_rate"),
      batch_size=s.train_batch_size,
      augment=s.augment,
      seed=s.seed,
      chunk_size=s.chunk_size,
      optimizer=self.optimizer,
    )

  @_once
  def hardener_name(self) -> str:
    name, default = self.settings.hardener, repair.default_hardener(self.threat)
    return name if "hardener" in self.settings.given else default

  @_once
  def hardener(self) -> repair.Hardener:
    keywords = self.settings.hardener_args
    hardener = repair.named_hardener(self.hardener_name, keywords, self.threat)
    repair.check_threat(hardener, self.threat)
    return hardener

  @_once
  def hardening_recipe(self) -> training.Recipe:
    s, images = self.settings, len(self._inputs.stored_split("train"))
    rates = (s.harden_learning_rate, s.learning_rate)
    rate = next(
      (r for r in rates if r is not None), self._value("harden_learning_rate")
    )
    model, epochs = self._inputs.model, s.harden_epochs
    if "harden_epochs" not in s.given:
      default = repair.default_epochs(self.threat, model, images)
      epochs = self._recorded.get("harden_epochs", default)
    recipe = dataclasses.replace(self.recipe(epochs), learning_rate=rate)
    return repair.with_defaults(recipe, self.hardener, model, images, self.threat)

  @_once
  def fuzzer(self) -> fuzzing.Fuzzer:
    return fuzzers.named(self.settings.fuzzer, self.settings.fuzzer_args)

  @_once
  def criteria(self) -> list[evaluation.Criterion]:
    pairs = map(settings.name_and_number, self.settings.coverage)
    return [evaluation.Criterion(*pair) for pair in pairs]

  @_once
  def seed_attack(self) -> tuple[attacks.Attack, ...]:
    s = self.settings
    if s.seed_cases and s.seed_attack:
      raise _errors.InputError("Give --seed_cases or --seed_attack, not both.")
    names = self.fuzzer.seed_attack if s.seed_attack is None else s.seed_attack
    keywords = {} if s.attacks else s.attack_args
    return () if s.seed_cases else attacks.named(names, keywords)

  @_once
  def options(self) -> fuzzing.Options:
    given = {name: self._value(name) for name in OPTIONS}
    options = fuzzing.Options(seed_attack=self.seed_attack, **given)
    images = len(getattr(self._inputs.dataset, self.settings.seed_split))
    return fuzzing.with_defaults(options, self.fuzzer, self._inputs.model, images)

  @_once
  def chosen_attacks(self) -> tuple[attacks.Attack, ...]:
    s = self.settings
    is_named = s.attacks and not self.is_clean_only
    return attacks.named(s.attacks or (), s.attack_args) if is_named else ()

  @property
  def is_clean_only(self) -> bool:
    return self.settings.attacks == ["none"]

  def suite(self, threat: threats.Threat) -> evaluation.Suite:
    if chosen := self.chosen_attacks:
      for attack in chosen:
        attacks.check_threat(attack, threat)
      return evaluation.Suite(chosen, chosen)
    if threats.is_ball(threat) and self.settings.suite in _SUITES:
      return _SUITES[self.settings.suite]()
    return evaluation.default_suite(threat)

  @property
  def attack_size(self) -> int:
    if self.is_clean_only:
      return 0
    if size := self._value("attack_size"):
      return size
    suite = self.suite(self.leading_threat)
    size = evaluation.default_attack_size(self._inputs.model, suite)
    return min(size, NEAR_CHANCE_SIZE) if self._inputs.near_chance else size

  @_once
  def cases(self) -> store.StoredCases:
    """Those of --cases."""
    assert self.settings.cases
    return self._inputs.labelled_cases(self.settings.cases)

  @_once
  def seed_cases(self) -> store.StoredCases:
    assert self.settings.seed_cases
    return self._inputs.read_cases(self.settings.seed_cases, "origins")
