"""The floors of `evaluate`, and of `run`'s rounds."""

from collections.abc import Mapping
from typing import Any

from twinfuzz_jax import _errors
from twinfuzz_jax.pipeline import _results
from twinfuzz_jax.pipeline.engine._job import GIVEN, HARDENED, RESISTANT, RETRAINED
from twinfuzz_jax.pipeline.settings import _settings


def floors(settings: _settings.Settings) -> dict[str, float]:
  given = {gate: getattr(settings, gate) for gate in _settings.GATES}
  return {gate: floor for gate, floor in given.items() if floor is not None}


def choose(
  gates: Mapping[str, float],
  evaluations: list[dict[str, Any]],
  named: str | None,
  labelled: bool,
) -> str:
  """The model to judge: the one `named` by --model, else the one a user would ship."""
  if "min_clean" in gates and not labelled:
    raise _errors.InputError(
      "--min_clean cannot be judged: the images have no labels, and a model always "
      "agrees with itself. Add labels, or gate on --min_white_box alone."
    )
  by_name = {about["model"]: about for about in evaluations}
  order = (named, HARDENED, RETRAINED, RESISTANT, GIVEN, *by_name)
  name = next(n for n in order if n in by_name)
  if "min_transfer" in gates and "transfer" not in by_name[name]["stages"]:
    raise _errors.InputError(f"--min_transfer cannot be judged. {_results.NO_TRANSFER}")
  return by_name[name]["model"]


def met(gates: Mapping[str, float], values: Mapping[str, float]) -> dict[str, bool]:
  return {g: values[g.removeprefix("min_")] >= floor for g, floor in gates.items()}


def judge(
  gates: Mapping[str, float], scores: Mapping[str, Any]
) -> tuple[list[str], bool]:
  """A line for each floor, and whether all are met."""
  values = {
    "clean": scores["clean"],
    "transfer": min((scores["transfer"] or {}).values(), default=0.0),
    "white_box": scores["white_box"]["worst_case"],
  }
  verdicts = met(gates, values)
  lines = [
    f"{'Passed' if ok else 'FAILED'} --{gate}={gates[gate]:g}: `{scores['model']}` "
    f"scores {values[gate.removeprefix('min_')]:.4f}."
    for gate, ok in verdicts.items()
  ]
  return lines, all(verdicts.values())
