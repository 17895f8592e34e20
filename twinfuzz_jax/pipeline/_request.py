"""Opens what a command names, and works out the evaluations that it takes."""

import pathlib
from typing import NamedTuple

from twinfuzz_jax import _errors, store
from twinfuzz_jax.pipeline import _inherit, gate
from twinfuzz_jax.pipeline.inputs import Inputs
from twinfuzz_jax.pipeline.settings import SCORING, Given, Settings


class Request(NamedTuple):
  """A command with its data and models.

  Attributes:
    steps: One, unless `evaluate` has several eps, or a baseline with several
      evaluations.
  """

  command: str
  folder: pathlib.Path
  inputs: Inputs
  steps: list[gate.Step]
  baseline: gate.Baseline | None
  gate: gate.Gate | None


def directories(
  path: pathlib.Path, given: Given
) -> tuple[store.Workdir, store.Workdir]:
  """The directory to write, and the one to branch from; by default itself."""
  workdir = store.Workdir.open(path)
  if "from" not in given:
    return workdir, workdir
  source = store.Workdir.open(pathlib.Path(given["from"]))
  if not source.commands:
    raise _errors.InputError(
      f"--from={source.path} is not a work directory: it has no {store.MANIFEST}."
    )
  if source.path.resolve() == workdir.path.resolve():
    raise _errors.InputError("--from starts a new directory. Give another --workdir.")
  return workdir, source


def _at_each_eps(command: str, given: Given) -> list[Given]:
  """`evaluate` with several eps is one evaluation after another."""
  if not isinstance(several := given.get("eps"), list):
    return [given]
  if command != "evaluate" or given.get("baseline") or given.get("threats"):
    raise _errors.InputError(
      "Give one --eps here. Only `evaluate` takes several, and only without --baseline "
      "and --threats. To train or fuzz at each of them, use `twinfuzz sweep`."
    )
  return [given | {"eps": eps} for eps in several]


def _bound_by(
  command: str,
  s: Settings,
  directories: tuple[store.Workdir, store.Workdir],
  baseline: gate.Baseline | None,
) -> list[store.Workdir]:
  """The directories whose held-out fifth the command must keep."""
  workdir, source = directories
  found = [workdir]
  found += [source] if source.flags.get("dataset", s.dataset) == s.dataset else []
  found += [baseline.workdir] if baseline and baseline.needs_its_fifth else []
  for cases in filter(None, () if command in SCORING else (s.cases, s.seed_cases)):
    path = pathlib.Path(cases)
    found.append(store.Workdir.open(path.parent if path.is_file() else path))
  return [each for each in found if each.stages or each.begun]


def prepare(command: str, given: Given, folder: pathlib.Path) -> Request:
  workdir, source = directories(folder, given)
  is_gate, baseline = command == "evaluate" and bool(gate.wanted(given)), None
  if is_gate and given.get("baseline"):
    baseline = gate.read_baseline(given["baseline"], folder)
    if not source.commands:  # So that the same images get the same random changes.
      key = baseline.scorings[-1].record.key
      given = {name: key[name] for name in ("seed", "test_size") if key[name]} | given
  elif command == "evaluate" and "max_drop" in given:
    raise _errors.InputError("--max_drop needs a --baseline to compare with.")
  each = _at_each_eps(command, given)
  # Only the largest eps can be out of range.
  widest = max(each, key=lambda one: one.get("eps", 0))
  flags = _inherit.resolve(command, widest, workdir, source)
  s, bound = Settings(flags.effective), (workdir, source)
  inputs = Inputs(
    s,
    flags.cases_only,
    workdir.first_release,
    outsider=Settings(flags.extra_model) if flags.extra_model else None,
    rules={str(d.path): d.split_rule for d in _bound_by(command, s, bound, baseline)},
    scores_all=command in SCORING and s.dataset == s.test_dataset,
  )
  steps = gate.Steps([gate.Step(one) for one in each], [], {})
  if baseline:
    steps = gate.steps_against(baseline, given, inputs)
  judge = gate.Gate(given, baseline, steps) if is_gate else None
  return Request(command, folder, inputs, steps.steps, baseline, judge)
