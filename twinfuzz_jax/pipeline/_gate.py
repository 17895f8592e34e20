"""The floors of `evaluate`, which decide its exit code."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from twinfuzz_jax import _errors, evaluation, store
from twinfuzz_jax._runtime._progress import log
from twinfuzz_jax.pipeline import _results
from twinfuzz_jax.pipeline.engine import GIVEN, HARDENED, RESISTANT, RETRAINED, Job
from twinfuzz_jax.pipeline.settings import GATES, Settings

_UNDER_ATTACK = ("min_transfer", "min_white_box", "min_threats")


class _Floor(NamedTuple):
  flag: str  # As a user would type it.
  floor: float
  score: evaluation.Accuracy


def wanted(s: Settings) -> list[str]:
  """The names of the flags that make this command a gate."""
  names = (*GATES, "min_threats", "min_cases", "baseline")
  return [name for name in names if getattr(s, name) is not None]


def to_ship(names: Iterable[str]) -> str:
  """Of these models, the one that a user would ship."""
  names = list(names)
  return next(n for n in (HARDENED, RETRAINED, RESISTANT, GIVEN, *names) if n in names)


def _check(job: Job, gates: Sequence[str]) -> None:
  s, scored = job.settings, job.methods.threats_by_name
  if "min_clean" in gates and not job.inputs.labelled:
    raise _errors.InputError(
      "--min_clean cannot be judged: the images have no labels, and a model always "
      "agrees with itself. Add labels, or gate on --min_white_box alone."
    )
  if job.methods.is_clean_only and (others := set(gates) & set(_UNDER_ATTACK)):
    raise _errors.InputError(f"--{min(others)} cannot be judged with --attacks=none.")
  if "min_cases" in gates and not (job.cases_given and len(job.methods.cases.split)):
    raise _errors.InputError(
      "--min_cases needs some --cases: a cases.npz, or a `fuzz` or `scan` folder."
    )
  if s.min_threats is not None and not s.threats:
    raise _errors.InputError("--min_threats needs --threats, such as camera.")
  if isinstance(s.min_threats, dict) and (
    others := s.min_threats.keys() - scored.keys()
  ):
    raise _errors.unknown("threat of --min_threats", min(others), scored)


def choose(job: Job, evaluations: Sequence[store.Evaluation], named: bool) -> str:
  """The model to judge: --model if it was `named`, else the one a user would ship."""
  _check(job, gates := wanted(job.settings))
  by_name = {about["model"]: about for about in evaluations}
  is_own = named and not job.inputs.trains_twins and job.subject in by_name
  name = job.subject if is_own else to_ship(by_name)
  if "min_transfer" in gates and "transfer" not in by_name[name]["stages"]:
    raise _errors.InputError(f"--min_transfer cannot be judged. {_results.NO_TRANSFER}")
  return name


def _floors(s: Settings, scores: store.ModelScores) -> Iterator[_Floor]:
  def floor(flag: str, least: float, value: float, images: int | None) -> _Floor:
    size = images or 0
    return _Floor(
      f"--{flag}={least:g}", least, evaluation.Accuracy(round(value * size), size)
    )

  sizes = scores["sizes"]
  if s.min_clean is not None:
    yield floor("min_clean", s.min_clean, scores["clean"], sizes["clean"])
  if s.min_transfer is not None:
    worst = min((scores["transfer"] or {}).values())
    yield floor("min_transfer", s.min_transfer, worst, sizes["transfer"])
  if s.min_white_box is not None:
    worst = scores["white_box"]["worst_case"]
    yield floor("min_white_box", s.min_white_box, worst, sizes["white_box"])
  for name, found in scores.get("threats", {}).items():
    least = (
      s.min_threats.get(name) if isinstance(s.min_threats, dict) else s.min_threats
    )
    if least is not None:
      yield floor(f"min_threats={name}", least, found["worst_case"], found["images"])
  if s.min_cases is not None:
    cases = scores["cases"]
    yield floor("min_cases", s.min_cases, cases["accuracy"] or 0, cases["size"])


def judge(job: Job, scores: store.ModelScores) -> tuple[list[str], bool]:
  """A line for each floor, and whether all are met."""
  lines, passed, unsure, name = [], True, [], job.shown(scores["model"])
  for flag, floor, score in _floors(job.settings, scores):
    passed &= score.value >= floor
    lines.append(
      f"{'Passed' if score.value >= floor else 'FAILED'} {flag}: `{name}` "
      f"scores {score.value:.4f}."
    )
    low, high = score.interval
    # Stored cases are a fixed suite, and no sample of anything.
    if low < floor <= high and not flag.startswith("--min_cases"):
      unsure.append(f"{low:.3f} to {high:.3f} on {score.size:,} images spans {flag}")
  if unsure:
    log.warning(
      f"The 95% interval of {'; '.join(unsure)}. Other images could give the other "
      "verdict, so score more of them: raise --attack_size or --test_size."
    )
  return lines, passed
