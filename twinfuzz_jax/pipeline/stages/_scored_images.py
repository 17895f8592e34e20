"""Which images a command scores or ranks, and in what order."""

import numpy as np

from twinfuzz_jax import _errors, data
from twinfuzz_jax._runtime._progress import log
from twinfuzz_jax.pipeline.engine import MODELS, Job
from twinfuzz_jax.pipeline.inputs import held_out

_SCORE_ALL = "To score all of a set, name it as --test_dataset."


def _check_unseen(job: Job, marks: list[str], is_trained_here: bool) -> None:
  inputs, test = job.inputs, job.inputs.dataset.test
  is_seen = held_out.would_score_seen(marks, inputs.dataset)
  if job.settings.test_dataset is None and is_seen:
    raise _errors.InputError(
      "The model was trained on these very images, or on most of them, so their scores "
      f"would flatter it. Give images that it never saw. {_SCORE_ALL}"
    )
  if inputs.scores_all and inputs.dataset.lone is not None:
    is_seen |= is_trained_here or test.as_named_in(marks).source in marks
  if is_seen:
    inputs.warnings.append(
      "The model was trained on images of this test split, so its scores flatter it."
    )


def _check_fifth(job: Job) -> None:
  inputs = job.inputs
  lone, fifth = inputs.dataset.lone, inputs.dataset.held_out
  assert lone is not None and fifth is not None
  if not fifth:
    raise _errors.InputError(
      f"None of the {len(lone)} images lies in the held-out fifth, so there is nothing "
      f"to test on. Add images. {_SCORE_ALL}"
    )
  if not inputs.labelled:
    return
  if len(lacking := np.setdiff1d(lone.require_labels(), fifth.require_labels())):
    names = data.listed([inputs.class_names[label] for label in lacking])
    inputs.warnings.append(
      f"The held-out fifth has no image of {names}, so no score covers "
      f"{'that class' if len(lacking) == 1 else 'those classes'}. Add more of them."
    )


def split_name(job: Job, whole_if_unseen: bool = True) -> str:
  """A lone split is scored whole only by models that were not trained on one."""
  inputs = job.inputs
  marks = [mark for each in inputs.marks.values() for mark in each]
  trained = any(job.has(name) and not job.given(name) for name in MODELS)
  _check_unseen(job, marks, trained)
  if inputs.dataset.lone is None:
    return "test"
  if whole_if_unseen and inputs.scores_all:
    return "whole"
  if whole_if_unseen and not trained and job.command != "run":
    if not held_out.saw_all_but_a_fifth(marks):
      if marks:
        inputs.warnings.append(
          "This is no set that the model was trained on here, so all of it is scored. "
          "If it shares images with one, the scores flatter the model."
        )
      return "whole"
    log.info(
      "The model was trained here, so only the held-out fifth is scored. %s", _SCORE_ALL
    )
  _check_fifth(job)
  return "test"


def limit_of(job: Job, split: str | None) -> str:
  """Any --test_size on a whole set, which the held-out set's fingerprint misses."""
  whole = job.inputs.dataset.whole
  cut = split == "whole" and whole is not None and len(whole) < len(whole.stored.pixels)
  return str(job.settings.test_size) if cut else ""


def scan_order(dataset: data.Dataset, split: str) -> data.Split:
  """A fixed random order. A mended model can be compared on its first images."""
  part: data.Split = getattr(dataset, split)
  if dataset.lots is not None:
    return dataset.first(part, None)
  # The legacy generator's stream never changes.
  return part[np.random.RandomState(1).permutation(len(part))]
