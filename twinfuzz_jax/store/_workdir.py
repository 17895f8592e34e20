"""A work directory's record of its settings and finished stages."""

import contextlib
import dataclasses
import fcntl
import hashlib
import pathlib
import shutil
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NotRequired, TypedDict

from twinfuzz_jax import _errors, _files
from twinfuzz_jax.store._results import Versions

FORMAT_VERSION = 1
MANIFEST, _LOCK = "stages.json", ".lock"
RESULTS, FLAGS, REPORT = "results.json", "flags.cfg", "report.html"
CASES, FAULTS, PICTURES = "cases.npz", "faults.csv", "faults"
RANKING = "ranking.csv"
BREAKING_POINTS, BREAKING_CASES = "breaking_points.csv", "breaking_points.npz"
BREAKING_PICTURES = "breaking_points"
UNFINISHED = "stages/unfinished"  # Checkpoints of the stages that were interrupted.
# No stage reads these, so users may save them again or delete them.
_FOR_PEOPLE: tuple[str, ...] = (FAULTS, PICTURES, RANKING)
_FOR_PEOPLE += (BREAKING_POINTS, BREAKING_CASES, BREAKING_PICTURES)

# What holds out a lone split's fifth: each image's content, or in what earlier releases
# began, its position among the others.
SplitRule = Literal["content", "position"]


def cases_file(round_number: int) -> str:
  return CASES if round_number == 1 else f"cases{round_number}.npz"


@dataclasses.dataclass(frozen=True)
class Record:
  """A finished stage."""

  key: dict[str, Any]  # By flag: its value, or a fingerprint of what it names.
  after: list[str]  # The stages whose outputs it read.
  outputs: list[str]  # Its files and folders.
  digests: dict[str, str]  # Of the files among them that later stages read.
  result: dict[str, Any]
  seconds: float
  versions: Versions

  def same_as(self, other: "Record") -> bool:
    return (self.key, self.digests) == (other.key, other.digests)


class Evaluation(TypedDict):
  """One scoring of one model."""

  model: str
  suite: str
  split: str
  path: str | None  # Of a model from outside the directory.
  stages: dict[str, str]  # The names of those that hold its scores, by their kind.
  eps: NotRequired[float]  # With `norm`, only if they are not the directory's.
  norm: NotRequired[str]
  flags: NotRequired[dict[str, Any]]  # Those that repeat it, and that no key holds.
  on_trial: NotRequired[bool]  # A gate made it, and has not passed.


def _digest(path: pathlib.Path) -> str:
  with path.open("rb") as file:
    return hashlib.file_digest(file, "sha256").hexdigest()


@dataclasses.dataclass
class Workdir:
  """Opening one writes nothing; `save` does."""

  path: pathlib.Path
  flags: dict[str, Any] = dataclasses.field(default_factory=dict)  # To be inherited.
  commands: list[list[str]] = dataclasses.field(default_factory=list)
  stages: dict[str, Record] = dataclasses.field(default_factory=dict)
  # Oldest first.
  evaluations: list[Evaluation] = dataclasses.field(default_factory=list)
  claimed: list[str] = dataclasses.field(default_factory=list)  # Ours to replace.
  # The keys of the stages that were started and not finished.
  begun: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
  first_release: bool = False  # Release 0.1 began it, and its data is read as then.
  # If it has stages of that release: by today's fingerprint, the one that they hold.
  aliases: dict[str, str] | None = None
  split_rule: SplitRule = "content"

  @classmethod
  def open(cls, path: pathlib.Path) -> "Workdir":
    if any(p.is_file() for p in (path, *path.parents)):
      raise _errors.InputError(f"{path} is not a folder. Choose another --workdir.")
    if not (path / MANIFEST).exists():
      return cls(path)
    remedy = "Restore it from a copy, or use a new --workdir."
    stored = _files.read_json(path / MANIFEST, FORMAT_VERSION, remedy)
    try:
      stages = {name: Record(**record) for name, record in stored["stages"].items()}
      others = {k: stored[k] for k in ("flags", "commands", "evaluations", "claimed")}
      others["begun"] = stored.get("begun", {})
      others["first_release"] = stored.get("first_release", True)
      others["split_rule"] = stored.get("split_rule", "position")
      return cls(path, stages=stages, aliases=stored.get("aliases", {}), **others)
    except (AttributeError, KeyError, TypeError) as error:
      raise _errors.InputError(f"{path / MANIFEST} is damaged. {remedy}") from error

  @contextlib.contextmanager
  def locked(self) -> Iterator[None]:
    """Keeps other writers out. The system frees the lock of a process that dies."""
    try:
      self.path.mkdir(parents=True, exist_ok=True)
      lock = (self.path / _LOCK).open("a")
    except OSError as error:
      raise _errors.InputError(
        f"Cannot write to {self.path} ({error.strerror}). Choose another --workdir."
      ) from error
    with lock:
      try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
      except BlockingIOError:
        raise self._in_use() from None
      self.check_unchanged()  # Another may have come and gone.
      yield

  def _in_use(self) -> _errors.InputError:
    return _errors.InputError(
      f"{self.path} is in use. Another command is writing to it, or just did. Repeat "
      "this one when that has ended, or choose another --workdir."
    )

  def check_unchanged(self) -> None:
    """Refuses a directory that another command has written to since it was opened."""
    now = Workdir.open(self.path)
    if (now.stages.keys(), now.claimed) != (self.stages.keys(), self.claimed):
      raise self._in_use()

  def save(self) -> None:
    fields = {k: v for k, v in dataclasses.asdict(self).items() if k != "path"}
    _files.write_json(
      self.path / MANIFEST, {"format_version": FORMAT_VERSION, **fields}
    )

  def has_finished(self, about: Evaluation) -> bool:
    return self.stages.keys() >= set(about["stages"].values())

  def note(self, evaluations: Sequence[Evaluation]) -> None:
    """Adds evaluations as the latest. One on trial displaces none that was accepted."""
    for new in evaluations:
      self.evaluations = [
        old
        for old in self.evaluations
        if (old["stages"], old["path"]) != (new["stages"], new["path"])
        or (new.get("on_trial") and not old.get("on_trial"))
      ] + [new]

  def check_free(self, outputs: Sequence[str]) -> None:
    """Refuses to replace anything that this package did not write."""
    for output in outputs:
      if output not in self.claimed and (self.path / output).exists():
        self.check_unchanged()
        raise _errors.InputError(
          f"{self.path / output} exists, and no stage of this directory wrote it. Move "
          "it away, or choose another --workdir."
        )

  def claim(self, outputs: Sequence[str]) -> None:
    self.claimed = sorted({*self.claimed, *outputs})
    self.save()

  def digests(self, outputs: Sequence[str]) -> dict[str, str]:
    roots = [self.path / output for output in outputs if output not in _FOR_PEOPLE]
    files = [p for root in roots for p in (root, *root.rglob("*")) if p.is_file()]
    return {p.relative_to(self.path).as_posix(): _digest(p) for p in sorted(files)}

  def altered(self, stage: str) -> pathlib.Path | None:
    """A file of a finished stage that is gone or has changed, if any."""
    for name, digest in self.stages[stage].digests.items():
      if not (self.path / name).is_file() or _digest(self.path / name) != digest:
        return self.path / name
    return None

  def copy_stage(self, source: "Workdir", stage: str) -> None:
    record = source.stages[stage]
    self.claim(record.outputs)
    for output in record.outputs:
      if (original := source.path / output).exists():
        with _files.atomic(self.path / output) as partial:
          (shutil.copytree if original.is_dir() else shutil.copy)(original, partial)
    self.stages[stage] = record
    self.save()
