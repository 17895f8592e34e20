"""A command's stages, and the models that they hand to one another."""

import copy
import dataclasses
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from twinfuzz_jax import _plugins, fuzzing, kernels, models, store
from twinfuzz_jax.pipeline.engine import _fingerprints, _keys
from twinfuzz_jax.pipeline.inputs import Inputs, Methods
from twinfuzz_jax.pipeline.settings import FLAGS, Settings, where

# A model's stage has the model's name. GIVEN is the user's model, where it lies.
MODELS = ("vulnerable", "resistant", "control", "retrained", "hardened")
VULNERABLE, RESISTANT, CONTROL, RETRAINED, HARDENED = MODELS
GIVEN = "model"


class Paired(NamedTuple):
  """The images of a baseline's evaluation, which a gate's must repeat.

  Attributes:
    rows: Those that it attacked, in the split as stored.
    fills: Others make up the --attack_size, since the user gave one.
  """

  split: str
  rows: np.ndarray
  fills: bool


@dataclasses.dataclass(frozen=True)
class Stage:
  """Work that is done once in a directory, and skipped while its key matches.

  Attributes:
    title: What to print when it starts, if anything.
    run: Does the work and returns its result, as JSON. The job that it is given can
      read only the flags in its key, in those of `after`, and in `covered`.
    after: The stages whose outputs it reads.
    outputs: The files and folders that it writes.
    due: Asked at its turn; false leaves it out.
    covered: Flags that its name or its key stands for under another name.
  """

  name: str
  title: str
  key: _keys.Key
  run: Callable[["Job"], Mapping[str, object]]
  after: Sequence[str] = ()
  outputs: Sequence[str] = ()
  due: Callable[[], bool] | None = None
  covered: Sequence[str] = ()


class Job:
  """One command's view of its directory: the finished stages and the planned ones.

  Attributes:
    source: The directory of --from, or else the directory itself.
    finished: The directory's stages, with those that --from will copy.
    split: "test" or "whole", if the command scores or ranks one.
    unfinished: The running stage's folder for work in progress.
    candidates: In a sweep, the seed attacks' results that its cells share.
    paired: Set only if it is compared with a --baseline.
    directory_ball: Set only if `evaluate` scores at another eps or norm than this.
  """

  def __init__(
    self,
    command: str,
    settings: Settings,
    inputs: Inputs,
    workdir: store.Workdir,
    source: store.Workdir,
    recorded: Mapping[str, Any],
  ) -> None:
    self.command, self.workdir, self.source = command, workdir, source
    self.settings = self._all_settings = settings
    self.inputs, self.methods = inputs, Methods(settings, inputs, recorded)
    self.fingerprints = _fingerprints.Fingerprints(settings, workdir, source)
    self.keys = _keys.Keys(inputs, self.methods, self.fingerprints)
    # A flagfile may name cases for a command that takes none.
    takes_cases = command in FLAGS["cases"].commands
    self.cases_given = takes_cases and settings.cases not in (None, "none")
    self.finished = dict(workdir.stages)
    self.planned: dict[str, Stage] = {}
    self.split: str | None = None
    self.unfinished = self.path(store.UNFINISHED)
    self.candidates: dict[str, fuzzing.CandidateCache] | None = None
    self.paired: Paired | None = None
    self.directory_ball: kernels.Budget | None = None
    self._models: dict[str, models.Classifier] = {}

  def has(self, stage: str) -> bool:
    return stage in self.planned or stage in self.finished

  def add(self, stage: Stage) -> None:
    after = [name for name in stage.after if self.has(name)]
    self.planned.setdefault(stage.name, dataclasses.replace(stage, after=after))

  def as_seen_by(self, stage: Stage, unfinished: pathlib.Path) -> "Job":
    """The job that a stage runs with. It fails on reading a flag outside its key."""
    done = self.workdir.stages
    earlier = (flag for name in stage.after if name in done for flag in done[name].key)
    omitted = where(lambda flag: flag.omit_unset and not self.keys[flag.name])
    view = copy.copy(self)
    view.settings = self.settings.only([*stage.key, *stage.covered, *earlier, *omitted])
    view.methods, view.unfinished = self.methods.under(view.settings), unfinished
    return view

  def path(self, output: str) -> pathlib.Path:
    return self.workdir.path / output

  def attempts(self, stage: str) -> pathlib.Path:
    """The folder of a stage's checkpoints, under any key."""
    return self.path(store.UNFINISHED) / _fingerprints.hashed(stage)["sha256"]

  def left_by_first_release(self, stage: str) -> bool:
    """Whether release 0.1 stopped in this stage, and so left no key of it."""
    is_known = stage in self.finished or stage in self.workdir.begun
    return self.workdir.first_release and not is_known and self.attempts(stage).exists()

  def result(self, stage: str) -> Any:
    """What a finished stage returned. Its reader knows the type."""
    return self.workdir.stages[stage].result

  @property
  def subject(self) -> str:
    """The name of the model under test."""
    s = self._all_settings
    if s.black_box:
      return "black_box"
    if self.inputs.trains_twins or (s.vulnerable and self.has(RESISTANT)):
      return RESISTANT
    return VULNERABLE if self.has(VULNERABLE) and not s.vulnerable else GIVEN

  def shown(self, name: str) -> str:
    """What messages call a model: the user's own is `model` in every command."""
    is_taken = self.inputs.outsider or any(e["path"] for e in self.workdir.evaluations)
    is_users = name == self.subject and not self.inputs.trains_twins
    return GIVEN if is_users and not is_taken else name

  def given(self, name: str) -> models.Classifier | None:
    """The user's own model that goes by this name, if one does."""
    if self.inputs.trains_twins:
      return None
    if name == VULNERABLE and self._all_settings.vulnerable:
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
    s = self._all_settings
    ancestor = s.vulnerable if name == VULNERABLE and s.vulnerable else s.model
    sources = models.trained_on(ancestor)
    sources += self.inputs.training_marks if trained else []
    models.save(model, self.path(f"models/{name}"), trained_on=sources)
    self._models[name] = model
