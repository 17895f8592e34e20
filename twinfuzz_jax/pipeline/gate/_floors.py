"""The floors of `evaluate`, and the model that they judge."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from twinfuzz_jax import _errors, evaluation, store
from twinfuzz_jax.pipeline import _results
from twinfuzz_jax.pipeline.engine import GIVEN, HARDENED, RESISTANT, RETRAINED, Job
from twinfuzz_jax.pipeline.settings import GATES, Given, Settings

_UNDER_ATTACK = ("min_transfer", "min_white_box", "min_threats")


class Floor(NamedTuple):
  flag: str  # With a threat's name, if it is that threat's.
  floor: float
  score: evaluation.Accuracy

  @property
  def verdict(self) -> evaluation.Verdict:
    found = evaluation.floor_verdict(self.score, self.floor)
    # Stored cases are a fixed suite, and no sample of anything.
    return "passed" if (found, self.flag) == ("undecided", "min_cases") else found


def wanted(given: Given) -> list[str]:
  """The names of the flags that make `evaluate` a gate."""
  names = (*GATES, "min_threats", "min_cases", "baseline")
  return [name for name in names if given.get(name) is not None]


def under_attack(given: Given) -> list[str]:
  return [name for name in wanted(given) if name in _UNDER_ATTACK]


def to_ship(names: Iterable[str]) -> str:
  """Of these models, the one that a user would ship."""
  names = list(names)
  return next(n for n in (HARDENED, RETRAINED, RESISTANT, GIVEN, *names) if n in names)


def model_to_judge(job: Job, names: Iterable[str], is_named: bool) -> str:
  """--model if it `is_named`, and else the one that a user would ship."""
  names = list(names)
  is_own = is_named and not job.inputs.trains_twins and job.subject in names
  return job.subject if is_own else to_ship(names)


def check(job: Job, about: store.Evaluation) -> None:
  """Refuses a floor that this evaluation cannot judge."""
  s, scored = job.settings, job.methods.threats_by_name
  if s.min_clean is not None and not job.inputs.labelled:
    raise _errors.InputError(
      "--min_clean cannot be judged: the images have no labels, and a model always "
      "agrees with itself. Add labels, or gate on --min_white_box alone."
    )
  if job.methods.is_clean_only and (others := under_attack(s.given)):
    raise _errors.InputError(f"--{min(others)} cannot be judged with --attacks=none.")
  if s.min_cases is not None and not (job.cases_given and len(job.methods.cases.split)):
    raise _errors.InputError(
      "--min_cases needs some --cases: a cases.npz, or a `fuzz` or `scan` folder."
    )
  if s.min_threats is not None and not s.threats:
    raise _errors.InputError("--min_threats needs --threats, such as camera.")
  if isinstance(s.min_threats, dict) and (
    unknown := s.min_threats.keys() - scored.keys()
  ):
    raise _errors.unknown("threat of --min_threats", min(unknown), scored)
  if s.min_transfer is not None and "transfer" not in about["stages"]:
    raise _errors.InputError(f"--min_transfer cannot be judged. {_results.NO_TRANSFER}")


def floors(s: Settings, scores: store.ModelScores) -> Iterator[Floor]:
  """Those whose scores this evaluation has."""

  def floor(flag: str, least: float, value: float, images: int | None) -> Floor:
    size = images or 0
    return Floor(flag, least, evaluation.Accuracy(round(value * size), size))

  sizes = scores["sizes"]
  if s.min_clean is not None:
    yield floor("min_clean", s.min_clean, scores["clean"], sizes["clean"])
  if s.min_transfer is not None and scores["transfer"]:
    worst = min(scores["transfer"].values())
    yield floor("min_transfer", s.min_transfer, worst, sizes["transfer"])
  if s.min_white_box is not None and sizes["white_box"]:
    worst = scores["white_box"]["worst_case"]
    yield floor("min_white_box", s.min_white_box, worst, sizes["white_box"])
  for name, found in scores.get("threats", {}).items():
    least = (
      s.min_threats.get(name) if isinstance(s.min_threats, dict) else s.min_threats
    )
    if least is not None:
      yield floor(f"min_threats={name}", least, found["worst_case"], found["images"])
  if s.min_cases is not None and (cases := scores.get("cases")):
    yield floor("min_cases", s.min_cases, cases["accuracy"] or 0, cases["size"])
