"""The stages that find cases."""

import dataclasses
import functools
from typing import Any

import numpy as np

from twinfuzz_jax import _errors, _files, _plugins, data, fuzzing, report, store
from twinfuzz_jax._runtime import _progress, _resume
from twinfuzz_jax.pipeline.engine import _fingerprints
from twinfuzz_jax.pipeline.engine._job import RESISTANT, VULNERABLE, Job, Stage
from twinfuzz_jax.pipeline.stages import _found_cases, _training

GALLERY, _PREPARED = "stages/gallery.npz", "stages/prepared"
_METHOD = ("vulnerable", "fuzzer", "fuzzer_args")
_POOL = ("seed_attack", "attack_args", "seed_cases", "num_seeds", "correct_only")
_LIMITS = ("num_cases", "max_seconds", "max_mutations", "cases_per_seed", "batch_size")


def _seed_rows(job: Job) -> np.ndarray:
  """For each of --seed_cases, its origin's position in the seed split, or -1."""
  s, inputs = job.settings, job.inputs
  rows = inputs.seed_cases.rows_in(inputs.stored_split(s.seed_split))
  if len(rows) and rows.max() < 0:
    raise _errors.InputError(
      f"No origin of {s.seed_cases} lies in the {s.seed_split} split of this data. "
      "Give the --dataset and --seed_split that the cases were made from."
    )
  return rows


def _pool(job: Job) -> tuple[data.Split, np.ndarray | None]:
  """The clean images to start from, and any stored candidates for them."""
  split = job.inputs.split(job.settings.seed_split)
  if not job.settings.seed_cases:
    return split, None
  rows, images = _seed_rows(job), job.inputs.seed_cases.split.stored.pixels
  return split[rows[rows >= 0]], images if (rows >= 0).all() else images[rows >= 0]


def _try_plug_in(job: Job) -> None:
  """Traces a user's fuzzer, so that its mistakes show before any training."""
  inputs, model = job.inputs, job.inputs.model
  if _plugins.is_reference(job.settings.fuzzer) and not inputs.fuzzer.prepare:
    one = inputs.dataset.train[:1].with_labels(np.zeros(1))
    twin = model if inputs.fuzzer.needs_twin or job.has(VULNERABLE) else None
    options = dataclasses.replace(inputs.options, correct_only=False)
    fuzzing.Campaign(
      inputs.fuzzer, model, one, inputs.budget, options, vulnerable=twin
    ).trace()


def cases_file(number: int) -> str:
  """Where the cases of this round lie."""
  return store.CASES if number == 1 else f"cases{number}.npz"


def seed_of_round(seed: int, number: int) -> int:
  """Hashed, so that no round repeats the random numbers of a run with another seed."""
  if number == 1:
    return seed
  return int(np.random.SeedSequence([seed, number]).generate_state(1)[0] >> 1)


def _crafting(job: Job, subject: str, twin: str, seed: int) -> str:
  """A hash of everything that the seed attack's candidates depend on."""
  inputs, split = job.inputs, job.inputs.split(job.settings.seed_split)
  return _fingerprints.hashed(
    [
      job.facts.key("eps", "norm", "seed_attack", "attack_args"),
      {
        name: job.fingerprints.model(job.model(name))
        for name in (subject, twin)
        if name
      },
      [split.fingerprint(), seed, inputs.fuzzer.bounded, inputs.options.chunk_size],
    ]
  )["sha256"]


def _find(job: Job, subject: str, twin: str, number: int) -> dict[str, Any]:
  """Runs a round's campaign into its file of cases; returns its statistics."""
  inputs, fuzzer, (split, starts) = job.inputs, job.inputs.fuzzer, _pool(job)
  seed = seed_of_round(job.settings.seed, number)
  with fuzzing.known_as(functools.partial(_crafting, job, subject, twin, seed)):
    campaign = fuzzing.Campaign(
      fuzzer,
      job.model(subject),
      split,
      inputs.budget,
      dataclasses.replace(inputs.options, seed=seed),
      vulnerable=job.model(twin) if twin == VULNERABLE else None,
      resistant=job.model(twin) if twin == RESISTANT else None,
      starts=starts,
      prepared=store.read_prepared(job.path(_PREPARED)) if fuzzer.prepare else None,
    )
  with _resume.loop("fuzzing") as slot:
    campaign.restore(slot.restore(campaign.state()))
    steps = iter(campaign)
    like = next(steps).arrays()
    shards = store.Shards(job.unfinished / "cases", like, campaign.stats.cases)
    for cases in steps:
      shards.append(cases.arrays())
      slot.offer(campaign.state)
  shards.join(job.path(cases_file(number)))
  return dataclasses.asdict(campaign.stats)


def _fuzz(job: Job, subject: str, twin: str) -> dict[str, Any]:
  inputs, fuzzer = job.inputs, job.inputs.fuzzer
  warnings: list[str] = []
  with _progress.noting_warnings(warnings):
    stats = _find(job, subject, twin, 1)
  split, classes = inputs.stored_split(job.settings.seed_split), inputs.class_names
  gallery = report.Picker(split)
  with store.faults_writer(job.path(store.FAULTS), classes, split.stored.names) as add:
    for cases in store.blocks_of_cases(job.path(store.CASES)):
      add(cases)
      gallery.add(cases)
  with _files.atomic(job.path(GALLERY)) as partial:
    np.savez(partial, allow_pickle=False, **gallery.arrays())
  return stats | {
    "fuzzer": job.settings.fuzzer,
    "subject": subject,
    "seed_split": job.settings.seed_split,
    "seed_attack": job.fingerprints.attacks(inputs.seed_attack),
    "bounded": fuzzer.bounded,
    "warnings": warnings,
    "remedies": {name: f.remedy for name, f in fuzzing.filters_of(fuzzer).items()},
  }


def _prepare(job: Job, subject: str) -> dict[str, Any]:
  assert job.inputs.fuzzer.prepare
  inputs = (job.model(subject), job.inputs.split("train"), job.settings.seed)
  prepared = job.inputs.fuzzer.prepare(*inputs)
  store.write_prepared(job.path(_PREPARED), prepared)
  return {
    k: float(v) for k, v in prepared.items() if isinstance(v, float | np.floating)
  }


def add_fuzzing(job: Job) -> None:
  inputs, s = job.inputs, job.settings
  inputs.fuzzer.check(inputs.model)
  paired = inputs.trains_twins or s.vulnerable or inputs.fuzzer.needs_twin
  if paired:
    _training.add_twins(job)
  subject = job.subject
  twin = (VULNERABLE if subject == RESISTANT else RESISTANT) if paired else ""
  if s.seed_cases and (outside := int((_seed_rows(job) < 0).sum())):
    inputs.warnings.append(
      f"{outside} of --seed_cases are left out: their origins are held out or not in "
      f"the {s.seed_split} split."
    )
  if not job.has("fuzz"):
    _try_plug_in(job)

  own = {
    name: job.fingerprints.model(model) for name, model in inputs.fuzzer.given.items()
  }
  if inputs.fuzzer.prepare:
    run, key = functools.partial(_prepare, job, subject), job.facts.key(*_METHOD, **own)
    job.add(Stage("prepare", "Preparing the fuzzer", key, run, [subject], [_PREPARED]))
  pool = ("seed_split", *_POOL, *(["test_dataset"] if s.seed_split == "test" else []))
  job.add(
    Stage(
      "fuzz",
      f"Fuzzing with {s.fuzzer}",
      job.facts.key(*_METHOD, "eps", "norm", "bfloat16", *pool, *_LIMITS, **own),
      functools.partial(_fuzz, job, subject, twin),
      [subject, twin, "prepare"],
      [store.CASES, store.FAULTS, GALLERY],
    )
  )
  _found_cases.add(job, subject)


def add_later_round(job: Job, number: int, subject: str, due: Any) -> str:
  """Plans and names the fuzzing of a retrained model, with round one's settings."""
  name, file = f"fuzz{number}", cases_file(number)
  twin = VULNERABLE if job.has(VULNERABLE) else ""
  run = functools.partial(_find, job, subject, twin, number)
  title, after = f"Round {number}: fuzzing", [subject, twin, "prepare", "fuzz"]
  job.add(Stage(name, title, job.facts.key(), run, after, [file], due))
  return name
