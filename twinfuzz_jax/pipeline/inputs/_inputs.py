"""The data and models that the settings name, opened once."""

import dataclasses
import functools
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from twinfuzz_jax import (
  _errors,
  attacks,
  data,
  evaluation,
  models,
  store,
)
from twinfuzz_jax._runtime._progress import log
from twinfuzz_jax.pipeline.inputs import (
  _class_order,
  _fit,
  _opening,
  _preprocessing,
  held_out,
)
from twinfuzz_jax.pipeline.inputs._fit import is_numbered
from twinfuzz_jax.pipeline.settings import Settings

_VALIDATION_SHARE, _MAX_VALIDATION = 0.05, 1000
_UNSETTLED = "that does not settle it, so give the true order with --class_names."


def _divided(
  dataset: data.Dataset, rule: store.SplitRule, *sizes: int | None
) -> data.Dataset:
  if dataset.lone is None:
    return dataset
  lots = dataset.lots if rule == "content" else None
  return data.divided(dataclasses.replace(dataset, lots=lots), *sizes)


class Inputs:
  """Each property opens and checks one input when first read. Nothing is written.

  Every stage may use these, since every key holds their fingerprints.

  Args:
    settings: The flags.
    cases_only: The cases to rank stand in for data, which is never read.
    first_release: Release 0.1 began the directory; see `_opening.data_as_then`.
    outsider: The flags of a model that `evaluate` or `scan` brings from outside.
    rules: By name, the directories whose fifth of a lone split must be kept.
    scores_all: A lone split was named as --test_dataset.
  """

  def __init__(
    self,
    settings: Settings,
    cases_only: bool = False,
    first_release: bool = False,
    *,
    outsider: Settings | None = None,
    rules: Mapping[str, store.SplitRule] | None = None,
    scores_all: bool = False,
  ) -> None:
    self.cases_only, self._first_release = cases_only, first_release
    self._outsider, self._rules, self.scores_all = outsider, rules or {}, scores_all
    self._settings = s = settings
    self._own_rule: store.SplitRule = next(iter(self._rules.values()), "content")
    self.warnings: list[str] = []
    self.stand_ins: dict[int, int] = {}  # For labels, by stored row of the test images.
    self._splits: dict[str, data.Split] = {}
    # The twins are trained here, from fresh weights or from a pretrained body.
    self.trains_twins = s.model in models.ARCHITECTURES or s.fine_tune
    _opening.check_flags(s, self.trains_twins)

  def _open_model(self, name: str, s: Settings) -> models.Classifier:
    """A trained model, with the preprocessing that `s` gives."""
    size = self._settings.image_size
    hint = (*size, 3)[:3] if size else None
    if not data.holds_pictures(self._settings.dataset):
      hint = self._arrays.train.image_shape
    return _opening.model(name, s, hint, size)

  @property
  def _resize(self) -> data.Resize:
    """Where no trained model has its own."""
    s = self._settings
    return data.Resize(s.resize or "crop", s.crop_fraction or 1.0)

  def _load_data(
    self, model: models.Classifier | None, order: Sequence[str] | None = None
  ) -> data.Dataset:
    s, size = self._settings, self._settings.image_size or []
    if self.cases_only:
      bare = store.read_cases(pathlib.Path(s.cases or "")).split.with_labels(None)
      return data.Dataset(bare, bare, ())
    resize = model.resize if model else self._resize
    if model and data.holds_pictures(s.dataset):
      size = [*(size[:2] or model.input_shape[:2]), model.input_shape[2]]
    as_then = functools.partial(_opening.data_as_then, self.warnings)
    load: Any = as_then if self._first_release and not s.labels else data.load
    return load(
      s.dataset,
      None if self.scores_all else s.test_dataset,
      train_size=s.train_size,
      test_size=s.test_size,
      layout=s.layout,
      image_size=(size[0], size[1]) if size else None,
      channels=size[2] if len(size) == 3 else None,
      resize=resize,
      labels=s.labels,
      class_names=order or s.class_names,
      model_classes=model.class_names if model and not s.fine_tune else None,
      test_domain=s.test_domain,
      # Release 0.1 keyed its stages by the hash of all the pixels.
      on_demand=not self._first_release,
    )

  @functools.cached_property
  def _arrays(self) -> data.Dataset:
    return self._load_data(None)

  @functools.cached_property
  def _trained(self) -> models.Classifier | None:
    name = self._settings.model
    return (
      None if name in models.ARCHITECTURES else self._open_model(name, self._settings)
    )

  @functools.cached_property
  def marks(self) -> dict[str, list[str]]:
    """By name, what the given models were trained on here."""
    s = self._settings
    names = (s.model, s.vulnerable, self._outsider and self._outsider.model)
    lone = self._loaded.lone
    return {n: held_out.completed(models.trained_on(n), lone) for n in names if n}

  @functools.cached_property
  def training_marks(self) -> list[str]:
    """For each model that is trained on this data. They may hash all its images."""
    return held_out.marks_of(self.dataset)

  @functools.cached_property
  def split_rule(self) -> store.SplitRule:
    if self._loaded.lone is None or self.scores_all:
      return self._own_rule
    return held_out.rule(self.marks, self._rules)

  def divided(
    self, rule: store.SplitRule, train_size: int | None, test_size: int | None
  ) -> data.Dataset:
    """The data, with any lone split divided in this way."""
    return _divided(self._loaded, rule, train_size, test_size)

  @functools.cached_property
  def dataset(self) -> data.Dataset:
    """As stored: without labels if it has none."""
    s = self._settings
    dataset = self.divided(self.split_rule, s.train_size, s.test_size)
    if dataset.lone is not None and not self.scores_all:
      held_out.check_rebuilt(self.marks, dataset)
    return dataset

  @functools.cached_property
  def _loaded(self) -> data.Dataset:
    if self._trained and (
      data.holds_pictures(self._settings.dataset)
      or not is_numbered(self._trained.class_names)
    ):
      dataset = self._load_data(self._trained)
      order = self._likeliest_order(self._trained, dataset)
      if order is None:
        return dataset
      if len(order) == self._trained.num_classes:
        self._trained = self._trained.replace(class_names=tuple(order))
      return self._load_data(self._trained, order)
    return self._arrays

  def _likeliest_order(
    self, model: models.Classifier, dataset: data.Dataset
  ) -> Sequence[str] | None:
    """Another order of the data's classes, if the model shows that to be its own."""
    s = self._settings
    # A model that was trained here on folders 0 to 11 has those as its real names.
    ours = dataset.class_names == model.class_names and models.trained_on(s.model)
    if s.fine_tune or ours or not dataset.guessed_order:
      return None
    # A directory's later commands must see the images that its first one saw.
    dataset = _divided(dataset, self._own_rule, s.train_size, s.test_size)
    if not (found := _class_order.compare(model, dataset, s.chunk_size)):
      return None
    if self._first_release and found.best != found.present:
      self.warnings.append(
        f"{found} This directory keeps the first, which its stages were made with. A "
        "new --workdir takes the second."
      )
      return None
    which = "first" if found.best == found.present else "second"
    if found.is_clear:
      log.info("%s So the %s is used.", found, which)
    else:
      self.warnings.append(f"{found} The {which} is used; {_UNSETTLED}")
    return None if found.best == found.present else found.best

  @functools.cached_property
  def outsider(self) -> models.Classifier | None:
    flags = self._outsider
    return self._extra_model(flags.model, flags) if flags else None

  def _extra_model(self, path: str, flags: Settings) -> models.Classifier:
    """A second trained model, checked against the data."""
    return self._fitted(self._in_own_order(self._open_model(path, flags)))

  def _in_own_order(self, model: models.Classifier) -> models.Classifier:
    """Names a second model's classes, if it clearly orders them another way."""
    if is_numbered(model.class_names) and not self._settings.class_names:
      found = _class_order.compare(model, self.dataset, self._settings.chunk_size)
      if found and found.is_clear and len(found.best) == model.num_classes:
        return model.replace(class_names=found.best)
      if found and self.dataset.guessed_order:
        self.warnings.append(f"{found} The first is used; {_UNSETTLED}")
    return model

  @property
  def labelled(self) -> bool:
    return self.dataset.train.labels is not None

  @functools.cached_property
  def model(self) -> models.Classifier:
    """The user's trained model; or, if the twins are trained here, their start."""
    s, shape = self._settings, self.dataset.train.image_shape
    if not self.trains_twins:
      assert self._trained
      return self._fitted(self._trained)
    if not self.labelled:
      raise _errors.InputError(
        f"{s.dataset} has no labels, so no model can be trained on it. Add labels, or "
        "give a trained --model, whose predictions then stand in."
      )
    names = self.dataset.class_names
    if self._trained:
      return models.with_new_classes(
        self._trained, names, seed=s.seed, input_shape=shape
      )
    if s.mean or s.std or s.channel_order:
      raise _errors.InputError(
        "--mean, --std and --channel_order describe an imported model, but "
        f"{s.model} is trained here. Leave them out."
      )
    fresh = models.create(s.model, shape, names, seed=s.seed)
    return fresh.replace(resize=self._resize)

  @property
  def class_names(self) -> tuple[str, ...]:
    if not self._settings.black_box:
      return self.model.class_names
    if not self.dataset.class_names:
      raise _errors.InputError(
        f"{self._settings.dataset} has no labels, so the black box's classes are not "
        "known. List them in --class_names."
      )
    return self.dataset.class_names

  @functools.cached_property
  def vulnerable(self) -> models.Classifier | None:
    """The user's weaker twin."""
    if not self._settings.vulnerable:
      return None
    twin = self._extra_model(self._settings.vulnerable, self._settings)
    if twin.num_classes != self.model.num_classes:
      raise _errors.InputError(
        f"--vulnerable has {twin.num_classes} classes and --model has "
        f"{self.model.num_classes}. Twins must share their classes."
      )
    return twin

  def check_preprocessing(self, is_new: bool) -> None:
    """Tries the usual ones on an outsider, and on the others if the run `is_new`."""
    s, dataset = self._settings, self.dataset
    given = {flags.model: (flags, self.outsider)} if (flags := self._outsider) else {}
    if is_new and not self.trains_twins:
      given |= {s.model: (s, self.model), s.vulnerable or "": (s, self.vulnerable)}
    images = max(dataset.train, dataset.whole or dataset.train, key=len)
    for name, (flags, model) in given.items():
      if model and self.labelled and _preprocessing.is_unstated(model, name, flags):
        _preprocessing.check(model, name, images, s.chunk_size)

  def require_training_images(self) -> None:
    if not self.stored_split("train"):
      raise _errors.InputError(
        f"{self._settings.dataset} has too few images: none is left to train on, once "
        "those for testing are held out. Add images."
      )

  @functools.cached_property
  def near_chance(self) -> dict[str, evaluation.Accuracy]:
    """By flag, the user's trained models that do little better than guess."""
    own = None if self.trains_twins else self.model
    given = {"--model": self.outsider or own, "--vulnerable": self.vulnerable}
    found = {}
    for flag, model in given.items():
      if model is not None and self.labelled:
        part = _class_order.quick_sample(model, self.dataset.train or self.dataset.test)
        classes = evaluation.predict(model, part, chunk_size=self._settings.chunk_size)
        accuracy = evaluation.Accuracy.of(classes == part.labels)
        if _fit.is_near_chance(accuracy.value, model):
          found[flag] = accuracy
    return found

  def _fitted(self, model: models.Classifier) -> models.Classifier:
    is_ordered = bool(self._settings.class_names)
    return _fit.fitted(model, self.dataset, is_ordered, self.warnings)

  def _with_labels(self, split: data.Split, known: Mapping[int, int]) -> data.Split:
    if split.labels is not None:
      return split
    labels = np.array([known.get(row, -1) for row in split.indices.tolist()], np.int32)
    if len(others := split[labels < 0]):
      size = self._settings.chunk_size
      labels[labels < 0] = evaluation.predict(self.model, others, chunk_size=size)
    return split.with_labels(labels)

  @functools.cached_property
  def _parts(self) -> tuple[data.Split, data.Split]:
    share = min(_VALIDATION_SHARE, _MAX_VALIDATION / max(len(self.dataset.train), 1))
    return held_out.validation_of(self.dataset, share)

  @property
  def validation(self) -> data.Split:
    """Set aside for whatever is chosen on data; never trained on or fuzzed."""
    return self._parts[1]

  def stored_split(self, name: str) -> data.Split:
    """ "train", "validation", "test" or "whole", without labels if it has none."""
    own = dict(zip(("train", "validation"), self._parts, strict=True))
    return own[name] if name in own else getattr(self.dataset, name)

  def split(self, name: str) -> data.Split:
    """Like `stored_split`, with the subject's predictions for missing labels."""
    if name not in self._splits:
      known = self.stand_ins if name in ("test", "whole") else {}
      self._splits[name] = self._with_labels(self.stored_split(name), known)
    return self._splits[name]

  def read_cases(self, path: str | pathlib.Path, *needed: str) -> store.StoredCases:
    cases = store.read_cases(pathlib.Path(path), *needed)
    labels = np.zeros(0) if cases.split.labels is None else cases.split.labels
    # A black box is known only through the data.
    like = (self.dataset.train.image_shape, len(self.class_names))
    try:
      attacks.check_like(*like, cases.split.image_shape, labels)
    except _errors.InputError as error:
      raise _errors.InputError(f"{path} does not fit the model. {error}") from error
    return cases

  def labelled_cases(self, path: str) -> store.StoredCases:
    cases = self.read_cases(path, "labels")
    if cases.origin_hashes is not None and self.labelled:
      _fit.check_class_order(cases, self.dataset)
    return cases
