"""Plans the scoring stages. Each is kept per model, suite, threats, split and size."""

import functools
from collections.abc import Sequence

import numpy as np

from twinfuzz_jax import store, threats
from twinfuzz_jax.pipeline.engine import (
  GIVEN,
  MODELS,
  VULNERABLE,
  Job,
  Stage,
  hashed,
)
from twinfuzz_jax.pipeline.stages import _scores, _summary
from twinfuzz_jax.pipeline.stages._scored_images import limit_of, split_name
from twinfuzz_jax.pipeline.stages._scores import Scored

# A scoring stage's name stands for these, so other values make another evaluation.
OF_THE_SUITE = ("suite", "attacks", "attack_args")
# An evaluation's results do not spell these out.
TERMS = ("threats", "level", "attack_args")


def _suite_names(job: Job) -> tuple[str, str]:
  """What the results call the suite, and what the stages' names do."""
  s, methods = job.settings, job.methods
  for threat in methods.threats_by_name.values():
    methods.suite(threat)  # It refuses attacks that cannot work under the threat.
  is_ball = threats.is_ball(methods.leading_threat)
  shown = named = (s.suite or "adaptive") if is_ball else "search"
  if methods.is_clean_only:
    return "none", "none"
  if s.attacks:
    both = job.fingerprints.attacks(methods.chosen_attacks * 2)  # Transfer, white-box.
    shown, named = ",".join(s.attacks), f"attacks-{hashed(both)['sha256']}"
  if s.threats:
    named += f"-threats-{hashed(job.keys['threats'])['sha256']}"
  return shown, named


def _transfer_source(job: Job, scored: Sequence[Scored]) -> str | None:
  """The earliest model, which the transfer set is frozen on; None for a lone model."""
  if job.methods.is_clean_only or (job.paired and job.settings.min_transfer is None):
    return None
  if job.has(VULNERABLE) or job.settings.vulnerable:
    return VULNERABLE
  if any(map(job.has, MODELS)) or (scored[0].extra and job.has("fuzz")):
    return GIVEN
  return None


def _paired_rows(job: Job, split: str) -> np.ndarray | None:
  """The baseline's attacked images that this split has, unless they are its first."""
  if job.paired is None or job.methods.is_clean_only:
    return None
  test, size = job.inputs.stored_split(split), job.methods.attack_size
  rows = job.paired.rows[np.isin(job.paired.rows, test.indices)][:size]
  usual = job.inputs.dataset.first(test, size).indices
  if job.paired.fills:
    rows = np.concatenate([rows, usual[~np.isin(usual, rows)]])[:size]
  return None if not len(rows) or np.array_equal(rows, usual) else rows


def add_scoring(job: Job, scored: Sequence[Scored]) -> list[store.Evaluation]:
  """Plans the scores of these models."""
  job.split = split = split_name(job, not job.paired or job.paired.split == "whole")
  suite, kind = _suite_names(job)
  tag = f"{kind}-{split}{limit_of(job, split)}-{job.methods.attack_size}"
  if (rows := _paired_rows(job, split)) is not None:
    tag += f"-{hashed(rows.tolist())['sha256']}"
  if job.inputs.stand_ins:
    tag += f"-like-{hashed(job.inputs.stand_ins)['sha256']}"
  key, ball = job.keys.of("test_dataset", "eps", "norm", "attack_size"), {}
  if job.directory_ball is not None:
    # In the stages' names and not in their keys, it contradicts no other stage.
    ball = {name: key.pop(name) for name in ("eps", "norm")}
    tag += f"-{ball['norm']}-{ball['eps']!r}"
  with_twin, source = key | job.keys.of("vulnerable"), _transfer_source(job, scored)
  stage = functools.partial(Stage, covered=(*OF_THE_SUITE, "threats", *ball))

  frozen, file = f"freeze/{source}/{tag}", f"stages/frozen-{source}-{tag}.npz"
  if source:
    freeze = functools.partial(_scores.freeze, source=source, split=split, output=file)
    title = f"Freezing the transfer set on the model `{job.shown(source)}`"
    job.add(stage(frozen, title, with_twin, freeze, [source], [file]))

  evaluations: list[store.Evaluation] = []
  verb = "Scoring" if job.methods.is_clean_only else "Attacking"
  for model in scored:
    name, identity = model.name, model.identity(job)
    after, stages = [] if model.extra else [name], {"score": f"score/{identity}/{tag}"}
    score = functools.partial(
      _scores.score, stage=stages["score"], scored=model, split=split, rows=rows
    )
    title, outputs = (
      f"{verb} the model `{job.shown(name)}`",
      [_summary.pictures_file(stages["score"])],
    )
    own = with_twin if name == VULNERABLE else key
    job.add(stage(stages["score"], title, own, score, after, outputs))
    if source:
      stages |= {"frozen": frozen, "transfer": f"transfer/{source}/{identity}/{tag}"}
      transfer = functools.partial(_scores.transfer, scored=model, frozen_file=file)
      job.add(stage(stages["transfer"], "", with_twin, transfer, [*after, frozen]))
    if job.cases_given and job.command == "evaluate":
      stages["cases"] = f"cases/{identity}/{job.methods.cases.fingerprint()}"
      on_cases = functools.partial(_scores.on_cases, scored=model)
      job.add(
        stage(stages["cases"], "", job.keys.of(), on_cases, after, covered=["cases"])
      )
    evaluations.append(
      {
        "model": name,
        "suite": suite,
        "split": split,
        "path": model.path or None,
        "stages": stages,
      }
    )
    if ball:
      evaluations[-1] |= {"eps": ball["eps"], "norm": ball["norm"]}
  return evaluations
