"""The stage of `scan`: every threat on one block of images after another, for a time.

Each block's result under each threat is a file, so a longer scan goes on from them.
"""

import contextlib
import functools
import itertools
import pathlib
import time
from collections.abc import Iterator

import numpy as np

from twinfuzz_jax import (
  _errors,
  _files,
  _plugins,
  attacks,
  data,
  evaluation,
  selection,
  store,
  threats,
)
from twinfuzz_jax._runtime import _progress
from twinfuzz_jax.pipeline.engine import GIVEN, Job, Stage, hashed
from twinfuzz_jax.pipeline.stages import (
  _breaking_points,
  _measure,
  _ranking,
  _scored_images,
  _summary,
)
from twinfuzz_jax.pipeline.stages._measure import Measured, Target
from twinfuzz_jax.pipeline.stages._scores import Scored

SUITE = "scan"
_FIRST_BLOCK, _LARGEST_BLOCK = 16, 256
_BLOCK_WORK = 2e10  # The multiply-adds of one pass over a block, at most.
_CLEAN_SHARE = 0.2  # Of the time, at most, for clean accuracy.
_RESERVE_SHARE, _MOST_RESERVE = 0.1, 4.0  # Seconds for the last pass and the report.


class _OutOfTime(Exception):
  pass


def _blocks(count: int, target: Target) -> Iterator[slice]:
  """They start small, so that a short scan reaches every threat."""
  cost = target.classifier.multiply_adds if target.classifier else 1
  largest = int(np.clip(_BLOCK_WORK / cost, _FIRST_BLOCK, _LARGEST_BLOCK))
  start, size = 0, _FIRST_BLOCK
  while start < count:
    yield slice(start, min(start + size, count))
    start, size = start + size, min(2 * size, largest)


class _Scan:
  """A scan's work, and its clock, which counts earlier commands' time too."""

  def __init__(self, job: Job, target: Target, test: data.Split, folder: str) -> None:
    self._job, self._target, self._test = job, target, test
    self._folder, self._limit = job.path(folder), job.settings.max_seconds or 0
    self._folder.mkdir(parents=True, exist_ok=True)
    self.classes, self._pace = np.zeros(0, np.int32), 0.0  # Seconds for a pass.
    before = 0.0
    if (file := self._folder / "clean.npz").exists():
      stored = _files.read_arrays(file)
      self.classes, before = np.array(stored["classes"]), float(stored["seconds"])
    self._began = time.monotonic() - before
    self._has_compiled_ball = False

  @property
  def _spent(self) -> float:
    return time.monotonic() - self._began

  @property
  def _left(self) -> float:
    reserve = min(_RESERVE_SHARE * self._limit, _MOST_RESERVE)
    return self._limit - reserve - self._spent

  @property
  def clean(self) -> data.Split:
    """The images classified so far. Without labels, their classes stand in."""
    part = self._test[: len(self.classes)]
    return part if part.labels is not None else part.with_labels(self.classes)

  def _write(self, name: str, **arrays: np.ndarray | float) -> None:
    with _files.atomic(self._folder / name) as partial:
      np.savez(partial, allow_pickle=False, **arrays)

  def save(self) -> None:
    self._write("clean.npz", classes=self.classes, seconds=self._spent)

  def _classify(self, stop: int) -> None:
    if len(part := self._test[len(self.classes) : stop]):
      self.classes = np.concatenate([self.classes, self._target.judge(part)[0]])

  def classify_first(self) -> None:
    for block in _blocks(len(self._test), self._target):
      if not len(self.classes) or self._spent < _CLEAN_SHARE * self._limit:
        self._classify(block.stop)

  def _judge(self, split: data.Split) -> tuple[np.ndarray, np.ndarray]:
    if self._left < self._pace * len(split):
      raise _OutOfTime
    began, verdicts = time.monotonic(), self._target.judge(split)
    pace = (time.monotonic() - began) / len(split)
    self._pace = min(self._pace or pace, pace)  # Full batches are the fastest.
    return verdicts

  def _has_time_for_ball(self, images: int) -> bool:
    """Its search cannot be stopped midway, so its time is estimated."""
    assert self._target.classifier
    compiling = 2 + self._target.classifier.multiply_adds / 2e8
    work = 1.5 * attacks.nearest().passes * images * self._pace
    return self._left > work + compiling * (not self._has_compiled_ball)

  def _file(self, block: slice, number: int) -> pathlib.Path:
    return self._folder / f"{block.start}-{number}.npz"

  def _try(self, block: slice, number: int, threat: threats.Threat) -> None:
    self._classify(block.stop)
    part = self.clean[block]
    right, target = self.classes[block] == part.labels, self._target
    if not threats.is_ball(threat):
      target = target._replace(judge=self._judge)
    found = _measure.measure(self._job, target, part, right, threat)
    self._write(self._file(block, number).name, **found._asdict())
    self._has_compiled_ball |= threats.is_ball(threat)
    self.save()

  def run(self) -> None:
    """Tries threats until the images or the time run out."""
    wanted = dict(enumerate(self._job.methods.threats_by_name.values()))
    bar = _progress.bar("scanning", len(self._test), "images")
    with bar, contextlib.suppress(_OutOfTime):
      for block in _blocks(len(self._test), self._target):
        for number, threat in list(wanted.items()):
          if self._file(block, number).exists():
            continue
          if self._left <= 0:
            return
          size = block.stop - block.start
          if threats.is_ball(threat) and not self._has_time_for_ball(size):
            del wanted[number]  # The others may still have time for more images.
          else:
            self._try(block, number, threat)
        bar.update(block.stop - block.start)

  def measured(self) -> dict[str, Measured]:
    found = {}
    for number, name in enumerate(self._job.methods.threats_by_name):
      files = (self._file(b, number) for b in _blocks(len(self._test), self._target))
      done = itertools.takewhile(pathlib.Path.exists, files)
      if parts := [Measured(**_files.read_arrays(file)) for file in done]:
        found[name] = _measure.join(parts)
    return found


def _target(job: Job, scored: Scored) -> Target:
  s = job.settings
  if not s.black_box:
    model = scored.classifier(job)
    return Target(evaluation.judge_by(model, s.chunk_size), model)
  function, classes = _plugins.resolve(s.black_box), len(job.inputs.class_names)

  def judge(split: data.Split) -> tuple[np.ndarray, np.ndarray]:
    # Changed images seldom repeat, so no answers are kept from call to call.
    return selection.BlackBox(function, classes).predict(split), np.zeros(len(split))

  return Target(judge, None)


def _scan(
  job: Job, stage: str, scored: Scored, split: str, folder: str
) -> store.ScoreStage:
  test = _scored_images.scan_order(job.inputs.dataset, split)
  scan = _Scan(job, _target(job, scored), test, folder)
  scan.classify_first()
  if job.inputs.labelled:
    accuracy = evaluation.Accuracy.of(scan.classes == scan.clean.labels)
    line = "  Clean accuracy: %.1f%% on %d images"
    _progress.log.info(line, 100 * accuracy.value, accuracy.size)
  scan.run()
  scan.save()
  clean, measured = scan.clean, scan.measured()
  withstood = {name: found.withstood for name, found in measured.items()}
  result = _summary.summarise(
    job, stage, clean, scan.classes, clean, measured, withstood
  )
  result["probed"] = _summary.pack_each(withstood)
  _breaking_points.write(job, clean, measured)
  sizes = (len(withstood.get(name, ())) for name in job.methods.threats_by_name)
  result["complete"] = min(sizes) == len(test)
  if missing := [name for name in job.methods.threats_by_name if name not in measured]:
    result["warnings"].append(
      f"Time ran out before it could try {', '.join(missing)}. The same command with a "
      "longer --max_seconds and this --workdir goes on."
    )
  return result


def add_scan(job: Job, scored: Scored | None) -> list[store.Evaluation]:
  """Plans the scan of a model, or with None of the black box."""
  s, chosen = job.settings, job.methods.threats_by_name
  if s.black_box and (balls := [n for n, t in chosen.items() if threats.is_ball(t)]):
    raise _errors.InputError(
      f"The threat {balls[0]} needs gradients, and --black_box has none. Leave it out."
    )
  _ranking.warn_of_class_order(job)
  scored = scored or Scored(GIVEN, path=str(s.black_box))
  job.split = split = _scored_images.split_name(job)
  key = job.keys.of("test_dataset", "eps", "norm", "vulnerable", "black_box")
  after = [] if scored.extra else [scored.name]
  identity = scored.identity(job)
  terms = [key, job.keys["threats"], split, _scored_images.limit_of(job, split)]
  tag = hashed([identity, *terms])["sha256"]
  name = f"{SUITE}/{identity}/{tag}-{s.max_seconds:g}-{s.export_faults}"
  # The breaking points on disk are the latest scan's, so an earlier one runs again.
  if [n for n in job.workdir.stages if n.startswith(f"{SUITE}/")][-1:] != [name]:
    job.workdir.stages.pop(name, None)
    job.finished.pop(name, None)
  run = functools.partial(
    _scan, stage=name, scored=scored, split=split, folder=f"stages/scan-{tag}"
  )
  title = f"Scanning for up to {s.max_seconds:g} s"
  outputs = [_summary.pictures_file(name), *_breaking_points.FILES]
  covered = ("threats", "max_seconds", "export_faults")
  job.add(Stage(name, title, key, run, after, outputs, covered=covered))
  about = {"model": scored.name, "suite": SUITE, "split": split}
  return [{**about, "path": scored.path or None, "stages": {"score": name}}]  # type: ignore[typeddict-item]
