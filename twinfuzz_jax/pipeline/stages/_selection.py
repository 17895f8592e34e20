"""Which of a file's cases a model is retrained on."""

import pathlib
from typing import Any

import numpy as np

from twinfuzz_jax import _errors, models, repair, selection, store
from twinfuzz_jax.pipeline.engine import Job, Key, hashed

COVERED = ("method_args",)  # Its key holds them as "selector's args".


def scored_split_error(source: object) -> _errors.InputError:
  return _errors.InputError(
    f"The cases of {source} come from the test split, and training on them would "
    "falsify every score. Fuzz with --seed_split=train."
  )


def trainable(job: Job, cases: store.StoredCases) -> np.ndarray:
  """`[N]`: false for cases from the validation share. Refuses any from the test's."""
  inputs, test = job.inputs, job.inputs.dataset.test
  # It includes the images that --test_size leaves out.
  if (scored := inputs.dataset.held_out) is None:
    scored = test.at_stored(np.arange(len(test.stored.pixels)))
  # Public sets hold a few images twice; a training image is never held out.
  foreign = cases.rows_in(inputs.stored_split("train")) < 0
  # Bare indices tell the splits apart only where there is one stored split.
  comparable = cases.origin_hashes is not None or inputs.dataset.whole is not None
  if comparable and foreign.any() and (foreign & cases.made_from(scored)).any():
    raise scored_split_error(cases.path)
  return ~(foreign & cases.made_from(inputs.validation))


def key(job: Job) -> Key:
  """The selection's part of a stage's key. Checks the method and its settings too."""
  s = job.settings
  if store.is_ranking(s.select):
    method: Any = hashed(store.read_ranking(s.select, 2**62).tolist())
    return {"select": method, "select_size": job.keys["select_size"]}
  train = job.inputs.dataset.train
  empty = selection.Pool(
    train[:0].with_labels(np.zeros(0)), job.inputs.model, train=train
  )
  selection.check_method(s.select, s.method_args, empty)
  if s.select != "random" and s.select_size is None:
    job.inputs.warnings.append("Without --select_size, --select takes every case.")
  method, settings = (
    job.fingerprints.plugin(s.select),
    job.fingerprints.keywords(s.method_args),
  )
  read = ("select_size", *(("eps", "norm") if s.select_size is not None else ()))
  own = {"select": method, "selector's args": settings}
  return own | {name: job.keys[name] for name in read}


def pool_of(
  job: Job, cases: store.StoredCases, model: models.Classifier
) -> selection.Pool:
  s, train = job.settings, job.inputs.stored_split("train")
  origins = cases.rows_in(train)
  return selection.Pool(
    cases.split,
    model,
    train=train,
    origins=train[origins] if (origins >= 0).all() else None,
    budget=job.methods.budget,
    seed=s.seed,
    chunk_size=s.chunk_size,
  )


def ranked(path: str, cases: store.StoredCases) -> np.ndarray:
  """A ranking's order; if it lies where it was made, it must be of these cases."""
  file = pathlib.Path(path)
  record = store.Workdir.open(file.parent).stages.get("ranking")
  ours = record and file.name == store.RANKING
  if ours and record.result["sha256"] != cases.split.with_labels(None).fingerprint():  # type: ignore[union-attr]
    raise _errors.InputError(
      f"{path} ranks other inputs than {cases.path}. Give the --cases that it was "
      "made for."
    )
  return store.read_ranking(path, len(cases.split))


def rows(job: Job, cases: store.StoredCases, model: models.Classifier) -> np.ndarray:
  """The cases that `model` is to be trained on."""
  s, count = job.settings, len(cases.split)
  order, size = np.arange(count), s.select_size
  if store.is_ranking(s.select):
    order = ranked(s.select, cases)
  elif count and size is not None:
    order = selection.named(s.select, s.method_args)(pool_of(job, cases, model)).order
  order = order[trainable(job, cases)[order]]
  order = order[: repair.selected_count(size, count)]
  if count and not len(order):
    raise _errors.InputError(
      f"The selection takes none of the {count} cases. Check --select and "
      "--select_size, or train the control with --cases=none."
    )
  return order
