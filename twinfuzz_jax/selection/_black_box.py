"""A model that can only be asked for classes, and is never asked twice."""

import hashlib
import os
import pathlib
import traceback
from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from twinfuzz_jax import _errors, data
from twinfuzz_jax._runtime import _progress

_RECORD = np.dtype([("digest", "V16"), ("answer", "<i4")])


def _digests(images: data.Split) -> list[bytes]:
  rows = (images.take(slice(row, row + 1)).tobytes() for row in range(len(images)))
  return [hashlib.blake2b(pixels, digest_size=16).digest() for pixels in rows]


class BlackBox:
  """Wraps a function from float32 NumPy images `[B, H, W, C]` to `[B]` classes.

  Args:
    function: It is never traced.
    num_classes: Answers must lie below it.
    max_queries: A cap on the distinct images asked about. Answers from `file`
      count too, so a resumed run goes as an unbroken one would.
    file: Keeps each batch's answers as soon as they arrive.
    batch_size: The most images in one call.

  Example:
    >>> box = selection.BlackBox(lambda images: np.zeros(len(images), int), 10)
    >>> box.predict(split[:3]).tolist(), box.queries
    ([0, 0, 0], 3)
  """

  def __init__(
    self,
    function: Callable[[np.ndarray], npt.ArrayLike],
    num_classes: int,
    *,
    max_queries: int | None = None,
    file: str | os.PathLike[str] | None = None,
    batch_size: int = 256,
  ) -> None:
    _errors.check_number("The black box's batch size", batch_size, 1, whole=True)
    self.num_classes, self.max_queries = num_classes, max_queries
    self.paid = 0  # Rows sent to the function.
    self._function, self._batch_size = function, batch_size
    self._file = None if file is None else pathlib.Path(file)
    self._answers: dict[bytes, int] = {}
    self._asked: set[bytes] = set()
    if self._file and self._file.exists():
      stored = self._file.read_bytes()
      records = np.frombuffer(stored, _RECORD, len(stored) // _RECORD.itemsize)
      self._answers = {d: a for d, a in records.tolist() if 0 <= a < num_classes}

  @property
  def queries(self) -> int:
    """The distinct images asked about so far."""
    return len(self._asked)

  def queries_left_after(self, images: data.Split) -> float:
    """What the cap would leave once these were asked about; negative if too little."""
    cap = np.inf if self.max_queries is None else self.max_queries
    return cap - len(self._asked.union(_digests(images)))

  def predict(self, images: data.Split) -> np.ndarray:
    """Each image's class. A request that would pass the cap sends nothing."""
    digests = _digests(images)
    asked = self._asked.union(digests)
    if self.max_queries is not None and len(asked) > self.max_queries:
      raise _errors.InputError(
        f"This takes {len(asked):,} queries, over `max_queries={self.max_queries}`. "
        "Raise it, or rank fewer inputs."
      )
    self._asked = asked
    rows = list(
      {d: i for i, d in enumerate(digests) if d not in self._answers}.values()
    )
    with _progress.bar("querying", len(rows), "images") as bar:
      for start in range(0, len(rows), self._batch_size):
        batch = rows[start : start + self._batch_size]
        answers = self._call(images.take(batch)).tolist()
        self._keep([(digests[i], a) for i, a in zip(batch, answers, strict=True)])
        bar.update(len(batch))
    return np.array([self._answers[digest] for digest in digests], np.int32)

  def _keep(self, pairs: list[tuple[bytes, int]]) -> None:
    self._answers.update(pairs)
    if self._file:
      self._file.parent.mkdir(parents=True, exist_ok=True)
      with self._file.open("ab") as file:
        # A crash may have left part of a record.
        file.truncate(file.tell() - file.tell() % _RECORD.itemsize)
        file.write(np.array(pairs, _RECORD).tobytes())
        file.flush()
        os.fsync(file.fileno())

  def _call(self, batch: np.ndarray) -> np.ndarray:
    self.paid += len(batch)
    try:
      answers = np.asarray(self._function(batch))
    except Exception as error:
      frames = traceback.extract_tb(error.__traceback__)
      where = f" at {frames[1].filename}, line {frames[1].lineno}" if frames[1:] else ""
      raise self._failure(f"raised {type(error).__name__}{where}: {error}") from error
    if answers.shape not in ((len(batch),), (len(batch), 1)):
      raise self._failure(
        f"returned shape {answers.shape} for {len(batch)} images. It must return one "
        "class index for each, such as scores.argmax(1)"
      )
    if answers.dtype.kind not in "iu":
      raise self._failure(f"returned {answers.dtype} values. Classes must be integers")
    if len(bad := answers[(answers < 0) | (answers >= self.num_classes)]):
      raise self._failure(
        f"returned the class {bad[0]}, outside 0 to {self.num_classes - 1}. If it has "
        "more classes, raise its num_classes, or list them all in `class_names=`"
      )
    return answers.ravel()

  def _failure(self, what: str) -> _errors.InputError:
    kept = f" Its {len(self._answers):,} earlier answers are kept in {self._file}."
    return _errors.InputError(f"The black box {what}.{kept if self._file else ''}")
