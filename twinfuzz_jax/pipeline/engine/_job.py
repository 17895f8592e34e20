"""A command's stages, and the models that they hand to one another."""

import dataclasses
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

from twinfuzz_jax import _plugins, models, store
from twinfuzz_jax.pipeline.engine import _fingerprints, _keys
from twinfuzz_jax.pipeline.inputs._inputs import Inputs
from twinfuzz_jax.pipeline.settings import _settings

# A model's stage has the model's name. GIVEN is the user's model, where it lies.
MODELS = ("vulnerable", "resistant", "control", "retrained", "hardened")
VULNERABLE, RESISTANT, CONTROL, RETRAINED, HARDENED = MODELS
GIVEN = "model"
UNFINISHED = "stages/unfinished"
# These mark a source that was trained on with no fifth held out, or without this one.
ENTIRE, WITHOUT = ":entire", ":without:"


@dataclasses.dataclass(frozen=True)
class Stage:
  """Work that is done once in a directory, and skipped when its key still matches."""

  name: str
  title: str
  key: dict[str, Any]
  run: Callable[[], dict[str, Any]]
  after: Sequence[str] = ()
  outputs: Sequence[str] = ()
  due: Callable[[], bool] | None = None  # Asked at its turn; false leaves it out.


class Job:
  """One command's view of its directory: the finished stages and the planned ones."""

  def __init__(
    self,
    inputs: Inputs,
    workdir: store.Workdir,
    source: store.Workdir,
    command: str,
  ) -> None:
    self.source = source  # That of --from, else the directory itself.
    self.inputs, self.settings, self.workdir = inputs, inputs.settings, workdir
    # A flagfile may name cases for a command that takes none.
    takes_cases = command in _settings.FLAGS["cases"].commands
    self.cases_given = takes_cases and self.settings.cases not in (None, "none")
    self.fingerprints = _fingerprints.Fingerprints(self.settings, workdir, source)
    self.facts = _keys.Facts(inputs, self.fingerprints)
    self.finished = dict(workdir.stages)  # With those that --from will copy.
    self.split: str | None = None  # "test" or "whole", if it scores or ranks one.
    self.planned: dict[str, Stage] = {}
    self.unfinished = self.path(UNFINISHED)  # The running stage's own folder.
    self._models: dict[str, models.Classifier] = {}

  def has(self, stage: str) -> bool:
    return stage in self.planned or stage in self.finished

  def add(self, stage: Stage) -> None:
    after = [name for name in stage.after if self.has(name)]
    self.planned.setdefault(stage.name, dataclasses.replace(stage, after=after))

  def path(self, output: str) -> pathlib.Path:
    return self.workdir.path / output

  @property
  def subject(self) -> str:
    """The name of the model under test."""
    if self.settings.black_box:
      return "black_box"
    if self.inputs.trains_twins or (self.settings.vulnerable and self.has(RESISTANT)):
      return RESISTANT
    return (
      VULNERABLE if self.has(VULNERABLE) and not self.settings.vulnerable else GIVEN
    )

  def given(self, name: str) -> models.Classifier | None:
    """The user's own model that goes by this name, if one does."""
    if self.inputs.trains_twins:
      return None
    if name == VULNERABLE and self.settings.vulnerable:
      return self.inputs.vulnerable
    return self.inputs.model if name in (GIVEN, self.subject) else None

  def model(self, name: str) -> models.Classifier:
    if name not in self._models:
      s = self.settings
      definition = s.model if _plugins.is_reference(s.model) else s.definition
      self._models[name] = self.given(name) or models.load(
        self.path(f"models/{name}"), definition=definition
      )
    return self._models[name]

  def save(self, name: str, model: models.Classifier, *, trained: bool = True) -> None:
    s = self.settings
    ancestor = s.vulnerable if name == VULNERABLE and s.vulnerable else s.model
    sources = models.trained_on(ancestor)
    if trained:
      dataset = self.inputs.dataset
      sources.append(dataset.train.source)
      part = ENTIRE if dataset.whole is None else WITHOUT + dataset.fifth
      sources.append(dataset.train.source + part)
    models.save(model, self.path(f"models/{name}"), trained_on=sources)
    self._models[name] = model
