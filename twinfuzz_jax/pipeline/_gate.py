"""The floors of `evaluate`, which decide its exit code."""

from collections.abc import Mapping, Sequence

from twinfuzz_jax import _errors, store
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
  by_name = {about["model"]: about for about in evaluations}
  first = [job.subject] if named and not job.inputs.trains_twins else []
  order = (*first, HARDENED, RETRAINED, RESISTANT, GIVEN, *by_name)
  name = next(n for n in order if n in by_name)
  if "min_transfer" in floors and "transfer" not in by_name[name]["stages"]:
    raise _errors.InputError(f"--min_transfer cannot be judged. {_results.NO_TRANSFER}")
  return name


def judge(
  floors: Mapping[str, float], scores: store.ModelScores
) -> tuple[list[str], bool]:
  """A line for each floor, and whether all are met."""
  values = {
    "min_clean": scores["clean"],
    "min_transfer": min((scores["transfer"] or {}).values(), default=0.0),
    "min_white_box": scores["white_box"]["worst_case"],
  }
  passed = {gate: values[gate] >= floor for gate, floor in floors.items()}
  lines = [
    f"{'Passed' if ok else 'FAILED'} --{gate}={floors[gate]:g}: `{scores['model']}` "
    f"scores {values[gate]:.4f}."
    for gate, ok in passed.items()
  ]
  return lines, all(passed.values())
