"""Opens what a command left in its work directory."""

import dataclasses
import os
import pathlib
from typing import cast

from twinfuzz_jax import _errors, _files, fuzzing, models
from twinfuzz_jax.store import _workdir
from twinfuzz_jax.store._results import Results

_REMEDY = "Name the work directory of a command that has finished."


@dataclasses.dataclass(frozen=True)
class Run:
  """A work directory, for reading.

  Attributes:
    results: Its `results.json`.
  """

  path: pathlib.Path
  results: Results = dataclasses.field(repr=False)

  def cases(self, round: int = 1) -> fuzzing.Cases:
    """The cases that a round of fuzzing found. Large arrays are mapped, not read."""
    file = self.path / _workdir.cases_file(round)
    if not file.exists():
      raise _errors.InputError(f"{self.path} has no cases of round {round}.")
    return fuzzing.cases_from_arrays(_files.read_arrays(file))

  def model(self, name: str, *, definition: str | None = None) -> models.Classifier:
    """A saved model, such as "hardened". `definition` is as in `models.load`."""
    saved = sorted(folder.name for folder in self.path.glob("models/[!.]*"))
    if name not in saved:
      raise _errors.unknown(f"model in {self.path}", name, saved)
    return models.load(self.path / "models" / name, definition=definition)


def read(workdir: str | os.PathLike[str]) -> Run:
  """Opens a work directory of this or an earlier release, and writes nothing."""
  path = pathlib.Path(workdir).expanduser()
  results = _files.read_json(path / _workdir.RESULTS, _workdir.FORMAT_VERSION, _REMEDY)
  if "evaluations" not in results:
    raise _errors.InputError(f"{path} holds a sweep or a comparison. {_REMEDY}")
  for scores in (*results["models"].values(), *results["evaluations"]):
    scores.setdefault("threats", {})
  return Run(path, cast(Results, results))
