"""The stage that ranks inputs, and then scores the ranking if there are labels."""

import functools
import shutil
from typing import Any

import numpy as np

from twinfuzz_jax import _errors, _files, _plugins, data, selection, store
from twinfuzz_jax.pipeline.engine import Job, Stage, hashed
from twinfuzz_jax.pipeline.inputs import other_order
from twinfuzz_jax.pipeline.stages import _scored_images, _training

TOP = "stages/top.npz"
_SHOWN = 24


def _answers_file(job: Job, name: str) -> str:
  """Named by the function, and by the source of its module."""
  parts = (hashed(each)["sha256"] for each in (name, job.fingerprints.plugin(name)))
  return f"stages/answers-{'-'.join(parts)}.bin"


def _black_box(job: Job, name: str) -> selection.BlackBox:
  s, file = job.settings, job.path(_answers_file(job, name))
  file.parent.mkdir(exist_ok=True)
  if not file.exists():
    # The wrapper may have been mended after a failure; a branch gets no such trust.
    edited = sorted(file.parent.glob(file.name.rpartition("-")[0] + "-*.bin"))
    if edited:
      edited[0].rename(file)
      job.inputs.warnings.append(
        f"{name} was edited after some answers were stored, and they were "
        "reused. If its model has changed, rank again in a new --workdir."
      )
    elif (inherited := job.source.path / _answers_file(job, name)).exists():
      with _files.atomic(file) as partial:
        shutil.copy(inherited, partial)
  function, classes = _plugins.resolve(name), len(job.inputs.class_names)
  return selection.BlackBox(function, classes, max_queries=s.max_queries, file=file)


def _sources(job: Job, cases: store.StoredCases) -> list[str] | None:
  """The files that the cases' origins came from, if the data set has files."""
  found = np.full(len(cases.split), "", object)
  for split in (job.inputs.dataset.train, job.inputs.dataset.test):
    if (names := split.stored.names) is not None and cases.origin_hashes is not None:
      rows = cases.rows_in(split)
      found[rows >= 0] = [names[i] for i in split.indices[rows[rows >= 0]]]
  return found.tolist() if found.any() else None


def _to_rank(job: Job, split: str | None) -> tuple[data.Split, list[str] | None]:
  """The inputs with any labels, and where each came from."""
  if split is None:
    path = (job.cases_given and job.settings.cases) or job.path(store.CASES)
    cases = job.inputs.read_cases(path)
    return cases.split, _sources(job, cases)
  inputs = job.inputs.stored_split(split)
  names = inputs.stored.names
  return inputs, [str(i) if names is None else names[i] for i in inputs.indices]


def _plain(value: Any) -> Any:
  if hasattr(value, "_asdict"):
    return {name: _plain(each) for name, each in value._asdict().items()}
  return value


def _rank(job: Job, split: str | None) -> store.Ranking:
  inputs, s, (ranked, sources) = job.inputs, job.settings, _to_rank(job, split)
  box = _black_box(job, s.black_box) if s.black_box else None
  pool = selection.Pool(
    ranked.with_labels(None),
    box or job.model(job.subject),
    train=None if inputs.cases_only else inputs.stored_split("train"),
    budget=job.methods.budget if _plugins.is_reference(s.method) else None,
    seed=s.seed,
    chunk_size=s.chunk_size,
  )
  ranking = selection.named(s.method, s.method_args)(pool)
  order, predictions = ranking.order, pool.predict(ranked)
  names = (*inputs.class_names, "")  # -1 stands for logits that are not finite.
  texts = {"prediction": [names[each] for each in predictions]}
  texts |= {"source": sources} if sources else {}
  store.write_ranking(job.path(store.RANKING), ranking, texts)

  top = order[:_SHOWN]
  shown = {"rows": top, "images": ranked.take(top), "predictions": predictions[top]}
  shown |= {"sources": np.array([sources[i] if sources else "" for i in top], str)}
  metrics = None
  if ranked.labels is not None:
    shown["labels"] = ranked.labels[top]
    metrics = _plain(selection.assess((predictions != ranked.labels)[order]))
  with _files.atomic(job.path(TOP)) as partial:
    np.savez(partial, allow_pickle=False, **shown)
  return {
    "method": s.method,
    "inputs": len(ranked),
    "split": split,
    "file": s.cases if job.cases_given else None,
    "sha256": pool.inputs.fingerprint(),
    "queries": box.queries if box else None,
    "facts": dict(ranking.facts),
    "metrics": metrics,
  }


def _split_to_rank(job: Job) -> str:
  method, warnings = job.settings.method, job.inputs.warnings
  if "fuzz" in job.source.stages:
    raise _errors.InputError(
      f"With these settings, the cases of {job.source.path} no longer apply. To rank "
      f"them all the same, add --cases={job.source.path / store.CASES}."
    )
  split = _scored_images.split_name(job)
  advice = "Give the training images as --dataset, and these as --test_dataset."
  if split == "whole" and method in ("dsa", "lsa"):
    warnings.append(
      f"{method} measures inputs against training images, so it ranks only the "
      f"held-out fifth of this set, against the rest. {advice}"
    )
    return _scored_images.split_name(job, whole_if_unseen=False)
  if split == "whole" and method == "lbt":
    warnings.append(
      "The surrogate learns from some of the images that it ranks, which hides their "
      f"faults. {advice}"
    )
  return split


def warn_of_class_order(job: Job) -> None:
  inputs = job.inputs
  is_guess = job.settings.black_box and inputs.dataset.guessed_order
  if is_guess and other_order(inputs.class_names):
    inputs.warnings.append(
      "The black box's classes are taken to be in the natural order of their names, "
      "but Keras and torchvision use sorted(), which differs here. Give "
      "--class_names."
    )


def add_ranking(job: Job) -> None:
  """Ranks --cases, else the directory's own, else the images that would be scored."""
  inputs, s, train = job.inputs, job.settings, job.inputs.dataset.train
  if s.max_queries and not s.black_box:
    raise _errors.InputError("--max_queries caps a --black_box. Give one, or no cap.")
  like = (
    selection.BlackBox(len, len(inputs.class_names)) if s.black_box else inputs.model
  )
  selection.check_method(
    s.method,
    s.method_args,
    selection.Pool(train[:0].with_labels(None), like, train=train),
  )
  warn_of_class_order(job)
  if inputs.trains_twins and not s.black_box:
    _training.add_twins(job)
  elif "dataset" not in s.given and s.method != "random":
    inputs.warnings.append(
      "With no --dataset, the Fashion-MNIST sample stands in for the model's data."
    )
  cases = job.cases_given and hashed(inputs.read_cases(str(s.cases)).fingerprint())
  job.split = split = None if cases or job.has("fuzz") else _split_to_rank(job)
  own = {
    "settings": job.fingerprints.keywords(s.method_args),
    "cases": cases or None,
    "split": split and split + _scored_images.limit_of(job, split),
  }
  flags = ("method", "black_box", "max_queries", *(["test_dataset"] if split else []))
  if _plugins.is_reference(s.method):  # No built-in one reads the budget.
    flags += ("eps", "norm")
  key = job.keys.of(*flags, **own)
  if inputs.cases_only:
    del key["dataset"]
  after = [job.subject, *([] if cases else ["fuzz"])]
  job.add(
    Stage(
      "ranking",
      f"Ranking by {s.method}",
      key,
      functools.partial(_rank, split=split),
      after,
      outputs=[store.RANKING, TOP],
      covered=["method_args"],  # Its key holds them as "settings".
    )
  )
