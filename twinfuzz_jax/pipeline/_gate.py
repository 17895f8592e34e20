"""The floors of `evaluate`, which decide its exit code."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from twinfuzz_jax import _errors, store
from twinfuzz_jax._runtime._progress import log
from twinfuzz_jax.pipeline import _results
from twinfuzz_jax.pipeline.engine import GIVEN, HARDENED, RESISTANT, RETRAINED, Job


def choose(
  job: Job,
  floors: Mapping[str, float],
  evaluations: Sequence[store.Evaluation],
  named: bool,
) -> str:
  """The model to judge: --model if it was `named`, else the one a user would ship."""
  if "min_clean" in floors and not job.inputs.labelled:
    raise _errors.InputError(
      "--min_clean cannot be judged: the images have no labels, and a model always "
      "agrees with itself. Add labels, or gate on --min_white_box alone."
    )
  if job.methods.is_clean_only and (others := floors.keys() - {"min_clean"}):
    raise _errors.InputError(f"--{min(others)} cannot be judged with --attacks=none.")
  by_name = {about["model"]: about for about in evaluations}
  first = [job.subject] if named and not job.inputs.trains_twins else []
  order = (*first, HARDENED, RETRAINED, RESISTANT, GIVEN, *by_name)
  name = next(n for n in order if n in by_name)
  if "min_transfer" in floors and "transfer" not in by_name[name]["stages"]:
    raise _errors.InputError(f"--min_transfer cannot be judged. {_results.NO_TRANSFER}")
  return name


class _Score(NamedTuple):
  value: float
  interval: Sequence[float]
  images: int | None


def _score(gate: str, scores: store.ModelScores) -> _Score:
  intervals, sizes = scores["intervals"], scores["sizes"]
  if gate == "min_clean":
    return _Score(scores["clean"], intervals["clean"], sizes["clean"])
  if gate == "min_transfer":
    assert scores["transfer"] and intervals["transfer"]
    name, value = min(scores["transfer"].items(), key=lambda item: item[1])
    return _Score(value, intervals["transfer"][name], sizes["transfer"])
  worst, interval = (each["white_box"]["worst_case"] for each in (scores, intervals))
  return _Score(worst, interval, sizes["white_box"])  # type: ignore[arg-type]


def judge(
  floors: Mapping[str, float], scores: store.ModelScores
) -> tuple[list[str], bool]:
  """Lines on each floor, and whether all are met."""
  lines, passed = [], True
  for gate, floor in floors.items():
    value, (low, high), images = _score(gate, scores)
    passed &= value >= floor
    lines.append(
      f"{'Passed' if value >= floor else 'FAILED'} --{gate}={floor:g}: "
      f"`{scores['model']}` scores {value:.4f}."
    )
    if low < floor <= high:
      more = "Score more images" if gate == "min_clean" else "Raise --attack_size"
      log.warning(
        f"On {images:,} images, the 95% interval of {low:.3f} to {high:.3f} spans "
        f"--{gate}={floor:g}, so other images could give the other verdict. {more}."
      )
  return lines, passed
